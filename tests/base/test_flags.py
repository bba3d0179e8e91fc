import pytest
import torch

import oarlock
from oarlock.base import flags


@pytest.fixture(autouse=True)
def unassigned(monkeypatch):
    monkeypatch.setattr(flags, "_assigned", {})


def test_a_value_comes_from_set_flags_then_the_variable_then_the_default(monkeypatch):
    names = ["FLAGS_benchmark", "FLAGS_call_stack_level", "FLAGS_eager_delete_tensor_gb"]
    assert list(oarlock.get_flags(names).values()) == [False, 1, 0.0]
    monkeypatch.setenv("FLAGS_benchmark", " True ")
    monkeypatch.setenv("FLAGS_call_stack_level", "2")
    monkeypatch.setenv("FLAGS_eager_delete_tensor_gb", "0.5")
    monkeypatch.setenv("FLAGS_of_another_program", "ignored")
    oarlock.set_flags({"FLAGS_eager_delete_tensor_gb": 3})
    assert list(map(repr, oarlock.get_flags(names).values())) == ["True", "2", "3.0"]


def test_mistakes_are_named_and_change_nothing(monkeypatch):
    with pytest.raises(ValueError, match="Did you mean 'FLAGS_check_nan_inf'"):
        oarlock.set_flags({"FLAGS_benchmark": True, "check_nan_inf": True})
    with pytest.raises(TypeError, match="FLAGS_benchmark must be of type bool"):
        oarlock.set_flags({"FLAGS_benchmark": "false"})
    with pytest.raises(ValueError, match="at least 1"):
        oarlock.set_flags({"FLAGS_paddle_num_threads": 0})
    for call, argument in (
        (oarlock.get_flags, 3),
        (oarlock.get_flags, [3]),
        (oarlock.set_flags, []),
    ):
        with pytest.raises(TypeError):
            call(argument)
    assert oarlock.get_flags("FLAGS_benchmark") == {"FLAGS_benchmark": False}
    monkeypatch.setenv("FLAGS_benchmark", "maybe")
    with pytest.raises(ValueError, match="variable FLAGS_benchmark must be of type bool"):
        oarlock.get_flags("FLAGS_benchmark")


def test_flags_take_effect():
    def on_the_rank():
        oarlock.set_flags({"FLAGS_paddle_num_threads": 3, "FLAGS_cpu_deterministic": True})
        oarlock.set_flags({"FLAGS_cudnn_deterministic": 1})
        deterministic = (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.deterministic,
        )
        return torch.get_num_threads(), *deterministic

    with oarlock.testing.Ranks(1) as pool:
        assert pool.run(on_the_rank) == [(3, True, True)]


def test_check_nan_inf_names_the_operator():
    zero = torch.zeros(2, requires_grad=True)
    oarlock.set_flags({"FLAGS_check_nan_inf": True})
    try:
        masked = torch.empty(2).zero_().masked_fill(torch.tensor([True, False]), -torch.inf)
        assert (masked + 1).softmax(0).tolist() == [0, 1]
        with pytest.raises(FloatingPointError, match=r"aten.div.* produced a NaN"):
            zero / zero
        with pytest.raises(FloatingPointError, match="produced an infinity"):
            zero.sqrt().sum().backward()
    finally:
        oarlock.set_flags({"FLAGS_check_nan_inf": False})
    assert (zero / zero).isnan().all()
