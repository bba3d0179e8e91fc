"""A call overwrites an operand only if nothing needs that afterwards."""

from small_programs import (
    assert_computes_the_step,
    micro_batched,
    mlp,
    program_of,
    rank_program,
)

from oarlock.graph.analysis.memory import bytes_in_use
from oarlock.graph.program import meta_of
from oarlock.spmd.passes.in_place import accumulate_in_place, overwrite_operands, reduce_in_place


def overwritten(program):
    return {x.name: each.name for x in program.calls() for each in meta_of(x).overwrites}


def test_elementwise_operators_reuse_the_memory_of_dead_operands():
    program = program_of(model := mlp(4, 6, 8))
    before = sum(nbytes for _, nbytes in bytes_in_use(program))
    assert overwritten(program) == {}
    overwrite_operands(program)
    # The first gradient is an expanded scalar, so it is the activation that is overwritten there.
    assert overwritten(program) == {
        "tanh": "mm",
        "tanh_1": "mm_1",
        "tanh_backward": "tanh_1",
        "tanh_backward_1": "mm_3",
    }
    assert sum(nbytes for _, nbytes in bytes_in_use(program)) < before
    assert_computes_the_step(program, model)


def test_an_operand_that_backward_reads_is_left_alone():
    program = program_of(mlp(4, 6), loss=lambda y: y.neg().sum())
    overwrite_operands(program)
    assert "neg" not in overwritten(program)


def test_a_single_gradient_is_all_reduced_where_it_lies_and_a_bucket_is_not():
    reduce_in_place(local := rank_program(program_of(mlp(4, 6))))
    assert overwritten(local) == {"all_reduce": "mm_1", "all_reduce_2": "sum_1"}
    reduce_in_place(local := rank_program(program_of(mlp(4, 6)), bucket_bytes=4096))
    assert overwritten(local) == {}


def test_the_first_micro_batchs_gradient_becomes_the_running_sum():
    def in_place(program):
        return [x.all_input_nodes[0].name for x in program.calls() if x.kwargs.get("in_place")]

    program = micro_batched(program_of(mlp(4, 6)), 3)
    assert in_place(program) == []
    accumulate_in_place(program)
    assert in_place(program) == ["mm_1"]
