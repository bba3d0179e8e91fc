"""One capture serves for all sizes at which the Python takes the same path."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from captured_models import (
    Language,
    Net,
    assert_computes_the_same,
    captured,
    count_of,
    sample,
    sizes_of,
    tokens,
)


def attends(self, x, window=math.inf):
    steps = torch.arange(x.shape[1])
    distance, heads = steps[:, None] - steps, self.layer(x)[:, None]
    mask = (distance >= 0) & (distance < window)
    return F.scaled_dot_product_attention(heads, heads, heads, mask)


def writes_through_views(self, x):
    y, twin = self.layer(x) * 2, x * 2
    y[:, 1:] += x[:, :-1]
    twin.transpose_(0, 1).data += 1
    return y + twin.transpose(0, 1) + x * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.layer(x.flatten(0, 1)).view(x.shape[0], -1).mean(0),
        lambda self, x: self.layer(x)[:, 1:] / math.prod(x.shape) ** 0.5,
        lambda self, x: self.layer(torch.cat([x, x[:, :1]], 1)).softmax(1),
        lambda self, x: self.layer(x) * torch.arange(x.shape[1])[:, None] / x.shape[1],
        lambda self, x: F.pad(self.layer(x), (0, 0, 0, x.shape[1] // 2)).cumsum(1),
        *(attends, writes_through_views),
    ],
)
def test_a_program_holds_at_other_sizes(function):
    result = captured(model := Net(function), symbolic=True)
    for sizes in (3, 5), (2, 8), (7, 7):
        assert_computes_the_same(result, model, sample(*sizes))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.layer(x) * (2 if x.shape[1] > 6 else 3),
        lambda self, x: self.layer(x) * (2 if torch.arange(x.shape[1]).max() >= 6 else 3),
        functools.partial(attends, window=6),
    ],
)
def test_a_program_knows_the_sizes_at_which_python_takes_another_path(function):
    short = captured(model := Net(function), sample(3, 5), symbolic=True)
    assert_computes_the_same(short, model, sample(2, 6))
    assert not short.holds_at(sizes_of(sample(3, 7)))
    assert_computes_the_same(captured(model, sample(3, 7), symbolic=True), model, sample(2, 9))


def test_a_size_that_python_has_counted_to_is_fixed():
    model = Net(lambda self, x: sum(self.layer(x[:, i]) for i in range(x.shape[1])))
    result = captured(model, symbolic=True)
    assert_computes_the_same(result, model, sample(6, 5))
    assert not result.holds_at(sizes_of(sample(3, 6)))
    assert "length" not in str(result.program)


def test_a_causal_mask_is_not_made_even_if_its_size_changes():
    result = captured(Net(attends), symbolic=True)
    assert not count_of(result, "arange")


@pytest.mark.quick_with(name="llama")
@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "bert", "t5", "mixtral", "xlm"])
def test_transformers_capture_once_for_all_sizes(name):
    result = captured(model := Language(name), *tokens(4, 16), symbolic=True)
    assert_computes_the_same(result, model, *tokens(3, 23))
