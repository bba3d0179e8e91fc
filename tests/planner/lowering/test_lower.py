"""The same settings are lowered in the same way, with and without micro-batches."""

import random

import pytest
import torch
from drawn_plans import draw_plans
from torch import nn
from wide_model import wide

from oarlock.graph.analysis import memory
from oarlock.graph.program import meta_of, name_of, type_of
from oarlock.planner.offline.study import study
from oarlock.planner.search.request import Constraints
from oarlock.spmd.graph_resharder import is_weight

BFLOAT16 = {"enable": True, "dtype": "bfloat16"}


def collectives_on_weights(step, shapes):
    """Return the names and dtypes of the collectives on weights, and on tensors of their shapes."""
    return {
        (name_of(node.target), type_of(tensor).dtype)
        for node in step.dist_main_program().calls()
        if (resharding := meta_of(node).resharding)
        for value, tensor in zip(resharding.values, node.kwargs["tensors"], strict=True)
        if is_weight(value) or type_of(value[0]).shape in shapes
    }


@pytest.mark.quick_with(amp=True)
@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_micro_batches_change_neither_the_weights_nor_what_is_sent(ranks, zero, amp):
    def on_each_rank():
        found = []
        for count in (None, 1, 2):
            case = wide(rows=12, width=24)
            settings = {"sharding": {"enable": zero > 0, "stage": zero or 1}}
            settings["amp"] = BFLOAT16 if amp else False
            if count:
                settings["pipeline"] = {"enable": True, "pp_degree": 1, "accumulate_steps": count}
            (step := case.step(**settings)).verify(*case.args)
            found.append((step.plan.parameters, collectives_on_weights(step, [(24, 24), (24,)])))
        return found

    (weights, sent), *others = ranks(3, "shm").run(on_each_rank)[0]
    assert others == [(weights, sent)] * 2
    is_sharded = zero == 3 or (zero > 0 and amp)
    assert {(x.stored != ["R"], x.updated != ["R"]) for x in weights.values()} == {
        (is_sharded, zero > 0)
    }
    expected = {("reduce_scatter" if zero else "all_reduce", torch.float32)}
    if is_sharded:
        expected.add(("all_gather", torch.bfloat16 if amp else torch.float32))
    assert sent == expected


def test_no_strategy_makes_ranks_sum_a_gradient_in_bfloat16(ranks):
    def on_each_rank():
        reductions = set()
        for seed in range(4):
            with pytest.MonkeyPatch.context() as patch:
                draw_plans(patch, random.Random(seed), (2,), regather=False)
                case = wide(rows=10, width=24)
                step = case.step(auto_mode="full", use_cache=False, amp=BFLOAT16)
                step.verify(*case.args)
            sent = collectives_on_weights(step, [(24, 24)])
            reductions |= {dtype for name, dtype in sent if "reduce" in name}
        return reductions

    assert ranks(2, "shm").run(on_each_rank)[0] == {torch.float32}


@pytest.mark.parametrize("zero", [0, 3])
def test_the_peak_of_one_stage_and_one_micro_batch_is_that_of_its_program(zero):
    given = Constraints.given(tp=1, pp=1, micro_batch=4, zero=zero, recompute="none")
    model = nn.Sequential(nn.Embedding(53, 24), nn.GELU(), nn.Linear(24, 53))
    best = study(model, "2xA100", 8, 64, None, None, given).best
    program, kinds = best.step.program, best.fullest_stage
    inputs = sum(type_of(each).nbytes for each in program.inputs.values() if type_of(each))
    in_use = max(nbytes for _, nbytes in memory.bytes_in_use(program))
    assert best.peak_bytes == inputs + kinds["optimizer"] + in_use
