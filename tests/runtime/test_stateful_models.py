"""`to_static` follows state that the model, the loss or the training loop reads and changes."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import oarlock.distributed as dist

ZERO_3 = {"sharding": {"enable": True, "stage": 3}}


@dataclasses.dataclass(frozen=True)
class Box:
    value: torch.Tensor


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.add_(gradient.sum(0))
        return gradient, None


class Net(nn.Module):
    def __init__(self, forward=lambda self, x: self.layer(x) * self.scale):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.extra = nn.Linear(3, 3), nn.Parameter(torch.ones(3))
        self.new, self.old = nn.Buffer(torch.ones(3)), nn.Buffer(torch.zeros(3))
        self.function, self.scale, self.is_ready, self.memory = forward, 1.0, False, None

    def forward(self, x):
        return self.function(self, x)


def compare(build, loss=lambda _: F.mse_loss, change=lambda *_: None, trained="", **settings):
    """Three clipped steps both ways, with a change after the first."""
    model, plain = build(), build()
    optimizer, theirs = (zoo.sgd(each.get_submodule(trained)) for each in (model, plain))
    strategy = dist.Strategy({"clip_norm": 0.1} | settings)
    step = dist.to_static(model, None, loss(model), optimizer, strategy)
    for number in range(3):
        if number == 1:
            change(model, optimizer)
            change(plain, theirs)
        x, y = torch.randn(2, 5, 3)
        (expected := loss(plain)(plain(x), y)).backward()
        nn.utils.clip_grad_norm_(theirs.param_groups[0]["params"], 0.1)
        theirs.step()
        plain.zero_grad()
        assert_close(step(x, y), expected)
    step.verify(x, y)
    zoo.assert_same_state(step, plain)


def test_state_that_forward_and_backward_change(ranks):
    def forward(self, x):
        self.old, self.new = self.new, x.mean(0)
        return Counted.apply(self.layer(x), self.total) + self.old + self.extra.sum()

    def build():
        model = Net(forward)
        model.total = nn.Buffer(torch.zeros(3))
        prune.identity(model.layer, "bias")
        parametrizations.spectral_norm(model.layer)
        return model

    def on_each_rank():
        compare(build)

    ranks(2, "shm").run(on_each_rank)


def test_changes_between_steps(ranks):
    def change(model, optimizer):
        model.scale = 2.0
        model.layer.register_forward_hook(lambda _, __, output: output.tanh())
        optimizer.state.clear()

    def on_one_rank(model, _):
        if dist.get_rank() == 0:
            model.note = "logged"

    def on_each_rank():
        compare(Net, change=change, **ZERO_3)
        compare(Net, change=on_one_rank)
        model = Net()
        model.layer.eval()
        step = dist.to_static(model, None, torch.sum, zoo.sgd(model))
        step.train()
        assert not model.layer.training

    ranks(2, "shm").run(on_each_rank)


def test_a_loss_that_reads_the_model(ranks):
    def penalized(model):
        return lambda output, y: F.mse_loss(output, y) + model.layer.weight.square().sum()

    def on_each_rank():
        compare(Net, penalized, **ZERO_3)
        partly = lambda: Net(lambda self, x: self.layer(x) * self.extra)  # noqa: E731
        compare(partly, penalized, trained="layer", full_graph=False)

        def with_kept_weight(model):
            kept = model.layer.weight
            return lambda output, y: F.mse_loss(output, y) + kept.square().sum()

        compare(Net, with_kept_weight, **ZERO_3)

    ranks(2, "shm").run(on_each_rank)


def test_dataclasses_and_a_meta_model_that_is_set(ranks):
    def on_each_rank():
        model, x = Net(lambda self, box: Box(self.layer(box.value))), torch.randn(5, 3)
        for graph in (True, False):
            step = dist.to_static(model, strategy=dist.Strategy({"full_graph": graph}))
            assert_close(step(Box(x)).value, model.layer(x))
            step.verify(Box(x))
        step = dist.to_static(nn.Linear(3, 3, device="meta"))
        step.set_state_dict(model.layer.state_dict())
        assert_close(step(x), model.layer(x))

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("hole", [None, (1, 4, 2), (0, 1, 0)])
def test_a_constant_mask_is_dropped_only_if_it_is_causal(ranks, hole):
    class Attention(nn.Linear):
        def forward(self, x):
            row, query, key = (
                torch.arange(n).view(-1, *[1] * d) for n, d in [(3, 3), (6, 1), (6, 0)]
            )
            mask = (key <= query).expand(3, 1, 6, 6)
            if hole:
                mask = mask & ((row != hole[0]) | (query != hole[1]) | (key != hole[2]))
            return F.scaled_dot_product_attention(*[super().forward(x)] * 3, mask)

    def on_each_rank():
        torch.manual_seed(0)
        case = zoo.Case(Attention(4, 4), F.mse_loss, tuple(torch.randn(2, 3, 2, 6, 4)))
        with mock.patch("oarlock.graph.capture.causal_masks._BAND", 24):
            program = zoo.assert_trains_alike(case, case.step).serial_main_program()
        causal = [each.kwargs for each in program.calls() if each.kwargs.get("is_causal")]
        return any(not (each.get("masks") or each.get("attn_mask")) for each in causal)

    assert ranks(2, "shm").run(on_each_rank) == [hole is None] * 2
