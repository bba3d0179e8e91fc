"""Large gradients are written into buffers that outlive the step."""

import torch
from small_programs import assert_is_autograds, inputs_for, mlp, program_of
from torch import nn

from oarlock.graph.codegen import to_function
from oarlock.spmd.passes import optimize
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


class Table(nn.Embedding):
    def forward(self, x):
        return super().forward(x.abs().long())


def test_a_cast_gradient_and_an_embeddings_get_one_too():
    model = nn.Sequential(Table(2**16, 4), nn.Linear(4, 2**16, bias=False))
    program = program_of(model, amp=True)
    expected = to_function(program)(inputs_for(model))[1]
    keep_gradient_buffers(optimize(program, overlaps=False, keeps_buffers=False))
    buffers = {key: torch.full((2**16, 4), torch.nan) for key in kept_buffers(program)}
    gradients = to_function(program)(inputs_for(model) | buffers)[1]
    assert {*map(id, gradients.values())} == {*map(id, buffers.values())}
    torch.testing.assert_close(gradients, expected)
