"""Each formula computes what PyTorch's operator does, in forward and in backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from fused_functions import FusedFunction, built
from torch.testing import assert_close

from oarlock.graph.fusion import formulas
from oarlock.graph.program import name_of

SPECIAL = [0.0, -0.0, math.nan, math.inf, -math.inf, 1.0, -1.0, 1e-40, 3e38, -3e38, 88.6, -100.0]
EXACT = {
    "cast": lambda x, y: x.to(torch.bfloat16).float().neg().abs().clone(),
    "arithmetic": lambda x, y: (x + y) * (x - y) / y,
    "scalars": lambda x, y: (0.7 - (x + 0.3) * 1.1 - 0.9) / 1.7,
    "scalar tensors": lambda x, y: (lambda z: (z * x * z + z) / z)(y[-1, -1].float() / 3),
    "relu": lambda x, y: (x + y).relu(),
    "masks": lambda x, y: torch.where((x > 0.3).logical_or(x <= y), x, 2 * y),
    "comparisons": lambda x, y: x * (x >= y) + y * (x < y) + (x != y) * y + x * (x == y) * (x > y),
    "thresholds": lambda x, y: x * (x >= 0.3) + y * (x < 0.3) * (x != 1) + x * (x == 1) * (x <= 1),
    "filled": lambda x, y: x.masked_fill((x > 0).logical_and((y > 0).logical_not()), -0.1),
    "filled from a tensor": lambda x, y: (x + x).masked_fill(y > 0, y[-1, -1].detach()),
    "rotated": lambda x, y: (lambda z: torch.cat([-z[:, 20:], z[:, :20]], -1))(x * y),
}
POINTWISE = {
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x)
        for name in "exp expm1 log log1p erf tanh sqrt rsqrt reciprocal sigmoid".split()  # noqa: SIM905
    },
    **{f"power {each}": lambda x, y, each=each: x**each for each in (2, 3, 0.5, -0.5, -1, -2)},
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "clamp": lambda x, y: x.clamp(-0.5, 1.5) + y.clamp_min(0) + y.clamp_max(1) + x.clamp(max=2),
    "silu": lambda x, y: F.silu(x),
    "gelu": lambda x, y: F.gelu(x),
    "tanh gelu": lambda x, y: F.gelu(x, approximate="tanh"),
    "leaky relu": lambda x, y: F.leaky_relu(x, 0.2),
    "relu6": lambda x, y: F.relu6(x),
    "softplus": lambda x, y: F.softplus(x, 2, 10),
    "mse": lambda x, y: F.mse_loss(x, y, reduction="none"),
}
ROWWISE = {
    "sum": lambda x, y: x.sum(-1, keepdim=True) + x.sum(-1)[:, None],
    "totals": lambda x, y: x.sum(0) + y.sum(),
    "amax": lambda x, y: x - x.detach().amax(-1, keepdim=True),
    "softmax": lambda x, y: x.softmax(-1),
    "safe softmax": lambda x, y: torch.ops.aten._safe_softmax(x, -1),
    "log softmax": lambda x, y: x.log_softmax(1),
    "layer norm": lambda x, y: F.layer_norm(x, x.shape[1:], y[-1], y[-2]),
    "plain layer norm": lambda x, y: F.layer_norm(x, x.shape[1:]),
    "cross entropy": lambda x, y: F.cross_entropy(x, torch.arange(len(x)) % 5, ignore_index=3),
}
ALL = EXACT | POINTWISE | ROWWISE


def operands(dtype):
    """Each special value meets each other one, in a row that has no other special value of `x`."""
    torch.manual_seed(0)
    count, (x, y, weights) = len(SPECIAL), torch.randn(3, 40, 53)
    x, y = x * torch.logspace(-3, 1, 53), y.clone()
    x[:count, :count], y[:count, :count] = torch.tensor(SPECIAL)[:, None], torch.tensor(SPECIAL)
    x[count] = -math.inf
    return x.to(dtype), y.to(dtype), weights.to(dtype)


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16])
def functions(request):
    tensors = operands(request.param)
    cases = {name: FusedFunction(each, *tensors, trains=True) for name, each in ALL.items()}
    built(*cases.values())
    return cases


def test_every_formula_has_a_case(functions):
    used = {name_of(x.target) for each in functions.values() for x in each.plain.calls()}
    assert {*formulas._TEMPLATES, *formulas._OTHERS} - used == set()


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_formula_gives_the_same_bits(functions, name):
    (result, of_x, *_), expected = functions[name].computed(), functions[name].expected()
    assert_close([result, of_x], expected[:2], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", [*POINTWISE, *ROWWISE])
def test_a_formula_agrees_on_ordinary_values(functions, name):
    tensors = [x.nan_to_num(0.5, 1.5, -1.5).clamp(-20, 20) for x in functions[name].tensors]
    tensors = [each.where(each.abs() > 1e-30, 0.1) for each in tensors]
    is_half = tensors[0].dtype is torch.bfloat16
    tolerances = {"rtol": 2e-2, "atol": 2e-2} if is_half else {"rtol": 2e-6, "atol": 5e-6}
    if name in ROWWISE:
        tolerances["atol"] *= 10
    computed, expected = functions[name].computed(*tensors), functions[name].expected(*tensors)
    assert_close(computed, expected, **tolerances, equal_nan=True)


@pytest.mark.parametrize("name", [*POINTWISE, *ROWWISE])
def test_nan_and_infinity_propagate(functions, name, monkeypatch):
    """Whether a huge value overflows depends on the order of the arithmetic, so there is none."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its GELU of infinity is NaN.
    tensors = [x.where(~x.isfinite() | (x.abs() < 1e38), 100) for x in functions[name].tensors]
    expected = functions[name].expected(*tensors)
    for ours, theirs in zip(functions[name].computed(*tensors), expected, strict=True):
        assert_close(*(x.where(~x.isfinite(), 0) for x in (ours, theirs)), equal_nan=True)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "erf", "tanh", "sigmoid"])
def test_a_function_is_accurate_over_all_floats(name):
    x = torch.arange(-(2**31), 2**31, 40_009).int().view(torch.float32)
    (function,) = built(FusedFunction(getattr(torch, name), x))
    exact = getattr(torch, name)(x.double()).float()
    assert_close(function.computed()[0], exact, rtol=1e-6, atol=2e-38, equal_nan=True)
