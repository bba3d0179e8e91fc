"""`plan` predicts what known arithmetic gives, and its plans run in real jobs."""

import itertools
import math
import statistics
from dataclasses import replace
from typing import get_args

import pytest
import torch
import zoo
from torch import nn

from oarlock.cluster import Cluster
from oarlock.planner import plan
from oarlock.planner.offline import tracing
from oarlock.planner.offline.study import study
from oarlock.planner.plans import with_headroom
from oarlock.planner.search.estimate import Estimator
from oarlock.planner.search.judge import by_layers, judge
from oarlock.planner.search.request import Constraints
from oarlock.planner.search.solutions import Solutions
from oarlock.spmd.pipeline.schedules import ScheduleName

PLAIN = {"tp": 1, "pp": 1, "micro_batch": 1, "virtual_stages": 1, "zero": 0, "recompute": "none"}
PARAMETERS_7B, LAYER_7B, EMBEDDING_7B = 6_738_415_616, 202_383_360, 131_072_000


@pytest.mark.thorough
def test_memory_follows_zeros_formulas(llama):
    plans = [plan(llama(), "8xA100", 8, 128, **PLAIN | {"zero": zero}) for zero in (0, 3)]
    for each, shards in zip(plans, (1, 8), strict=True):
        assert each.memory["optimizer"] == pytest.approx(8 * PARAMETERS_7B / shards, rel=1e-3)
        # The figures are those of the peak, which may come before backward has reached the
        # first layer and the embedding.
        gradients, last = 4 * PARAMETERS_7B // shards, 4 * (LAYER_7B + EMBEDDING_7B) // shards
        assert gradients - last <= each.memory["gradients"] <= gradients * 1.001
        assert each.peak_bytes >= each.memory["parameters"] + each.memory["optimizer"] + gradients
    assert [each.fits for each in plans] == [False, True]


@pytest.mark.thorough
def test_tensor_parallelism_shards_the_sequence_too(llama):
    fixed = PLAIN | {"recompute": "selective"}
    one, eight = (plan(llama(), f"{x}xA100", 1, 32768, **fixed | {"tp": x}) for x in (1, 8))
    assert eight.memory["activations"] < one.memory["activations"] / 6
    layer = {
        key.split(".")[-2]: x.stored[1] for key, x in eight.parameters.items() if ".31." in key
    }
    assert [layer[x][:2] for x in ("q_proj", "o_proj", "up_proj", "down_proj")] == ["S0", "S1"] * 2


@pytest.mark.thorough
def test_a_slow_network_leads_to_a_pipeline(llama):
    fast, slow = (plan(llama(), f"4x2xA100,inter={x}", 64, 2048, tp=1) for x in (200, 0.2))
    assert (fast.stages, slow.stages, fast.fits, slow.fits) == (1, 4, True, True)
    least = 6 * PARAMETERS_7B * 64 * 2048 / (8 * 312e12)
    assert least < fast.step_seconds < slow.step_seconds < 10 * least


@pytest.mark.thorough
def test_the_search_is_as_good_as_the_best_width_that_can_be_forced():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    given = model, "2x1xA100,inter=1", 256, 65536
    forced = [plan(*given, pp=1, tp=tp).step_seconds for tp in (1, 2)]
    assert plan(*given, pp=1).step_seconds == pytest.approx(min(forced), rel=0.005)


def test_the_bound_that_spares_a_simulation_holds_and_is_close():
    widths = [64, 512, 128, 1024, 64, 256, 256, 2048, 64, 128, 64, 512, 64]
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    given = Constraints.given(tp=1, pp=2, micro_batch=1, virtual_stages=1, zero=0, recompute="none")
    found = study(model, "6x2xA100,inter=1", 120, 4096, None, None, given)
    estimator, ratios = Estimator(by_layers(found.best.step, found.best.hardware, 12)), []
    for stages, count, virtual, zero, schedule in itertools.product(
        (1, 2, 3, 4), (1, 2, 5, 10), (1, 2, 3), (0, 1, 3), get_args(ScheduleName)
    ):
        config = replace(found.best.config, mesh=(12 // stages, 1), zero=zero, schedule=schedule)
        config = replace(config, stages=stages, virtual_stages=virtual, micro_batches=count)
        estimate = estimator.estimate(config).balanced(found.limit)
        ratios.append(estimate.seconds_without_stalls / estimate.seconds)
    assert max(ratios) == pytest.approx(1)
    assert statistics.median(ratios) > 0.8


@pytest.mark.parametrize("micro_batch", [1, 2])
def test_estimates_are_close_to_the_programs_that_they_stand_for(micro_batch):
    layers = (nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(4))
    given = Constraints.given(tp=1, pp=1, micro_batch=micro_batch, zero=0, recompute="none")
    probe = study(nn.Sequential(*layers), "2x4xA100", 16, 2048, None, None, given)
    request, hardware = probe.request, probe.best.hardware
    for stages, zero in itertools.product((1, 2), range(4)):
        config = replace(probe.best.config, mesh=(8 // stages, 1), zero=zero)
        config = replace(config, stages=stages, micro_batches=2 * stages // micro_batch)
        estimate = (
            Estimator(by_layers(probe.best.step, hardware, 2))
            .estimate(config)
            .balanced(probe.limit)
        )
        solved = Solutions(request, hardware).of(config, math.inf)
        judged = judge(request, request.lowering.lower(config, solved, hardware), hardware)
        assert estimate.seconds == pytest.approx(judged.seconds, rel=0.1), config
        assert estimate.peak_bytes == pytest.approx(judged.peak_bytes, rel=0.25), config


def test_a_limit_that_the_best_plan_just_meets_does_not_prune_it():
    """Its estimate is a few percent above what its program needs."""
    model = nn.Sequential(*(nn.Linear(2048, 2048, device="meta") for _ in range(4)))
    given = (model, "4xA100", 16, 2048)
    best = plan(*given, tp=1, recompute="none")
    found = plan(*given, tp=1, recompute="none", memory_limit=with_headroom(best.peak_bytes))
    assert found.step_seconds == best.step_seconds


def test_the_mesh_follows_the_links_and_not_the_listing(tmp_path):
    uniform = Cluster.parse("2x2xA100,inter=1")
    uniform.devices[1].global_id, uniform.devices[2].global_id = 2, 1
    uniform.save(tmp_path / "crossed.json")
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    found = plan(model, tmp_path / "crossed.json", 8, pp=2, dp=2)
    assert sorted(map(sorted, (found.ranks[:2], found.ranks[2:]))) == [[0, 2], [1, 3]]


@pytest.mark.thorough
def test_the_layers_that_are_not_captured_change_nothing(llama, monkeypatch):
    given = llama(num_hidden_layers=6), "4xA100", 8, 1024
    short = plan(*given, **PLAIN | {"pp": 2, "zero": 1})
    monkeypatch.setattr(tracing, "kinds_of_layers", lambda *_: {})
    whole = plan(*given, **PLAIN | {"pp": 2, "zero": 1})
    assert short.parameters == whole.parameters
    assert short.step_seconds == pytest.approx(whole.step_seconds, rel=0.01)
    assert short.peak_bytes == pytest.approx(whole.peak_bytes, rel=0.01)


def test_only_two_of_many_similar_layers_are_captured_unless_the_loss_follows_them():
    def studied(model):
        return study(
            model, "3xA100", 6, None, None, None, Constraints.given(pp=3, virtual_stages=1)
        )

    series = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(9)))
    found = studied(nn.Sequential(series, nn.Linear(8, 8)))
    assert found.request.workload.layers.names == ["0.0", "0.1", "1"]
    assert [found.plan.parameters[f"0.{x}.0.weight"].stage for x in (0, 5, 8)] == [0, 1, 2]
    assert len(studied(series).request.workload.layers.names) == 9


def test_similar_layers_that_see_other_shapes_are_not_alike(monkeypatch):
    class Growing(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x).repeat(1, 2, 1)
            return x

    given = Growing(*(nn.Linear(64, 64) for _ in range(6))), "1xA100", 4, 16
    short = plan(*given, **PLAIN)
    monkeypatch.setattr(tracing, "kinds_of_layers", lambda *_: {})
    assert short.peak_bytes == plan(*given, **PLAIN).peak_bytes


def test_a_small_mesh_takes_the_best_part_of_the_cluster(tmp_path):
    cluster = Cluster.parse("3x4xA100,inter=1")
    for slow in (0, 1, 5):
        cluster.devices[slow].hp_gflops /= 4
    cluster.save(tmp_path / "mixed.json")
    model, fixed = nn.Linear(4096, 4096), {"dp": 4, "tp": 1, "pp": 1}
    part, alone = (plan(model, x, 64, **fixed) for x in (tmp_path / "mixed.json", "4xA100"))
    assert part.step_seconds == pytest.approx(alone.step_seconds)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "size", "fixed"),
    [
        ("llama", 4, {"pp": 2, "tp": 2, "recompute": "selective"}),
        ("gpt2", 3, {"dp": 3, "zero": 3, "micro_batch": 1}),
        *(
            pytest.param(name, 4, fixed, marks=pytest.mark.slow)
            for name in ("gpt2", "bert", "t5", "neox", "gemma2")
            for fixed in (
                {"tp": 2, "dp": 2, "zero": 1},
                {"pp": 2, "tp": 2, "recompute": "full"},
                {},
            )
        ),
    ],
)
def test_a_saved_plan_runs_as_it_was_made(ranks, tmp_path, name, size, fixed):
    made = plan(zoo.build(name).model, f"{size}xCPU", 6, 6, **fixed)
    made.save(tmp_path / "plan.json")

    def on_each_rank():
        case = zoo.build(name, rows=6)
        return zoo.assert_trains_alike(case, lambda: case.step(plan=tmp_path / "plan.json")).plan

    run = ranks(size, "shm").run(on_each_rank)[0]
    assert (run.mesh, run.ranks, run.pipeline) == (made.mesh, made.ranks, made.pipeline)
    assert run.parameters == made.parameters


def test_micro_batches_may_be_unequal_as_in_a_job():
    found = plan(nn.Linear(8, 8), "2xA100", 17, dp=2, micro_batch=3).pipeline
    assert (found.micro_batches, found.rows) == (3, 6)


def test_the_search_splits_backward_if_memory_allows_and_no_schedule_is_asked_for():
    layers = (nn.Linear(8192, 8192, device="meta") for _ in range(8))
    given = nn.Sequential(*layers), "4xA100", 8, 16384
    fixed = {"pp": 4, "virtual_stages": 1, "micro_batch": 1}
    split, whole = plan(*given, **fixed), plan(*given, **fixed, recompute="none")
    assert (split.pipeline.schedule, whole.pipeline.schedule) == ("ZBH1", "1F1B")
    assert split.step_seconds < 0.9 * whole.step_seconds
    assert split.peak_bytes > whole.peak_bytes
    assert plan(*given, **fixed, memory_limit=split.peak_bytes).pipeline.schedule == "1F1B"


def test_a_full_search_uses_micro_batches_when_nothing_else_fits(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4))
        case = zoo.Case(nn.Sequential(*layers), nn.MSELoss(), tuple(torch.randn(2, 8, 512, 16)))
        limit = zoo.smallest_limit(case, auto_mode="full")
        assert limit < zoo.smallest_limit(case)
        return zoo.assert_trains_alike(
            case, lambda: case.step(auto_mode="full", memory_limit=limit)
        ).plan

    found = ranks(2, "shm").run(on_each_rank)[0]
    assert found.fits
    assert found.pipeline.micro_batches > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tp": 3}, "must make 8 ranks"),
        ({"pp": 8}, "too few"),
        ({"recompute": "ful"}, "full"),
        ({"memory_limit": 100}, "No plan fits .* The smallest needs"),
    ],
)
def test_what_cannot_be_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), "8xA100", 16, **arguments)
