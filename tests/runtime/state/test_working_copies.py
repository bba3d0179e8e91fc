"""The optimizer's step writes the weights' 16-bit copies, and none is ever stale."""

import copy

import pytest
import torch
from torch.testing import assert_close
from twins import ZERO, Net, energy

import oarlock.distributed as dist
from oarlock.graph.program import meta_of

BFLOAT16 = {"amp": {"enable": True, "dtype": "bfloat16"}}
PLANS = {"plain": {}, "zero 1": ZERO[1], "zero 3": ZERO[3], "stages": {"pipeline": True}}


def started(**settings):
    torch.manual_seed(0)
    model, batch = Net(), torch.randn(7, 6)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, dist.to_static(model, None, energy, optimizer, dist.Strategy(settings)), batch


def scale_through_data(model, step):
    for each in model.parameters():
        each.data.mul_(1.5)


def assign_data(model, step):
    for each in model.parameters():
        each.data = each.data * -2


def load(model, step):
    step.set_state_dict({key: x * 0.3 for key, x in step.gather_model().state_dict().items()})


def write_to_a_slice(model, step):
    model.second.bias.data[2:4] = 3.0


@pytest.mark.quick_with(plan="zero 1")
@pytest.mark.parametrize("plan", PLANS)
def test_a_write_between_steps_takes_effect(ranks, plan):
    def on_each_rank():
        model, step, batch = started(**BFLOAT16, **PLANS[plan])
        for write in (scale_through_data, assign_data, load, write_to_a_slice, lambda *_: 0):
            for trains in (True, False):
                step(batch), step(batch)
                write(model, step)
                with torch.autocast("cpu"):
                    expected = energy(step.gather_model()(batch))
                with torch.set_grad_enabled(trains):
                    assert_close(step(batch), expected, rtol=0.01, atol=0, check_dtype=False)
                assert step.is_captured

    ranks(2 if plan == "stages" else 3, "shm").run(on_each_rank)


def test_a_write_by_a_hook_or_by_another_step_takes_effect(ranks):
    def on_each_rank():
        model, step, batch = started(**BFLOAT16)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        other = dist.to_static(model, None, energy, optimizer, dist.Strategy(BFLOAT16))
        for number, each in enumerate([step, other] * 4):
            if number == 4:
                optimizer.register_step_post_hook(lambda *_: scale_through_data(model, other))
            with torch.autocast("cpu"):
                expected = energy(copy.deepcopy(model)(batch))
            assert_close(each(batch), expected, rtol=0.01, atol=0, check_dtype=False)

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("plan", ["plain", "zero 3"])
def test_a_step_casts_no_weight_under_the_scripts_own_autocast(ranks, plan):
    def on_each_rank():
        model, step, batch = started(clip_norm=0.01, **PLANS[plan])
        model.first.bias.requires_grad_(False)
        with torch.autocast("cpu"):
            for _ in range(9):  # the early ones compare the replicas, which breaks their seals
                step(batch)
            with torch.profiler.profile() as profile:
                step(batch), step(batch)
        assert not any(meta_of(x).is_working_copy for x in step.dist_main_program().calls())
        return {each.key for each in profile.key_averages()}

    for called in ranks(2, "shm").run(on_each_rank):
        assert "aten::addmm" in called
        assert not called & {"aten::_foreach_copy_", "aten::_foreach_mul_", "aten::_fused_adamw_"}
