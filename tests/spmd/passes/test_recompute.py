"""Backward computes again what forward need then not keep."""

import pytest
from small_programs import assert_computes_the_step, mlp, program_of
from torch import nn

from oarlock.graph.program import meta_of
from oarlock.spmd.passes.recompute import recompute, weights_in


def kept_for_backward(program):
    backward = (each for each in program.calls() if meta_of(each).backward)
    read = {source for node in backward for source in node.all_input_nodes}
    return [x.name for x in program.calls() if x in read and not meta_of(x).backward]


@pytest.mark.parametrize(
    ("is_selective", "kept", "repeated"),
    [(False, ["tanh_1"], ["permute", "mm", "tanh"]), (True, ["mm", "tanh_1"], ["tanh"])],
)
def test_a_layer_keeps_only_what_leaves_it(is_selective, kept, repeated):
    program = program_of(model := nn.Sequential(mlp(4, 6, 8)))
    assert kept_for_backward(program) == ["tanh", "tanh_1"]
    recompute(program, ["0"], is_selective)
    assert kept_for_backward(program) == kept
    assert [name for x in program.calls() if (name := meta_of(x).recomputes)] == repeated
    assert_computes_the_step(program, model)


def test_no_cast_of_a_weight_is_kept_for_backward():
    program = program_of(mlp(4, 6, 8), amp=True)  # This has run `rederive_weights`.
    weights = {each.name for each in weights_in(program)}
    assert weights.isdisjoint(kept_for_backward(program))
    assert [meta_of(x).recomputes in weights for x in program.calls()].count(True) == 1
