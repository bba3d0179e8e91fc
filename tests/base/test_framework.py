"""Paddle's places, seeds, default dtype, `to_variable` and `grad` work on PyTorch."""

import numpy as np
import pytest
import torch

import oarlock
from oarlock import framework


def test_a_place_stands_for_a_device():
    place = oarlock.CPUPlace()
    assert (repr(place), place.device) == ("Place(cpu)", torch.device("cpu"))
    assert {place} == {oarlock.CPUPlace()}
    assert oarlock.CustomPlace("cpu", 0).get_device_type() == "cpu"
    assert oarlock.is_compiled_with_cuda() == (torch.version.cuda is not None)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: oarlock.CUDAPlace(99), "no cuda device 99"),
        (lambda: oarlock.CustomPlace("npu", 0), "no npu device 0"),
        (lambda: framework.XPUPlace(0), "Kunlun"),
        (framework.IPUPlace, "no ipu device"),
    ],
)
def test_absent_hardware_is_an_error(make, words):
    with pytest.raises(oarlock.OarlockError, match=words):
        make()


def test_seed():
    assert oarlock.seed(np.int64(7)).initial_seed() == 7
    first = torch.rand(3)
    framework.random.seed(7)
    assert torch.equal(torch.rand(3), first)
    with pytest.raises(TypeError, match="integer"):
        oarlock.seed(0.5)


@pytest.mark.parametrize("spelling", ["float64", np.float64, np.dtype("f8"), torch.float64])
def test_default_dtype(spelling):
    try:
        oarlock.set_default_dtype(spelling)
        assert (oarlock.get_default_dtype(), torch.ones(1).dtype) == ("float64", torch.float64)
        for wrong in ("int32", "flaot32", None):
            with pytest.raises(TypeError):
                oarlock.set_default_dtype(wrong)
    finally:
        oarlock.set_default_dtype("float32")


def test_to_variable():
    array = np.arange(3.0)
    copied, shared = framework.to_variable(array), framework.to_variable(array, zero_copy=True)
    array[0] = 9
    assert (copied.dtype, copied[0], shared[0]) == (torch.float64, 0, 9)
    assert framework.to_variable(array.astype(">i4")[::-1]).tolist() == [2, 1, 9]
    assert framework.to_variable(copied) is copied
    with pytest.raises(ValueError, match="that is a copy"):
        framework.to_variable(array, zero_copy=True, dtype="float32")
    with pytest.raises(TypeError, match="cannot convert this str"):
        framework.to_variable("text")


def test_grad():
    x, unused = (torch.tensor([1.0, 2.0], requires_grad=True) for _ in range(2))
    y = x * x
    outputs, weights = [y * x, x], [None, torch.tensor([10.0, 20.0])]
    stopped, nothing = oarlock.grad(
        outputs, [x, unused], weights, True, allow_unused=True, no_grad_vars=y
    )
    assert (stopped.tolist(), nothing, x.grad) == ([11, 24], None, None)
    (slope,) = oarlock.grad(outputs[0], x, create_graph=True)
    assert (slope.tolist(), oarlock.grad(slope, x)[0].tolist()) == ([3, 12], [6, 12])
    assert not oarlock.no_grad()(lambda: x * 2)().requires_grad
