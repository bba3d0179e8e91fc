"""Plans: what they promise, how they are kept, and what is said when there can be none."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
import zoo
from torch import nn

import oarlock
import oarlock.distributed as dist
from oarlock.planner import Plan

FIXTURE = Path(__file__).with_name("plan-1.json")


def wide(rows=4, width=512):
    torch.manual_seed(0)
    layers = [each for _ in range(4) for each in (nn.Linear(width, width), nn.GELU())]
    return zoo.Case(nn.Sequential(*layers), nn.MSELoss(), tuple(torch.randn(2, rows, width)))


def planned(case, **settings):
    return case.step(loader=[case.args], **settings).plan


@pytest.mark.parametrize("seconds", [60, 0])
def test_a_plan_is_never_worse_than_the_plain_ones(ranks, seconds):
    def on_each_rank():
        plain = [planned(wide()), planned(wide(), sharding={"enable": True, "stage": 3})]
        return planned(wide(), auto_mode="full", search_seconds=seconds, use_cache=False), plain

    found, plain = ranks(2, "shm").run(on_each_rank)[0]
    assert found.step_seconds <= min(each.step_seconds for each in plain)
    assert (found.origin == "found by search") == bool(seconds)
    if seconds:  # few rows and large weights: send the activations
        assert (
            sum(x.nbytes for x in found.collectives)
            < sum(x.nbytes for x in plain[0].collectives) / 20
        )


def test_the_limit_raises_the_zero_stage_and_the_smallest_limit_is_exact(ranks):
    def on_each_rank():
        least, roomy = zoo.smallest_limit(wide()), planned(wide())
        with pytest.raises(ValueError, match="No plan fits"):
            planned(wide(), memory_limit=least - 1)
        tighter = roomy
        while tighter.origin == roomy.origin:  # at first, smaller buckets may do
            tighter = planned(wide(), memory_limit=tighter.peak_bytes)
        return [roomy.origin, tighter.origin, planned(wide(), memory_limit=least).origin]

    assert ranks(3, "shm").run(on_each_rank)[0] == ["data parallel", "ZeRO stage 2", "ZeRO stage 3"]


def test_recomputing_lowers_the_peak(ranks):
    def peak(recompute):
        layers = (nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(6))
        case = zoo.Case(nn.Sequential(*layers), torch.sum, (torch.ones(999, 8),))
        return planned(case, recompute=recompute).peak_bytes

    assert ranks(1, "shm").run(peak, True)[0] < ranks(1, "shm").run(peak, False)[0] / 2


def test_plans_are_cached_saved_and_reused(ranks, tmp_path):
    def on_each_rank():
        from oarlock.planner import choosing

        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(os.environ, "OARLOCK_CACHE_DIR", str(tmp_path))
            (first := planned(wide(), auto_mode="full")).save(tmp_path / "plan.json")
            (file,) = tmp_path.glob("plans/*.json")
            dist.barrier()
            file.write_text("{")
            dist.barrier()
            second = planned(wide(), auto_mode="full")
            patch.delattr(choosing, "search")
            assert planned(wide(), auto_mode="full") == second
            assert planned(wide(), plan=tmp_path / "plan.json") == first
        other = wide(rows=3)
        step = zoo.assert_trains_alike(other, lambda: other.step(plan=first))
        assert step.plan.parameters == first.parameters
        with pytest.raises(
            ValueError, match=r"another model: 0.bias is \[512\] there, and \[8\] here"
        ):
            planned(wide(width=8), plan=first)
        with pytest.raises(ValueError, match="No plan fits"):
            planned(wide(), plan=first, memory_limit=first.peak_bytes // 2)

    ranks(2, "shm").run(on_each_rank)
    with pytest.raises(RuntimeError, match="the job has 3 rank"):
        ranks(3, "shm").run(lambda: planned(wide(), plan=tmp_path / "plan.json"))


def test_a_plan_of_format_1_runs_and_an_edited_one_cannot_change_the_result(ranks):
    def on_each_rank(plan):
        case = wide()
        return zoo.assert_trains_alike(case, lambda: case.step(plan=plan)).plan

    plan = Plan.load(FIXTURE)
    assert Plan.from_json(plan.to_json()) == plan
    assert ranks(2, "shm").run(on_each_rank, plan)[0].parameters == plan.parameters
    edited = Plan.from_json(FIXTURE.read_text().replace("-> P", "-> R").encode("utf-8-sig"))
    assert edited != plan
    ranks(2, "shm").run(on_each_rank, edited)
    for change, words in [
        ({"version": 3}, "version 3"),
        ({"mesh": [0]}, "mesh.0"),
        ({"format": 0}, "lacks"),
    ]:
        with pytest.raises(ValueError, match=words):
            Plan.from_json(json.dumps(json.loads(plan.to_json()) | change))


def test_plans_and_programs_read_well(ranks):
    def on_each_rank():
        case = wide(width=8)
        case.loss = lambda y, _: y.renorm(2, 0, 1.0).sum()
        step = case.step(loader=[case.args], sharding={"enable": True, "stage": 3})
        programs = (
            step.serial_main_program(),
            step.dist_main_program("eval"),
            step.dist_startup_program(),
        )
        return str(step.plan), *map(str, programs)

    plan, serial, evaluation, startup = ranks(2, "shm").run(on_each_rank)[0]
    assert "{0,2,4,6}.weight  [8, 8]  Shard(0)  Shard(0)" in plan
    assert "Replicated for want of a rule: renorm" in plan
    assert "addmm: float32[4, 8] = addmm(_0_bias, batch_0, permute)" in serial
    assert "# backward" in serial
    assert "all_gather(" in evaluation
    assert "# backward" not in evaluation
    assert "parameter _0_weight: float32[4, 8]" in startup


class Branching(nn.Linear):
    def forward(self, x):
        return self.then(super().forward(x))


@pytest.mark.parametrize(
    ("then", "words"),
    [
        (lambda y: y if y.sum() > 0 else -y, r"test_planning.py:\d+:\n.*y if y.sum\(\) > 0"),
        (lambda y: y / y.max().item(), r"y.max\(\).item\(\)"),
        (lambda y: y[y > 0], "depends on data"),
        (lambda y: y * random.random(), "Random.random, whose result differs"),
    ],
)
def test_full_graph_refuses_what_cannot_be_captured_and_names_the_line(ranks, then, words):
    def on_each_rank():
        case = zoo.Case(Branching(2, 2), torch.sum, (torch.ones(3, 2),))
        case.model.then, weight = then, case.model.weight
        with pytest.raises(oarlock.CaptureError, match=f"(?s){words}"):
            case.step(loader=[case.args], full_graph=True)
        assert case.model.weight is weight

    ranks(2, "shm").run(on_each_rank)


def test_a_branch_on_what_the_shapes_decide_is_captured(ranks):
    def on_each_rank():
        case = zoo.Case(Branching(2, 2), torch.sum, (torch.ones(3, 2),))
        case.model.then = lambda y: (
            0 if torch.rand([]) < 0.0 else y * torch.arange(len(y))[-1].item()
        )
        zoo.assert_trains_alike(case, case.step)

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"shardng": {}}, "Did you mean 'sharding'"),
        ({"amp": {"dtyp": "bfloat16"}}, "Did you mean 'amp.dtype'"),
        ({"sharding": {"stage": 4}}, "sharding.stage to 4"),
        ({"memory_limit": "lots"}, "4GiB"),
        ({"pipeline": {"enable": True, "schedule_mode": "1F1"}}, "Did you mean '1F1B'"),
        ("full", "must be a dict"),
    ],
)
def test_a_strategy_refuses_what_it_would_not_do(config, words):
    with pytest.raises(ValueError, match=words):
        dist.Strategy(config)


def test_strategies_share_nothing_and_a_forgotten_enable_is_noticed(ranks):
    first, second = dist.Strategy(), dist.Strategy()
    first.sharding.stage = 3
    first.recompute.layers.append("0")
    assert (second.sharding.stage, second.recompute.layers) == (1, [])
    with pytest.raises(ValueError, match="is a section"):
        first.sharding = None

    def on_each_rank():
        with pytest.warns(UserWarning, match="sharding has settings"):
            dist.to_static(nn.Linear(1, 1), strategy=first)

    ranks(1, "shm").run(on_each_rank)
