"""Seeded random functions give PyTorch's results, whatever their dtypes, shapes and strides."""

import random

import pytest
import torch
from fused_functions import FusedFunction, built
from torch.testing import assert_close


def rotated(x, y):
    cut = x.shape[-1] // 3
    return torch.cat([-x[..., cut:], x[..., :cut]], -1)


def reordered(x, y):
    return x.transpose(0, -2).contiguous().transpose(0, -2) if x.dim() > 2 else x


def through_a_matrix(x, y):
    return (x.reshape(-1, x.shape[-1]) * 2).reshape(x.shape) if x.numel() else x


def padded(x, y):
    return torch.ops.aten.slice_backward(x[..., 1:], x.shape, -1, 1, x.shape[-1], 1)


def summed(x, dims, keepdim):
    """Sums of small whole numbers are exact in any order."""
    return torch.where(x > 0, 1.0, -2.0).sum(dims, keepdim)


#: Each gives PyTorch's bits, and keeps its result broadcastable to the operands' shape.
STEPS = [
    torch.add,
    torch.sub,
    torch.mul,
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: torch.where(x > y, x, y * 0.3),
    lambda x, y: x.relu() - 0.1,
    lambda x, y: x.to(torch.bfloat16),
    lambda x, y: x.float(),
    lambda x, y: x.contiguous(),
    lambda x, y: x.expand(torch.broadcast_shapes(x.shape, y.shape)),
    lambda x, y: x.flip(0) if x.dim() else x,  # This one is never fused.
    lambda x, y: summed(x, None, False),
]
ALONG_ROWS = [
    rotated,
    reordered,
    through_a_matrix,
    padded,
    lambda x, y: x[..., -1:] * y,
    lambda x, y: summed(x, -1, True),
    lambda x, y: summed(x, -1, False)[..., None],
    lambda x, y: summed(x, [*range(x.dim() - 1)], False),
    lambda x, y: summed(x, 0, True),
    lambda x, y: x.amax(-1, keepdim=True) if x.shape[-1] else x,
]


def random_tensor(draw, shape):
    """It may be broadcast, permuted, expanded, or have gaps."""
    if draw.random() < 0.4:
        shape = [draw.choice([1, each]) for each in shape[draw.randrange(len(shape) + 1) :]]
    order = [*range(len(shape))]
    if draw.random() < 0.4:
        draw.shuffle(order)
    steps = [draw.choice([1, 1, 1, 1, 1, 2, 0]) for _ in shape]
    sizes = [
        shape[dim] * step or min(shape[dim], 1) for dim, step in zip(order, steps, strict=True)
    ]
    tensor = torch.randn(sizes).to(draw.choice([torch.float32, torch.bfloat16]))
    tensor = tensor[tuple(slice(None, None, each or 1) for each in steps)]
    return tensor.permute([order.index(each) for each in range(len(shape))]).expand(shape)


def random_function(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = [draw.choice([1, 2, 3, 5, 9]) for _ in range(draw.randrange(4))]
    shape.append(draw.choice([1, 2, 7, 16, 33, 100, 2500]))
    if draw.random() < 0.05:
        shape[draw.randrange(len(shape))] = 0
    tensors = [torch.randn(shape), *(random_tensor(draw, shape) for _ in range(3))]
    tensors[0] = draw.choice(
        [tensors[0], tensors[0].mT.contiguous().mT if shape[1:] else tensors[0]]
    )
    steps = draw.choices(STEPS + ALONG_ROWS * draw.randrange(2), k=draw.randint(3, 14))
    picks = [(draw.randint(1, 3), draw.randint(1, 4 + index)) for index in range(len(steps))]

    def function(*values):
        values = [*values[::-1]]
        for step, (first, second) in zip(steps, picks, strict=True):
            if step in STEPS or values[-first].dim():
                values.append(step(values[-first], values[-min(second, len(values))]))
        return [*values[4::3], *values[-2:]]

    return FusedFunction(function, *tensors), all(shape)


@pytest.mark.quick_with(batch=0)
@pytest.mark.parametrize("batch", range(8))
def test_random_regions_give_the_same_bits(batch):
    cases = {seed: random_function(seed) for seed in range(30 * batch, 30 * (batch + 1))}
    functions = built(*(function for function, _ in cases.values()))
    assert sum(bool(each.regions()) for each in functions) > 15
    for seed, (function, has_elements) in cases.items():
        computed = function.computed() if has_elements else function.computed_somehow()
        message = f"seed {seed}:\n{function.fused}\n{{}}".format
        assert_close(computed, function.expected(), rtol=0, atol=0, msg=message)
