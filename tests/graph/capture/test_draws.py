"""Each random operator keeps PyTorch's distribution, result type and errors."""

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from oarlock.runtime.plain_draws import drawing_as_a_step

CPU = torch.device("cpu")
OPERATORS = {
    "rand": torch.rand_like,
    "randn": torch.randn_like,
    "float64": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randint": lambda x: torch.randint(-3, 4, x.shape, dtype=torch.int8),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "random_ of bools": lambda x: x.bool().random_(),
    "random_ of int64": lambda x: x.long().random_(),
    "random_ in a range": lambda x: x.random_(3, 9),
    "uniform_": lambda x: x.uniform_(-2, 5),
    "normal_": lambda x: x.normal_(3, 0.5),
    "normal of a size": lambda x: torch.normal(3, 0.5, x.shape),
    "normal of tensors": lambda x: torch.normal(x[0], x.contiguous() + 1),
    "bernoulli into out": lambda x: torch.bernoulli(x, out=torch.empty(0)),
    "bernoulli": torch.bernoulli,
    "log_normal_": lambda x: x.log_normal_(0.5, 1.5),
    "exponential_": lambda x: x.exponential_(3),
    "cauchy_": lambda x: x.cauchy_(1, 2),
    "geometric_": lambda x: x.geometric_(0.2),
    "bernoulli_ of a tensor": lambda x: x.clone().bernoulli_(x[0] ** 2),
    "dropout": lambda x: F.dropout(x, 0.3),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "rrelu": lambda x: F.rrelu(x - 0.7, 0.1, 0.4, training=True),
    "rrelu in evaluation": lambda x: F.rrelu(x - 0.7, 0.1, 0.4),
}
REFUSED = [
    lambda x: x.bernoulli_(1.5),
    lambda x: (x + 1).bernoulli(),
    lambda x: (x * torch.nan).bernoulli(),
    lambda x: x.uniform_(2, 1),
    lambda x: x.normal_(0, -1),
    lambda x: torch.normal(x, -x),
    lambda x: x.long().normal_(),
    lambda x: x.exponential_(0),
    lambda x: x.geometric_(1),
    lambda x: torch.randint(3, 3, [2]),
    lambda x: torch.randint(300, [2], dtype=torch.uint8),
]


def operand():
    return torch.linspace(0, 1, 20_000).view(100, 200).t()


@pytest.mark.parametrize("name", OPERATORS)
def test_the_distribution_is_pytorchs(name):
    torch.manual_seed(0)
    theirs = OPERATORS[name](operand())
    with drawing_as_a_step(0, CPU):
        ours = OPERATORS[name](operand())
    assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
    assert stats.ks_2samp(*(x.double().flatten() for x in (ours, theirs)), method="asymp")[1] > 1e-3


def test_a_narrow_rand_stays_below_one():
    with drawing_as_a_step(0, CPU):
        assert torch.rand(5000, dtype=torch.bfloat16).max() == 1 - 2**-8


def test_a_gpus_dropout_has_the_mask_of_a_cpus():
    with drawing_as_a_step(0, CPU):
        expected = F.dropout(operand(), 0.3)
    with drawing_as_a_step(0, CPU):
        torch.testing.assert_close(torch.native_dropout(operand(), 0.3, True)[0], expected)


@pytest.mark.parametrize("call", REFUSED)
def test_what_pytorch_refuses_is_refused(call):
    with pytest.raises(RuntimeError):
        call(operand())
    with drawing_as_a_step(0, CPU), pytest.raises(RuntimeError):
        call(operand())
