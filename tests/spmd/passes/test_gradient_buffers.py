"""Large gradients are written into buffers that outlive the step."""

import torch
from small_programs import assert_is_autograds, inputs_for, mlp, program_of

from oarlock.graph.codegen import to_function
from oarlock.spmd.passes.gradient_buffers import keep_gradient_buffers, kept_buffers


def test_only_a_large_gradient_gets_a_buffer_and_is_returned_in_it():
    program = program_of(model := mlp(4, 512, 512))
    assert kept_buffers(program) == {}
    keep_gradient_buffers(program)
    assert [*kept_buffers(program)] == ["gradient of 2.weight"]
    buffer = torch.empty(512, 512)
    outputs = to_function(program)(inputs_for(model) | {"gradient of 2.weight": buffer})
    assert outputs[1]["2.weight"] is buffer
    assert_is_autograds(outputs, model)
