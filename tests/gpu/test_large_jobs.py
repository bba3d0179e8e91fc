"""Rank 0 of a job on 8 or 16 emulated H100s takes a step of a few layers of Llama 3 8B."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.timeout(600)

BFLOAT16 = {"amp": {"enable": True, "dtype": "bfloat16"}}
ZERO_3 = BFLOAT16 | {"sharding": {"enable": True, "stage": 3}}
PIPELINE = {"enable": True, "accumulate_steps": 4, "pp_degree": 2}
CASES = {
    "default": {"ranks": 8, "strategy": BFLOAT16, "uses_loader": True},
    "ZeRO 1": {"ranks": 8, "strategy": BFLOAT16 | {"sharding": {"enable": True, "stage": 1}}},
    "ZeRO 3": {"ranks": 16, "strategy": ZERO_3},
    "FSDP2": {"ranks": 16, "strategy": "FSDP2"},
    "searched": {"ranks": 8, "strategy": BFLOAT16 | {"auto_mode": "full"}, "is_padded": True},
    "pipeline": {"ranks": 16, "strategy": BFLOAT16 | {"pipeline": PIPELINE}},
}
OURS = [name for name in CASES if name != "FSDP2"]
#: Autocast leaves this table in float32. ZeRO 3 sends neither the whole of it nor its gradient.
EMBEDDING = 128256 * 4096


@pytest.fixture(scope="module")
def device():
    if torch.version.cuda:
        pytest.skip("the emulator needs a CPU build of PyTorch")


@pytest.fixture(scope="module")
def reports(device):
    common = {"tokens": [32, 2048], "sizes": {"num_hidden_layers": 2}}
    script = Path(__file__).parent / "emulator/lone_rank.py"
    command = [sys.executable, script, json.dumps([common | each for each in CASES.values()])]
    lines = subprocess.check_output(command, text=True, timeout=580).splitlines()
    return dict(zip(CASES, map(json.loads, lines), strict=True))


def sent(report, *kinds):
    calls = (each for each in report["Collective"] if each["name"].startswith(kinds))
    return sum(each["nbytes"] for each in calls)


@pytest.mark.parametrize("case", OURS)
def test_the_weights_are_on_the_gpu_and_its_matmuls_take_bfloat16(reports, case):
    assert reports[case]["devices"] == ["cuda:0"]
    matmuls = [each for each in reports[case]["Kernel"] if each["flops"] > 10**8]
    assert {each["dtype"] for each in matmuls} == {"torch.bfloat16"}


@pytest.mark.parametrize("case", OURS)
def test_norms_and_activations_run_in_fused_kernels(reports, case):
    names = {each["name"] for each in reports[case]["Kernel"]}
    assert "fused" in names
    assert not names & {"silu", "silu_", "silu_backward", "rsqrt", "rsqrt_"}


@pytest.mark.parametrize("case", OURS)
def test_the_host_never_waits_for_the_gpu(reports, case):
    assert reports[case]["Synchronization"] == []


def test_a_wait_would_be_seen(reports):
    """That step copies its batch to the GPU as most scripts do."""
    assert "aten::copy_" in {each["cause"] for each in reports["FSDP2"]["Synchronization"]}


@pytest.mark.parametrize("case", OURS)
def test_the_peak_is_the_planned_one(reports, case):
    assert 0.75 <= reports[case]["peak"] / reports[case]["planned_peak"] <= 1.01


@pytest.mark.parametrize("case", ["default", "ZeRO 1", "ZeRO 3"])
def test_each_gradient_is_summed_once_and_in_float32(reports, case):
    report, sums = reports[case], ("reduce_scatter", "allreduce")
    dtypes = {each["dtype"] for each in report["Collective"] if each["name"].startswith(sums)}
    assert dtypes - {"torch.int64"} == {"torch.float32"}
    summed = report["parameters"] - EMBEDDING * (case == "ZeRO 3")
    assert sent(report, *sums) == pytest.approx(4 * summed, rel=0.001)


def test_the_updated_weights_are_gathered_once_and_in_bfloat16(reports):
    report = reports["ZeRO 1"]
    expected = 2 * report["parameters"] + 2 * EMBEDDING
    assert sent(report, "allgather") == pytest.approx(expected, rel=0.001)


def test_zero_3_gathers_no_more_than_fsdp2(reports):
    ours, theirs = (sent(reports[each], "allgather") for each in ("ZeRO 3", "FSDP2"))
    assert 2 * (reports["ZeRO 3"]["parameters"] - EMBEDDING) <= ours
    assert ours + sent(reports["ZeRO 3"], "alltoall") <= theirs
