"""Trades files with Paddle itself. `make interop` installs it, and sets PADDLE_PYTHONS."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
import torch

import oarlock
import oarlock.distributed as dist

SCRIPT = Path(__file__).with_name("paddle_side.py")

pytestmark = pytest.mark.parametrize("python", os.environ.get("PADDLE_PYTHONS", "").split())


def test_files_go_there_and_back(python, tmp_path, paddle_twin):
    names = "float64 float16 bfloat16 int64 int8 uint8 bool complex64".split()  # noqa: SIM905
    tensors = {name: torch.arange(6).view(2, 3).t().to(getattr(torch, name)) for name in names}
    samples = {
        "dtypes": tensors | {"scalar": torch.tensor(1.5)},
        "linear": {"weight": torch.arange(6.0).view(2, 3), "bias": torch.zeros(3)},
        "nested": {"model": tensors, "step": 3, "more": [torch.ones(2), (1.5, torch.ones(1))]},
        "optimizer": {"moment": torch.ones(2), "LR_Scheduler": {"last_epoch": 3}},
        "tensor": torch.ones(2, 2),
    }
    files = {f"{name}-{p}": (obj, p) for name, obj in samples.items() for p in (2, 3, 4)}
    for name, (obj, protocol) in files.items():
        oarlock.save(obj, tmp_path / f"{name}.ours", protocol)
    subprocess.run([python, SCRIPT, "echo", "write_model", tmp_path], check=True, timeout=100)
    for name, (obj, _) in files.items():
        torch.testing.assert_close(oarlock.load(tmp_path / f"{name}.theirs"), obj, rtol=0, atol=0)

    model, case = paddle_twin().eval(), oarlock.load(tmp_path / "case.pdtensor")
    oarlock.load_paddle_weights(model, tmp_path / "model.pdparams")
    torch.testing.assert_close(model(case["input"]), case["output"])


def test_a_folder_of_two_paddle_ranks(python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        endpoints = [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]
    job = {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)}
    job |= {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    processes = [
        subprocess.Popen(
            [python, SCRIPT, "write_folder", tmp_path],
            env=job | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        assert [each.wait(100) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
    dist.load_state_dict(state := {}, tmp_path / "folder")
    assert state["rows"].equal(torch.arange(24.0).view(4, 6))
    assert state["whole"].equal(torch.arange(3))
