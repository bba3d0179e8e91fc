"""The partitioner writes a rank's program, with the collectives that its sharding implies."""

import pytest
from small_programs import calls, mlp, program_of, rank_program, run_on_rank

import oarlock.distributed as dist
from oarlock.graph.program import meta_of, type_of
from oarlock.spmd.passes import optimize

WATCHED = ("mm", "all_gather", "all_reduce", "reduce_scatter")


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        (0, "mm mm mm all_reduce mm mm all_reduce all_reduce"),
        (2, "mm mm mm reduce_scatter mm mm reduce_scatter all_reduce"),
        (
            3,
            "all_gather mm all_gather mm "
            "mm reduce_scatter all_gather mm mm reduce_scatter all_reduce",
        ),
    ],
)
def test_a_zero_stage_is_only_a_sharding_of_the_parameters(zero, expected):
    program = program_of(mlp(4, 6, 8))
    assert calls(program, *WATCHED) == "mm mm mm mm mm"
    assert calls(rank_program(program, zero=zero), *WATCHED) == expected


def test_each_operator_works_on_its_ranks_samples_and_knows_its_origin():
    program = program_of(mlp(4, 6))
    for rank, samples in enumerate([3, 3, 1]):
        tanh = next(x for x in rank_program(program, 3, rank).calls() if x.name == "tanh")
        assert type_of(tanh).shape == (samples, 6)
        assert type_of(meta_of(tanh).origin).shape == (7, 6)


def test_ranks_compute_what_one_process_does_before_and_after_the_passes(ranks):
    def on_each_rank():
        for zero in (0, 2, 3):
            for bucket_bytes in (1, 4096):
                local = rank_program(
                    program_of(mlp(4, 7, 8)), 3, dist.get_rank(), zero, bucket_bytes
                )
                run_on_rank(local, mlp(4, 7, 8), zero)
                run_on_rank(optimize(local, overlaps=True, keeps_buffers=True), mlp(4, 7, 8), zero)

    ranks(3).run(on_each_rank)
