"""The reduction kernels: their order, their rounding, and their edge values."""

import functools

import pytest
import torch

import oarlock.distributed as dist
from oarlock._native import shm
from oarlock.distributed import ReduceOp

COMBINE = {
    ReduceOp.SUM: torch.add,
    ReduceOp.AVG: torch.add,
    ReduceOp.PROD: torch.mul,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.MIN: torch.minimum,
}


def in_rank_order(tensors, op):
    dtype = tensors[0].dtype
    wide = [each.float() for each in tensors] if dtype in (torch.half, torch.bfloat16) else tensors
    result = functools.reduce(COMBINE[op], wide)
    return (result / len(tensors) if op == ReduceOp.AVG else result).to(dtype)


def check_every_op(inputs):
    for op in ReduceOp:
        if op == ReduceOp.AVG and not inputs[0].is_floating_point():
            continue
        tensor = inputs[dist.get_rank()].clone()
        dist.all_reduce(tensor, op)
        expected = in_rank_order(inputs, op)
        torch.testing.assert_close(tensor, expected, rtol=0, atol=0, equal_nan=True)


def with_kernels(portable, function):
    chosen = shm.select_kernels(portable)
    assert chosen == "portable" or not portable
    try:
        function()
    finally:
        shm.select_kernels(False)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_rank_gets_the_bits_of_a_sum_in_rank_order(ranks, size, portable):
    def on_each_rank():
        torch.manual_seed(0)
        for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
            for count in (1001, 150_003):
                scales = 10 ** torch.randint(-3, 3, (size, count)).double()
                check_every_op(list((torch.randn(size, count).double() * scales).to(dtype)))

    ranks(size, "shm").run(with_kernels, portable, on_each_rank)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_value(ranks, dtype, portable):
    def on_each_rank():
        torch.manual_seed(0)
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        for others in (
            values,
            values.roll(1),
            values[torch.randperm(2**16)],
            torch.zeros_like(values),
        ):
            check_every_op([values, others])

    ranks(2, "shm").run(with_kernels, portable, on_each_rank)


def test_half_precision_sums_accumulate_in_float32(ranks):
    def on_each_rank():
        # In bfloat16, 256 + 1 is 256.
        tensor = torch.tensor([256.0, 1, 1][dist.get_rank()], dtype=torch.bfloat16)
        dist.all_reduce(tensor)
        return tensor.item()

    assert ranks(3, "shm").run(on_each_rank) == [258] * 3


def test_nan_and_infinity_pass_through(ranks):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 1.0])
    ranks(3, "shm").run(check_every_op, list(torch.cartesian_prod(values, values, values).T))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integers_are_exact_and_wrap_around(ranks, dtype):
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    inputs = torch.randint(limits.min, limits.max, (3, 5001), dtype=dtype, generator=generator)
    ranks(3, "shm").run(check_every_op, list(inputs))


def test_shared_buckets_give_the_same_bits(ranks):
    def on_each_rank():
        from oarlock.comm.transport import BucketSpec
        from oarlock.comm.world import transport_of

        torch.manual_seed(0)
        shapes = [
            (0, torch.float32),
            (1, torch.float64),
            (17, torch.half),
            (300_001, torch.float32),
        ]
        specs = [BucketSpec(numel, dtype, torch.device("cpu")) for numel, dtype in shapes]
        for bucket in transport_of(None).allocate_buckets(specs):
            inputs = list(torch.randn(3, len(bucket.tensor)).to(bucket.tensor.dtype))
            bucket.tensor.copy_(inputs[dist.get_rank()])
            bucket.all_reduce(ReduceOp.AVG, False).wait()
            assert torch.equal(bucket.tensor, in_rank_order(inputs, ReduceOp.AVG))

    ranks(3, "shm").run(on_each_rank)
