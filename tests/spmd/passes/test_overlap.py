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
        calls(local, *watched) == "mm mm mm all_reduce mm mm all_reduce all_reduce wait wait wait"
    )


def most_in_flight(local):
    changes = (("sync" in x.kwargs) - (x.target is collectives.wait) for x in local.calls())
    in_flight = [*itertools.accumulate(changes)]
    assert in_flight[-1] == 0
    return max(in_flight)


@pytest.mark.parametrize(
    ("zero", "is_tight", "most"), [(0, False, 2), (3, False, 5), (0, True, 1), (3, True, 3)]
)
def test_few_collectives_are_in_flight_however_deep_the_model(zero, is_tight, most):
    overlap_collectives(local := rank_program(program_of(mlp(*[4] * 13)), zero=zero), is_tight)
    assert most_in_flight(local) == most


def test_small_weights_are_gathered_further_ahead_than_large_ones():
    local = rank_program(program_of(mlp(32, 32, 32, *[2] * 9)), zero=3)
    overlap_collectives(local, is_tight=True)
    gathers = calls(local, "all_gather", "mm").split(" mm ")
    assert [each.count("all_gather") for each in gathers[:2]] == [2, 9]


def test_a_collective_beyond_a_tight_budget_blocks():
    local = rank_program(program_of(mlp(*[4] * 13, 400)))
    overlap_collectives(local, is_tight=True)
    sizes = {
        "sync" in x.kwargs: meta_of(x).resharding.nbytes
        for x in local.calls()
        if meta_of(x).resharding
    }
    assert sizes[False] == 4 * 400 * 4 > sizes[True]
