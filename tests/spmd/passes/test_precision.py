"""Under mixed precision a parameter is cast once a step."""

from small_programs import micro_batched, mlp, program_of

from oarlock.graph.program import RunsOn, meta_of, runs_on
from oarlock.spmd.passes.precision import is_cast_of_parameter, make_working_copies


def casts_in(program):
    return [each for each in program.calls() if is_cast_of_parameter(each)]


def test_a_parameters_cast_moves_next_to_it_and_into_the_first_micro_batch():
    program = program_of(mlp(4, 6), amp=True)
    (cast,), weight = casts_in(program), program.inputs["0.weight"]
    assert (cast.prev is weight, runs_on(cast)) == (False, RunsOn.EVERY)
    make_working_copies(program)
    assert (cast.prev is weight, runs_on(cast)) == (True, RunsOn.FIRST)
    assert [each for each in program.calls() if meta_of(each).is_working_copy] == [cast]


def test_forward_and_backward_share_one_working_copy():
    program = program_of(mlp(4, 6, 8), amp=True)
    assert [meta_of(each).backward for each in casts_in(program)] == [False, False, True]
    _, second = casts_in(micro_batched(program, 3))
    assert {meta_of(each).backward for each in second.users} == {False, True}
