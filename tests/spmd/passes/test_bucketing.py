"""Small tensors share a collective."""

from small_programs import mlp, program_of, rank_program

from oarlock.graph.program import meta_of, name_of


def bucket_sizes(bucket_bytes, collective, zero):
    """Each of the model's eight weights takes 64 bytes."""
    local = rank_program(program_of(mlp(*[4] * 9)), zero=zero, bucket_bytes=bucket_bytes)
    nodes = (each for each in local.calls() if name_of(each.target) == collective)
    return [len(meta_of(each).resharding.values) for each in nodes]


def test_gradients_are_reduced_as_soon_as_they_fill_a_bucket():
    assert bucket_sizes(1, "reduce_scatter", zero=2) == [1] * 8
    assert bucket_sizes(5 * 64, "reduce_scatter", zero=2) == [5, 3]


def test_the_next_weights_are_gathered_with_the_one_that_is_needed():
    # Backward does not read the first weight, because the batch needs no gradient.
    assert bucket_sizes(1, "all_gather", zero=3) == [1] * (8 + 7)
    assert bucket_sizes(5 * 64, "all_gather", zero=3) == [5, 3, 5, 2]


def test_a_tensor_that_takes_a_quarter_of_a_bucket_is_sent_alone():
    assert bucket_sizes(4 * 64, "reduce_scatter", zero=2) == [1] * 8
