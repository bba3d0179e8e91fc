"""On a GPU, 16-bit copies follow their weights, and the optimizer may step on the host."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import oarlock.distributed as dist
from oarlock.base.errors import CollectiveMismatchError


def started(dtype=torch.float32, **settings):
    torch.manual_seed(0)
    layers = (x for _ in range(6) for x in (nn.Linear(62, 62), nn.Tanh()))
    model = nn.Sequential(*layers).to(device := dist.ParallelEnv().device, dtype)
    optimizer, strategy = torch.optim.AdamW(model.parameters(), eps=1e-3), dist.Strategy(settings)
    step = dist.to_static(model, None, lambda y: y.float().square().sum(), optimizer, strategy)
    return model, optimizer, step, torch.randn(7, 62).to(device, dtype)


def devices_of(optimizer):
    return {each.device.type for state in optimizer.state.values() for each in state.values()}


@pytest.mark.parametrize(
    ("stage", "dtype"), [(1, torch.float32), (3, torch.float32), (1, torch.bfloat16)]
)
def test_an_offloaded_optimizer_takes_the_same_steps(gpu_ranks, tmp_path, stage, dtype):
    def on_each_rank():
        found = []
        for offload in (False, True):
            settings = {"sharding": {"enable": True, "stage": stage, "offload": offload}}
            model, optimizer, step, batch = started(dtype, clip_norm=1.0, **settings)
            step(batch), step(batch)
            model[0].weight.data.mul_(2)
            step(batch)
            dist.save_state_dict({"step": step}, folder := tmp_path / str(offload))
            model, optimizer, step, batch = started(dtype, clip_norm=1.0, **settings)
            dist.load_state_dict({"step": step}, folder)
            step(batch)
            assert devices_of(optimizer) == {"cpu" if offload else "cuda"}
            assert bool(step.plan.memory["optimizer"]) is not offload
            found.append(step.gather_model().state_dict())
        assert_close(*found)

    gpu_ranks.run(on_each_rank)


def test_the_search_offloads_only_if_nothing_else_fits(sharing_ranks):
    def on_each_rank():
        *_, usual, batch = started(auto_mode="full", use_cache=False)
        weights = 6 * 63 * 62 * 4
        _, optimizer, tight, _ = started(
            auto_mode="full", use_cache=False, memory_limit=2 * weights
        )
        for size in (7, 7, 5):
            assert_close(tight(batch[:size]), usual(batch[:size]), rtol=1e-3, atol=0)
        assert (usual.plan.offloads, tight.plan.offloads) == (False, True)
        assert devices_of(optimizer) == {"cpu"}

    sharing_ranks.run(on_each_rank)


def test_a_working_copy_follows_a_write_through_data(gpu_ranks):
    def on_each_rank():
        model, _, step, batch = started(amp={"enable": True, "dtype": "bfloat16"})
        step(batch), step(batch), step(batch)
        model[-2].weight.data.mul_(3)
        assert_close(copy.deepcopy(model)(batch).square().sum(), step(batch), rtol=0.03, atol=0)

    gpu_ranks.run(on_each_rank)


def test_a_batch_that_differs_on_the_gpus_changes_nothing(gpu_ranks):
    def on_each_rank():
        model, _, step, batch = started()
        step(batch), step(batch)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(CollectiveMismatchError, match="batch on rank 1"):
            step(batch + (dist.get_rank() == 1))
        assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert step(batch).isfinite()

    gpu_ranks.run(on_each_rank)
