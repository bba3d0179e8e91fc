"""A kernel's results depend on its operands' values alone, and are laid out as PyTorch's are."""

import shlex

import pytest
import torch
import torch.nn.functional as F
from fused_functions import FusedFunction, built
from torch.testing import assert_close

import oarlock
from oarlock.base.errors import OarlockError
from oarlock.graph.fusion import inductor, library
from oarlock.graph.fusion.region import regions_in


def block(x, weight):
    x = F.layer_norm(F.gelu(x) + F.silu(x).tanh(), weight.shape, weight)
    return x.log_softmax(-1) * x.square().mean(-1, keepdim=True).rsqrt()


def trained_block():
    torch.manual_seed(0)
    x, weights = torch.randn(2, 7, 301, 77)
    return FusedFunction(block, x, torch.randn(77), weights, trains=True)


def test_the_number_of_threads_changes_no_bit():
    (function,) = built(trained_block())
    expected = function.computed()
    assert_close(expected, function.expected(), rtol=1e-4, atol=1e-3)
    try:
        torch.set_num_threads(3)
        assert_close(function.computed(), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(1)


def test_the_processor_changes_no_bit(monkeypatch):
    """Without tuning, the compiler uses the architecture's oldest instructions."""
    expected = built(trained_block())[0].computed()
    monkeypatch.setattr(library, "_TUNING", {})
    monkeypatch.setenv("CC", shlex.join([*library.compiler(), "-fno-tree-vectorize"]))
    assert_close(built(trained_block())[0].computed(), expected, rtol=0, atol=0)


def test_a_result_has_the_layout_of_its_first_operand():
    x = torch.randn(2, 5, 3, 4)
    (function,) = built(FusedFunction(lambda x, y: (x + y).relu(), x, torch.randn(5, 1, 1)))
    for each in (x, x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT):
        tensors = each, function.tensors[1]
        (computed,), (expected,) = function.computed(*tensors), function.expected(*tensors)
        assert_close(computed, expected, check_stride=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.complex(x, x).conj().imag,  # Its memory holds the opposite values.
        lambda x: x.to_sparse(),
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: x.double(),
        lambda x: x[:1],
    ],
)
def test_pytorch_takes_the_tensors_that_a_kernel_cannot_read(make):
    (function,) = built(FusedFunction(lambda x: (x * 2).clone(), x := torch.randn(3, 4)))
    assert_close(function.computed_somehow(make(x)), [make(x) * 2])


def test_the_check_for_nans_sees_inside_a_region():
    (function,) = built(FusedFunction(lambda x: (x - 1).log(), torch.zeros(3, 4)))
    oarlock.set_flags({"FLAGS_check_nan_inf": True})
    try:
        with pytest.raises(OarlockError, match="log"):
            function.computed_somehow()
    finally:
        oarlock.set_flags({"FLAGS_check_nan_inf": False})


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_inductor_compiles_the_same_regions():
    function = trained_block()
    for region in regions_in(function.fused):
        region.launcher = inductor.launcher_of(region)
    assert_close(function.computed(), function.expected(), rtol=1e-4, atol=1e-3)
