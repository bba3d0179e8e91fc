"""A model's own checks of its data become results of the program.

PYTEST_DONT_REWRITE, since a capture reads the bytecode of the models' `assert`s.
"""

import math

import pytest
import torch
from captured_models import Net, after, assert_computes_the_same, captured, run, sample
from torch import distributions

from oarlock.base.errors import CaptureError


@pytest.fixture(autouse=True)
def distributions_check_their_arguments():
    """An earlier test's `torch.compile` turns these checks off for the whole process."""
    distributions.Distribution.set_default_validate_args(True)


def asserts(_, x):
    assert (x > 0).all()


def asserts_not(_, x):
    assert not (x < 0).any(), "negative"


def raises_if(_, x):
    if x.min() < 0:
        raise ValueError(f"{x.shape} has a negative value")


def asserts_two(_, x):
    assert x.max() < 9
    assert x.min() > 0 and x.isfinite().all()  # noqa: PT018


def asserts_item(_, x):
    assert x.min().item() >= 0


def asserts_chain(_, x):
    assert 0 <= x.min().item() < 9


def asserts_close(_, x):
    assert torch.allclose(x, x.abs())
    assert torch.equal(x, x.relu())


CHECKS = [
    *(asserts, asserts_not, raises_if, asserts_two, asserts_item, asserts_chain, asserts_close),
    lambda _, x: torch._assert_async(x.min() > 0),
    lambda _, x: torch._check_tensor_all(x > 0),
    lambda _, x: distributions.Normal(0.0, x),
    lambda _, x: distributions.Exponential(1.0).log_prob(x),
    lambda _, x: torch.linalg.cholesky(x.diag_embed()),
]


@pytest.mark.parametrize("check", CHECKS)
def test_a_check_is_made_at_every_step(check):
    model, x = after(check), sample()
    result = captured(model)
    assert_computes_the_same(result, model, x)
    x[1, 2, 3] = -1
    with pytest.raises((AssertionError, ValueError, RuntimeError)):
        model(x)
    assert not result.passes_checks(run(result, model, x)[0])


def test_a_check_at_the_end_of_a_deep_model():
    def function(self, x):
        for _ in range(600):
            x = x.sin()
        assert x.isfinite().all()
        return self.layer(x)

    assert_computes_the_same(captured(model := Net(function)), model, sample())


def test_distributions_check_their_arguments_with_symbolic_sizes():
    def function(self, x):
        logits = self.layer(x)
        first, second = (distributions.Normal(each, x) for each in (logits, -logits))
        choice = distributions.Categorical(logits=logits)
        divergence = distributions.kl_divergence(first, second).sum(-1)
        return choice.log_prob(x.argmax(-1)) + choice.entropy() + divergence

    result = captured(model := Net(function), symbolic=True)
    assert result.assumed
    assert_computes_the_same(result, model, sample(4, 7))


def raises_in_one_case_of_two(self, x):
    if x.min() < 0:
        if self.training:
            x = -x
        else:
            raise ValueError
    return self.layer(x)


def keeps_the_number(self, x):
    assert (least := x.min().item()) > 0  # noqa: RUF018
    return self.layer(x) * least


def asks_a_function(self, x):
    assert math.isfinite(x.sum())
    return self.layer(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.layer(x if x.sum() > 0 else -x),
        lambda self, x: self.layer(x) * x.max().item(),
        lambda self, x: self.layer(x[x.sum(-1) > 2]),
        *(raises_in_one_case_of_two, keeps_the_number, asks_a_function),
    ],
)
def test_a_branch_on_data_is_no_check(function):
    with pytest.raises(CaptureError, match=r"(?s)test_checks.py:\d+.*(reads a|depends on data)"):
        captured(Net(function))
