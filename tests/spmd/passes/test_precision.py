"""Under mixed precision a parameter is cast once a step, and a gradient widened as it is summed."""

import torch
from small_programs import micro_batched, mlp, program_of

from oarlock.graph.kernels import pipeline_ops
from oarlock.graph.program import RunsOn, meta_of, runs_on, type_of
from oarlock.spmd.passes.precision import (
    cast_gradients,
    fold_casts_into_sums,
    is_cast_of_parameter,
    keep_working_copies,
    kept_copies,
    make_working_copies,
)


def casts_in(program):
    return [each for each in program.calls() if is_cast_of_parameter(each)]


def test_a_parameters_cast_moves_next_to_it_and_into_the_first_micro_batch():
    program = program_of(mlp(4, 6), amp=True)
    (cast,), weight = casts_in(program), program.inputs["0.weight"]
    assert cast.prev is not weight
    make_working_copies(program)
    assert cast.prev is weight
    assert [each for each in program.calls() if meta_of(each).is_working_copy] == [cast]
    assert [*map(runs_on, casts_in(micro_batched(program, 3)))] == [RunsOn.FIRST]


def test_forward_and_backward_share_one_working_copy():
    program = program_of(mlp(4, 6, 8), amp=True)
    assert [meta_of(each).backward for each in casts_in(program)] == [False, False, True]
    make_working_copies(program)
    _, second = casts_in(program)
    assert {meta_of(each).backward for each in second.users} == {False, True}


def test_a_kept_working_copy_is_an_input_unless_the_step_returns_it():
    make_working_copies(program := program_of(mlp(4, 6, 8), amp=True))
    program.replace(program.outputs.results[0], casts_in(program)[1])
    keep_working_copies(program)
    assert {key: repr(type_of(x)) for key, x in kept_copies(program).items()} == {
        "0.weight": "bfloat16[6, 4]"
    }
    assert casts_in(program) == program.outputs.results


def test_a_gradient_leaves_the_program_in_the_dtype_of_its_sum():
    program = program_of(mlp(4, 6), amp=True)
    cast_gradients(program, torch.bfloat16)
    assert program.outputs.gradients["0.weight"].target is torch.ops.aten.mm.default
    cast_gradients(program, torch.float32)
    assert repr(type_of(program.outputs.gradients["0.weight"])) == "float32[6, 4]"


def test_a_sum_over_micro_batches_reads_a_gradient_before_its_cast():
    program = micro_batched(program_of(mlp(4, 6), amp=True), 3)
    total = program.outputs.gradients["0.weight"]
    assert total.target is pipeline_ops.accumulate
    assert repr(type_of(total.all_input_nodes[0])) == "float32[6, 4]"
    fold_casts_into_sums(program)
    assert repr(type_of(total.all_input_nodes[0])) == "bfloat16[6, 4]"
    assert repr(type_of(total)) == "float32[6, 4]"
