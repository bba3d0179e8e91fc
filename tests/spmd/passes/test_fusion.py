"""Runs of ATen operators become calls of compiled functions."""

import pytest
from small_programs import assert_computes_the_step, calls, mlp, program_of, rank_program
from torch import nn

from oarlock.spmd.passes.fusion import fuse_operators


def test_a_collective_ends_a_run():
    local = rank_program(program_of(mlp(4, 6, 8)))
    assert calls(local).count("mm") == 5
    fuse_operators(local)
    assert calls(local) == "fused all_reduce fused all_reduce all_reduce"


def test_a_random_operator_is_left_out():
    program = program_of(nn.Sequential(*mlp(4, 6), nn.Dropout()))
    fuse_operators(program)
    assert calls(program) == "fused dropout_mask fused"


@pytest.mark.slow
def test_the_fused_program_computes_the_same():
    fuse_operators(program := program_of(model := mlp(4, 6, 8)))
    assert calls(program) == "fused"
    assert_computes_the_step(program, model)
