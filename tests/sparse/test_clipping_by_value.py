"""A table's rows are clipped as an `nn.Embedding`'s are, or the call is refused."""

import copy

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import oarlock
import oarlock.distributed as dist
from oarlock import fluid, static

IDS, WEIGHTS = torch.tensor([0, 1, 2, 2]), torch.linspace(-2, 2, 16).view(4, 4)
CLIPS = [
    lambda x: clip_grad_value_(x, 1.0),
    lambda x: clip_grad_value_(x, 100.0),
    lambda x: x.grad.data.clamp_(min=-0.5, max=1),
    lambda x: torch._foreach_clamp_max_([x.grad], 1.0),
    lambda x: (x.grad.div_(2), clip_grad_value_(x, 0.7), clip_grad_norm_(x, 1.0)),
    lambda x: (setattr(x, "grad", x.grad / 2), x.grad.clamp_(-1, 1)),
    lambda x: (setattr(x, "grad", torch.tensor(-0.5) * x.grad.clone()), clip_grad_value_(x, 1.0)),
    lambda x: (setattr(x.grad, "data", 0.5 * x.grad.data), clip_grad_value_(x, 1.0)),
    lambda x: clip_grad_norm_(x, 1.0, "inf"),
    lambda x: (x.grad.div_(2), clip_grad_norm_(x, 1.0, 1, foreach=False)),
    lambda x: dist.clip_grad_norm_(x, 1.0, 3),
]


@pytest.mark.parametrize("clip", CLIPS)
def test_rows_are_clipped_by_value(clip):
    table = dist.SparseEmbedding(4)
    dense = torch.nn.Embedding.from_pretrained(table(IDS[:3]).detach(), freeze=False)
    for model in (table, dense):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for _ in range(2):
            ((model(IDS) + model(IDS.flip(0)) / 3) * WEIGHTS).sum().backward()
            clip(*model.parameters())
        optimizer.step()
    torch.testing.assert_close(copy.deepcopy(table)(IDS), dense(IDS))


def test_what_cannot_reach_the_rows_is_refused():
    (table := dist.SparseEmbedding(4))(IDS).sum().backward()
    for change in (lambda x: x.clamp(-1, 1), lambda x: x.add_(0.1), torch.sign):
        with pytest.raises(oarlock.OarlockError, match="only their norm"):
            change(table.anchor.grad)
    table.anchor.register_hook(lambda gradient: gradient.clamp(-1, 1))
    with pytest.raises(oarlock.OarlockError, match="only their norm"):
        (table(IDS) + table(IDS)).sum().backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x, "grad", x.grad + 0.1),
        lambda x: setattr(x, "grad", x.grad.sqrt()),
        lambda x: setattr(x.grad, "data", x.grad + 0.1),
        lambda x: x.grad.copy_(x.grad * x.grad),
        lambda x: x.grad.clone().clamp_(-1, 1),
    ],
)
def test_so_is_a_gradient_that_is_no_multiple_of_the_rows(change):
    optimizer = torch.optim.SGD((table := dist.SparseEmbedding(4)).parameters(), 1.0)
    (before := table(IDS)).sum().backward()
    with pytest.raises(oarlock.OarlockError, match="only their norm"):
        change(table.anchor), optimizer.step()
    assert table(IDS).equal(before)


def test_a_program_may_scale_a_tables_gradient_and_no_more():
    oarlock.enable_static()
    try:
        with static.program_guard(static.Program(), static.Program()):
            rows = static.nn.sparse_embedding(static.data("ids", [None, 1], "int64"), [None, 4])
            ((anchor, gradient),) = (optimizer := fluid.optimizer.SGD(1.0)).backward(rows.sum())
            optimizer.apply_gradients([(anchor, gradient * 0.5)])
            with pytest.raises(oarlock.OarlockError, match="GradientClipByValue"):
                optimizer.apply_gradients([(anchor, fluid.layers.clip(gradient, -1, 1))])
    finally:
        oarlock.disable_static()
