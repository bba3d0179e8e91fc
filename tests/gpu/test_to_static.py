"""`to_static` on a GPU, whose attention, dropout and batch norm are other kernels than a CPU's."""

import contextlib
import copy
import importlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import oarlock.distributed as dist
from oarlock.graph.fusion.region import regions_in

SETTINGS = {
    "data parallel": {},
    "searched": {"auto_mode": "full"},
    "ZeRO 3": {"sharding": {"enable": True, "stage": 3}},
    "recomputed": {"recompute": {"enable": True}},
    "eager": {"full_graph": False},
}


def zoo():
    """It imports transformers, which a machine without a GPU need not wait for."""
    return importlib.import_module("zoo")


def on_device(name, rows=7):
    case, device = zoo().build(name, rows), dist.ParallelEnv().device
    case.model.to(device)
    case.args = tuple(each.to(device) for each in case.args)
    case.kwargs = {key: each.to(device) for key, each in case.kwargs.items()}
    return case


def dropping_out():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.3, batch_first=True)
    return layer.to(dist.ParallelEnv().device), torch.randn(5, 6, 16)


def step_of(model, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    strategy = dist.Strategy(settings)
    return dist.to_static(model, None, lambda out: out[..., 0].square().mean(), optimizer, strategy)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *(("gpt2", way) for way in SETTINGS),
        *((name, "searched") for name in ("bert", "llama", "convnet")),
        *((name, "ZeRO 3") for name in ("bert", "convnet", "recurrent")),
    ],
)
def test_it_trains_as_one_process_does(gpu_ranks, name, way):
    def on_each_rank():
        case = on_device(name)
        zoo().assert_trains_alike(case, lambda: case.step(**SETTINGS[way]))

    gpu_ranks.run(on_each_rank)


def test_fused_regions_have_kernels_and_train_as_one_process_does(gpu_ranks):
    def on_each_rank():
        case, steps = on_device("llama"), []

        def fused_step():
            steps.append(case.step(fused_passes={"enable": True}))
            return steps[-1]

        with contextlib.ExitStack() as stack:
            if not torch.version.cuda:
                stack.enter_context(importlib.import_module("emulated_cuda.inductor").emulated())
            zoo().assert_trains_alike(case, fused_step)
        return {bool(each.launcher) for each in regions_in(steps[-1].dist_main_program())}

    assert all(each == {True} for each in gpu_ranks.run(on_each_rank))


def test_the_devices_own_kernels_have_rules(sharing_ranks):
    def on_each_rank():
        layer, batch = dropping_out()
        step = step_of(nn.Sequential(layer, nn.RMSNorm(16, device=layer.linear1.weight.device)))
        step.verify(batch)
        return step.plan.replicated_operators

    assert sharing_ranks.run(on_each_rank) == [[], []]


def test_a_pipeline_trains_as_one_process_does(sharing_ranks):
    def on_each_rank():
        case, pipeline = on_device("gpt2", rows=6), {"enable": True, "accumulate_steps": 3}
        zoo().assert_trains_alike(case, lambda: case.step(pipeline=pipeline))

    sharing_ranks.run(on_each_rank)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_with_clipping(gpu_ranks, dtype):
    def on_each_rank():
        case, amp = on_device("mlp"), {"enable": True, "dtype": dtype, "init_loss_scaling": 128}
        expected = case.eager_loss(case.model).item()
        step = case.step(amp=amp, clip_norm=0.5)
        losses = [case.run(step).item() for _ in range(5)]
        assert losses[0] == pytest.approx(expected, rel=0.05)
        assert losses[-1] < losses[0]

    gpu_ranks.run(on_each_rank)


@pytest.mark.parametrize("full_graph", [True, False])
def test_dropout_is_drawn_anew_and_verify_sees_through_it(gpu_ranks, full_graph):
    def on_each_rank():
        model, batch = dropping_out()
        step = step_of(model, full_graph=full_graph)
        assert step.verify(batch).errors
        with torch.no_grad():
            return [step(batch).item() for _ in range(2)]

    losses, *others = gpu_ranks.run(on_each_rank)
    assert losses[0] != losses[1]
    assert all(each == pytest.approx(losses) for each in others)


def test_a_checkpoint_resumes_fused_adam_and_dropout(gpu_ranks, tmp_path):
    def on_each_rank():
        model, batch = dropping_out()
        step, resumed = (step_of(x, **SETTINGS["ZeRO 3"]) for x in (copy.deepcopy(model), model))
        step(batch)
        dist.save_state_dict({"step": step}, tmp_path)
        expected = [step(batch) for _ in range(2)]
        dist.load_state_dict({"step": resumed}, tmp_path)
        assert_close([resumed(batch) for _ in range(2)], expected, rtol=1e-3, atol=1e-5)

    gpu_ranks.run(on_each_rank)


def test_a_model_on_the_meta_device_comes_to_this_one(gpu_ranks, device):
    def on_each_rank():
        step = step_of(nn.Linear(4, 3, device="meta"))
        step.set_state_dict(nn.Linear(4, 3).state_dict())
        assert step(torch.ones(5, 4)).isfinite()
        return step.gather_model().weight.device.type

    assert set(gpu_ranks.run(on_each_rank)) == {device.type}


def test_a_bad_batch_is_skipped_on_the_device_and_told_of_by_the_next_call(gpu_ranks):
    def on_each_rank():
        layer, batch = dropping_out()
        step = step_of(layer, full_graph=True)
        step(batch)
        before = copy.deepcopy(step.state_dict())
        step(batch * torch.nan)
        with pytest.raises(FloatingPointError, match="the one before"):
            step(batch)
        assert_close(step.state_dict(), before, rtol=0, atol=0)
        assert step(batch).isfinite()

    gpu_ranks.run(on_each_rank)


@pytest.mark.parametrize("offload", [False, True])
def test_muon_beside_adamw(gpu_ranks, offload):
    def optimizers_of(model):
        matrices, others = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others)]

    def on_each_rank():
        torch.manual_seed(0)
        device = dist.ParallelEnv().device
        model = nn.Sequential(nn.Linear(6, 11), nn.Tanh(), nn.Linear(11, 7)).to(device).double()
        plain, x = copy.deepcopy(model), torch.randn(7, 6).to(device).double()
        strategy = dist.Strategy({"sharding": {"enable": True, "stage": 3, "offload": offload}})
        step = dist.to_static(model, None, torch.std, optimizers_of(model), strategy)
        theirs = optimizers_of(plain)
        for _ in range(2):
            step(x)
            plain.zero_grad()
            plain(x).std().backward()
            for each in theirs:
                each.step()
        assert_close(step.gather_model().state_dict(), plain.state_dict())

    gpu_ranks.run(on_each_rank)
