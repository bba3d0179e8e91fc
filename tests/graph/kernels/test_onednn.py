"""Matmuls through oneDNN are tried on any processor, whether or not it would choose them."""

import itertools

import pytest
import torch
import zoo
from torch import nn

from oarlock.graph.kernels import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

LAYOUTS = {
    "rows": lambda *shape: torch.randn(shape),
    "columns": lambda *shape: torch.randn(shape[::-1]).T,
    "gaps": lambda rows, columns: torch.randn(rows + 1, 2 * columns)[1:, 1::2],
    "offset": lambda rows, columns: torch.randn(rows + 1, columns)[1:],
    "repeated": lambda rows, columns: torch.randn(columns).expand(rows, columns),
}


def operators_of(call):
    with torch.profiler.profile() as profile:
        call()
    return {each.name for each in profile.events()}


def assert_close(actual, expected):
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rows", [200, 601])
def test_operands_in_any_layout_give_what_pytorch_gives(rows):
    torch.manual_seed(0)
    biases = torch.randn(171), torch.randn(342)[::2], torch.randn(1).expand(171), torch.randn(1)
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        left, right, out = first(rows, 130), second(130, 171), torch.empty(rows, 171)
        assert_close(onednn.mm(left, right), left @ right)
        assert onednn.mm(left, right, out=out) is out
        assert_close(out, left @ right)
        for bias in (*biases, torch.randn(rows, 171)):
            assert_close(onednn.addmm(bias, left, right), bias + left @ right)
        assert_close(onednn.addmm(biases[0], left, right, beta=2), 2 * biases[0] + left @ right)


def test_only_large_matmuls_of_float32_go_to_onednn():
    def uses_onednn(rows, side, dtype=torch.float32):
        operands = torch.ones(rows, side, dtype=dtype), torch.ones(side, side, dtype=dtype)
        return "aten::mm" not in operators_of(lambda: onednn.mm(*operands))

    assert uses_onednn(64, 256)
    assert not any([uses_onednn(64, 64), uses_onednn(4, 1024), uses_onednn(64, 256, torch.float64)])


def test_onednn_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(onednn, "_is_mkl_held_back", lambda: True)
    assert onednn.faster_on(torch.device("cpu"))
    assert not onednn.faster_on(torch.device("cuda"))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not onednn.faster_on(torch.device("cpu"))


@pytest.mark.parametrize("trained", [(0, 1, 2), (0,), (1,), (2,)])
def test_first_and_second_derivatives(trained):
    torch.manual_seed(0)
    given = torch.randn(300, 130) / 10, torch.randn(130, 171) / 10, torch.randn(171)
    sources = [given[each].requires_grad_() for each in trained]

    def derivatives(affine):
        loss = affine(*given).sin().sum()
        first = torch.autograd.grad(loss, sources, create_graph=True)
        second = torch.autograd.grad(sum(x.mean().square() for x in first), sources)
        return torch.autograd.grad(affine(*given).sin().sum(), sources), first, second

    expected = derivatives(lambda left, right, bias: left @ right + bias)
    torch.testing.assert_close(derivatives(onednn.Affine.apply), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.quick_with(settings={})
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"auto_mode": "full", "use_cache": False},
        {"sharding": {"enable": True, "stage": 3}},
        {"pipeline": {"enable": True, "accumulate_steps": 2}},
    ],
)
def test_a_step_trains_as_one_process_does(ranks, settings):
    def on_each_rank():
        torch.manual_seed(0)
        layers = nn.Linear(520, 601), nn.Tanh(), nn.Linear(601, 530), nn.Linear(530, 300)
        batch = torch.randn(202, 520), torch.randn(202, 300)
        case = zoo.Case(nn.Sequential(*layers), nn.MSELoss(), batch)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(onednn, "_is_mkl_held_back", lambda: True)
            step = zoo.assert_trains_alike(case, lambda: case.step(**settings))
        assert "mkldnn::_linear_pointwise" in operators_of(lambda: case.run(step))

    ranks(3, "shm").run(on_each_rank)
