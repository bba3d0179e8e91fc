"""A captured program computes what the model does, or the capture is refused."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from captured_models import (
    Language,
    Net,
    after,
    assert_computes_the_same,
    captured,
    count_of,
    run,
    sample,
    tokens,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from oarlock.base.errors import CaptureError
from oarlock.graph.guards.check import Guards


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_matmul(dtype):
    def function(self, x):
        offsets = (x[0, :3, 0] * 5).int().cumsum(0, dtype=torch.int32).clamp(max=14)
        offsets[-1] = 15
        return F.grouped_mm(x.flatten(0, 1).repeat(1, 2).to(dtype), self.experts, offs=offsets)

    model = Net(function, experts=nn.Parameter(torch.randn(3, 8, 16, dtype=dtype)))
    assert_computes_the_same(captured(model), model, sample())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_is_computed_again(use_reentrant):
    """So BatchNorm's statistics move twice, as they do in PyTorch."""

    def function(self, x):
        return checkpoint(self.block, self.layer(x).flatten(0, 1), use_reentrant=use_reentrant)

    model = Net(function, block=nn.Sequential(nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4)))
    result = captured(model, symbolic=True)
    assert count_of(result, "tanh") - count_of(result, "tanh_backward") == 2
    assert all(each.grad is None for each in model.parameters())
    assert_computes_the_same(result, model, sample(2, 7))


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
def test_transformers_gradient_checkpointing(use_reentrant, has_mask):
    model = Language("llama", use_cache=False)
    model.model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    result = captured(model, *tokens(4, 16)[: 1 + has_mask], symbolic=True)
    assert count_of(result, "silu") - count_of(result, "silu_backward") == 4
    assert_computes_the_same(result, model, *tokens(3, 9)[: 1 + has_mask])


def test_the_order_in_which_a_set_is_walked_does_not_show():
    def function(self, x):
        makers = {
            "ramp": lambda: torch.arange(4) * torch.tensor([0.5]),
            "wave": lambda: x.sin().chunk(2, -1)[1].sum() + torch.tensor([1.0, 2, 3, 4]),
        }
        tables = {kind: makers[kind]() for kind in self.kinds}
        for kind in self.kinds:
            setattr(self, kind, tables[kind])
        return self.layer(x * tables["ramp"]) + tables["wave"]

    models = [Net(function, kinds=each) for each in itertools.permutations(["ramp", "wave"])]
    first, second = map(captured, models)
    assert str(first.program) == str(second.program)
    assert_close(first.constants, second.constants)
    assert_computes_the_same(second, models[1], sample())


def test_weights_keep_their_class_and_their_attributes():
    def function(self, x):
        weights = [each for each in self.parameters() if isinstance(each, nn.Parameter)]
        return self.layer(x) + sum(getattr(each, "decay", 0) * each.sum() for each in weights)

    model, x = Net(function), sample()
    model.layer.bias.decay = 3.0
    result = captured(model)
    assert_close(run(result, model, x)[0][0], model(x))
    guards = Guards(result.reachable)
    assert guards.replacements() == {}
    model.layer.weight.decay = 1.0
    assert guards.replacements() is None


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda self, x: setattr(self.layer.weight, "data", self.layer.weight.data.t()), ".data"),
        (lambda self, x: setattr(self.kept, "data", x), ".data"),
        (lambda self, x: self.zero_grad(), ".grad"),
        (lambda self, x: (self.kept * x).sum().backward(), "calls backward"),
        (lambda self, x: x.to_sparse(), "sparse"),
    ],
)
def test_what_bypasses_the_operators_is_refused(action, reason):
    model = after(action, kept=torch.ones(4, requires_grad=True))
    with pytest.raises(CaptureError, match=reason):
        captured(model)
    assert_close(model.kept, torch.ones(4))
    assert model.kept.grad is None


def test_assignments_wait_until_the_program_has_run():
    def remember(self, x):
        self.calls += 1
        self.notes["mean"] = x.mean()

    model, x = after(remember, calls=0, notes={}), sample()
    result = captured(model)
    assert (result.side_effect, model.calls, model.notes) == (None, 0, {})
    result.assign(run(result, model, x)[0])
    assert_close((model.calls, model.notes), (1, {"mean": x.mean()}))


def test_a_kept_view_of_a_weight_is_told_from_one_of_a_result_of_the_same_shape():
    def keeping(index):
        def action(self, _):
            self.kept = [each.t() for each in (self.layer.weight * 2, self.layer.weight)][index]

        return captured(after(action)).side_effect

    assert keeping(0) is None
    assert "view of a weight" in keeping(1)
