"""The search finds the best plan that fits, and never one that changes a result."""

import contextlib
import io
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from wide_model import planned, wide

import oarlock
import oarlock.distributed as dist
from oarlock.cluster import Cluster, probe
from oarlock.graph.analysis import memory
from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import RunsOn, runs_on
from oarlock.planner import plan
from oarlock.planner.hardware import Hardware
from oarlock.planner.offline.models import example_of
from oarlock.planner.offline.study import study
from oarlock.planner.offline.tracing import trace
from oarlock.planner.search.choose import choose
from oarlock.planner.search.request import Constraints, PlanRequest
from oarlock.planner.search.solver import AxisSolver
from oarlock.runtime.job_planner import JobPlanner


@pytest.mark.parametrize("seconds", [60, 0])
def test_a_plan_is_never_worse_than_the_plain_ones(ranks, seconds):
    def on_each_rank():
        # On a busy machine, the probe finds latencies at which other plans are rightly faster.
        quiet_machine = probe.Measurement(Cluster.parse("2xCPU"), overlaps=False)
        with mock.patch.object(probe, "measure", return_value=quiet_machine):
            plain = [planned(wide()), planned(wide(), sharding={"enable": True, "stage": 3})]
            return planned(wide(), auto_mode="full", search_seconds=seconds, use_cache=False), plain

    found, plain = ranks(2, "shm").run(on_each_rank)[0]
    assert found.step_seconds <= min(each.step_seconds for each in plain)
    assert (found.origin == "found by search") == bool(seconds)
    if seconds:  # few samples and large weights: send the activations
        assert (
            sum(x.nbytes for x in found.collectives)
            < sum(x.nbytes for x in plain[0].collectives) / 20
        )


def test_ranks_that_wait_for_the_search_report_no_stall(ranks):
    def slowly(*args, **kwargs):
        time.sleep(3.5)
        return choose(*args, **kwargs)

    def on_each_rank():
        def impatiently(*args):
            dist.barrier()
            usual = oarlock.get_flags("FLAGS_stall_seconds")
            oarlock.set_flags({"FLAGS_stall_seconds": 1.0})
            found = plan_job(*args)
            oarlock.set_flags(usual)
            return found

        plan_job, machine = JobPlanner.plan, probe.Measurement(Cluster.parse("2xCPU"), False)
        with (
            mock.patch.object(probe, "measure", return_value=machine),
            mock.patch("oarlock.runtime.job_planner.choose", slowly),
            mock.patch.object(JobPlanner, "plan", impatiently),
            contextlib.redirect_stderr(said := io.StringIO()),
        ):
            planned(wide())
        return said.getvalue()

    assert ranks(2, "shm").run(on_each_rank) == ["", ""]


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


def normalised(norm):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Conv1d(8, 8, 1), norm(), nn.Tanh()) for _ in range(4))
    return zoo.Case(nn.Sequential(*layers), nn.MSELoss(), tuple(torch.randn(2, 8, 8, 256)))


def with_batch_norm():
    return normalised(lambda: nn.BatchNorm1d(8))


def without_batch_norm():
    return normalised(lambda: nn.GroupNorm(2, 8))


def test_batch_norm_gets_no_micro_batches_unless_they_are_asked_for(ranks):
    def on_each_rank():
        def count(case, **settings):
            pipeline = zoo.assert_trains_alike(case, lambda: case.step(**settings)).plan.pipeline
            return pipeline.micro_batches if pipeline else 1

        counts, stages = [], {"enable": True}
        for build in (with_batch_norm, without_batch_norm):
            limit = zoo.smallest_limit(build(), auto_mode="full")
            counts += [count(build(), auto_mode="full", memory_limit=limit)]
            counts += [count(build(), pipeline=stages)]
        asked = planned(with_batch_norm(), pipeline=stages | {"accumulate_steps": 4})
        owns = {}, stages | {"accumulate_steps": 1}
        under_that_plan = [count(with_batch_norm(), plan=asked, pipeline=each) for each in owns]
        return counts, asked.pipeline.micro_batches, under_that_plan

    counts, asked, under_that_plan = ranks(2, "shm").run(on_each_rank)[0]
    assert [each > 1 for each in counts] == [False, False, True, True]
    assert (asked, under_that_plan) == (4, [1, 1])


@pytest.mark.thorough
def test_the_search_does_not_change_which_samples_batch_norm_sees(ranks):
    def on_each_rank():
        def loss(**settings):
            case = with_batch_norm()
            return case.run(case.step(pipeline=pipeline, **settings))

        pipeline = {"enable": True, "pp_degree": 1, "micro_batch_size": 1}
        least = zoo.smallest_limit(with_batch_norm(), auto_mode="full", pipeline=pipeline)
        torch.testing.assert_close(loss(auto_mode="full", memory_limit=least), loss())

    ranks(2, "shm").run(on_each_rank)


def test_batch_norm_without_a_momentum_is_refused_micro_batches_by_name(ranks):
    def on_each_rank():
        case, pipeline = with_batch_norm(), {"enable": True, "accumulate_steps": 2}
        case.run(step := case.step(pipeline=pipeline))
        case.model[1][1].momentum = None  # as `swa_utils.update_bn` sets it
        from_the_start = normalised(lambda: nn.BatchNorm1d(8, momentum=None))
        for each in (step, from_the_start.step(pipeline=pipeline)):
            with pytest.raises(oarlock.CaptureError, match=r"\.1 has momentum=None"):
                case.run(each)

    ranks(2, "shm").run(on_each_rank)


def of_samples(count):
    case = without_batch_norm()
    return zoo.Case(case.model, case.loss, tuple(torch.randn(2, count, 8, 256)))


def test_the_planner_leaves_no_replica_without_a_sample_of_a_micro_batch(ranks):
    def on_each_rank():
        case, pipeline = of_samples(7), {"enable": True, "pp_degree": 1}
        step = zoo.assert_trains_alike(case, lambda: case.step(pipeline=pipeline), steps=1)
        return step.plan.pipeline.micro_batches

    assert ranks(2, "shm").run(on_each_rank) == [3, 3]


@pytest.mark.thorough
def test_a_smaller_batch_fits_although_the_replicas_cannot_share_it_evenly(ranks):
    def on_each_rank():
        pipeline = {"enable": True, "pp_degree": 1}
        roomy = planned(case := of_samples(8), pipeline=pipeline)
        case.run(step := case.step(pipeline=pipeline, memory_limit=int(roomy.peak_bytes * 1.2)))
        expected = (last := of_samples(7)).eager_loss(step.gather_model())
        torch.testing.assert_close(last.run(step), expected)

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_a_search_that_runs_out_of_time_still_finds_the_smallest_plan(ranks):
    def on_each_rank():
        settings = {"auto_mode": "full", "pipeline": {"enable": True, "pp_degree": 1}}
        return [zoo.smallest_limit(wide(), search_seconds=each, **settings) for each in (0, 60)]

    hurried, least = ranks(2, "shm").run(on_each_rank)[0]
    assert hurried == least


def contrastive(outputs, targets):
    return F.cross_entropy(outputs.flatten(1) @ targets.flatten(1).T, torch.arange(len(outputs)))


@pytest.mark.parametrize(
    ("build", "loss", "mixes_samples"),
    [
        (with_batch_norm, F.mse_loss, True),
        (without_batch_norm, contrastive, True),
        (without_batch_norm, F.mse_loss, False),
    ],
)
def test_an_offline_search_keeps_the_batch_whole_if_samples_mix(build, loss, mixes_samples):
    found = plan(lambda: (build().model, build().args, loss), "4xCPU", 8, pp=2, tp=1)
    assert (found.pipeline.micro_batches == 1) == mixes_samples


def test_each_program_is_solved_once_however_many_finalists_share_it(monkeypatch):
    solved, solve = [], AxisSolver.solve

    def counting(solver, price, deadline):
        config = solver._config
        solved.append((config.mesh, config.is_pipelined, config.micro_batches))
        return solve(solver, price, deadline)

    monkeypatch.setattr(AxisSolver, "solve", counting)
    given = wide().model, "2x4xA100,inter=1", 16, 64
    roomy = plan(*given, tp=2)
    assert len(set(solved)) == len(solved) > 1
    assert (tuple(roomy.stage_mesh), roomy.pipeline.micro_batches) in [x[::2] for x in solved]
    solved.clear()
    with pytest.raises(ValueError, match="No plan fits"):  # every ZeRO stage and recomputation
        plan(*given, dp=2, tp=2, pp=2, micro_batch=2, memory_limit=1)
    assert len(solved) == 1


def test_a_plan_that_is_left_to_the_solver_is_solved_once_under_any_limit(monkeypatch):
    prices, solve = [], AxisSolver.solve
    monkeypatch.setattr(AxisSolver, "solve", lambda *x: prices.append(x[1]) or solve(*x))
    workload = trace(example_of(wide().model, 4, None), torch.float32, is_cpu=True)

    def best(limit):
        request = PlanRequest(workload, Constraints(pipeline=False), 2, limit)
        return choose(request, Hardware(Cluster.parse("2xCPU"), (0, 1), False), 60, False).best

    roomy, least = best(2**40), best(1)
    assert best(least.required_bytes).required_bytes == least.required_bytes <= roomy.required_bytes
    assert [each > 0 for each in prices] == [False, True, True]


def test_a_pipelines_memory_is_that_of_its_stages_programs():
    model = nn.Sequential(nn.Embedding(53, 24), nn.Linear(24, 99), nn.GELU(), nn.Linear(99, 53))
    given = Constraints.given(pp=2, micro_batch=1, virtual_stages=1, recompute="none")
    best = study(model, "2xA100", 6, 64, "float32", None, given).best
    for stage, in_flight in enumerate((2, 1)):
        program = best.attributions[stage].step.program
        sums = [x for x in program.calls() if runs_on(x) is not RunsOn.EVERY]
        in_use = dict(memory.bytes_in_use(program, besides=sums))
        _, kept, _ = (nbytes for x, nbytes in in_use.items() if x.target is pipeline_ops.pause)
        expected = max(in_use.values()) + (in_flight - 1) * kept + 2 * best.sizes.crossing[stage]
        assert best.memory_of_stages()[stage].transient[:-1].max() == expected
