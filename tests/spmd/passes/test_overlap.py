"""Collectives start early, and are waited for late."""

import itertools

import pytest
from small_programs import calls, mlp, program_of, rank_program

from oarlock.graph.program import meta_of
from oarlock.spmd import collectives
from oarlock.spmd.passes.overlap import overlap_collectives


def test_the_next_weight_is_gathered_while_a_layer_computes():
    local, watched = rank_program(program_of(mlp(4, 6, 8)), zero=3), ("all_gather", "wait", "mm")
    assert calls(local, *watched).startswith("all_gather mm all_gather mm ")
    overlap_collectives(local)
    assert calls(local, *watched).startswith("all_gather all_gather wait mm wait mm ")


def test_backward_goes_on_while_a_gradient_is_reduced():
    local, watched = rank_program(program_of(mlp(4, 6, 8))), ("all_reduce", "wait", "mm")
    assert calls(local, *watched) == "mm mm mm all_reduce mm mm all_reduce all_reduce"
    overlap_collectives(local)
    assert (
        calls(local, *watched) == "mm mm mm all_reduce mm mm all_reduce wait all_reduce wait wait"
    )


@pytest.mark.parametrize(("zero", "most"), [(0, 2), (3, 3)])
def test_few_collectives_are_in_flight_however_deep_the_model(zero, most):
    overlap_collectives(local := rank_program(program_of(mlp(*[4] * 9)), zero=zero))
    changes = (bool(meta_of(x).resharding) - (x.target is collectives.wait) for x in local.calls())
    in_flight = [*itertools.accumulate(changes)]
    assert (max(in_flight), in_flight[-1]) == (most, 0)
