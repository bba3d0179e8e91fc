"""A table's gradient is read, scaled and clipped as an `nn.Embedding`'s, or the call raises."""

import copy

import pytest
import torch
from building import fresh, started
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import oarlock
import oarlock.distributed as dist
from oarlock import fluid, static
from oarlock.distributed import fleet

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
    lambda x: x.grad.div_(x.grad.abs().max()),
    lambda x: x.grad.nan_to_num_().mul_(1 / (x.grad * x.grad).sum()),
]


@pytest.mark.parametrize("clip", CLIPS)
def test_rows_are_clipped_by_value(clip):
    table, dense = twins()
    for model in (table, dense):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for _ in range(2):
            ((model(IDS) + model(IDS.flip(0)) / 3) * WEIGHTS).sum().backward()
            clip(*model.parameters())
        optimizer.step()
    torch.testing.assert_close(copy.deepcopy(table)(IDS), dense(IDS))


def twins():
    table = dist.SparseEmbedding(4)
    return table, torch.nn.Embedding.from_pretrained(table(IDS[:3]).detach(), freeze=False)


def readings(gradient):
    flat = torch.cat([gradient.view(-1), torch.ones(2)])
    return [
        *(gradient.abs().max(), gradient.min(), gradient.sum(), gradient.pow(2).sum()),
        *(gradient.norm(1), gradient.data.norm(torch.inf), (gradient > 0).sum(), flat.std()),
        torch.tensor(abs(gradient.numpy()).max()),
    ]


def test_a_gradient_reads_as_its_rows_until_it_is_cleared():
    def train(model):
        (parameter,), found = model.parameters(), []
        optimizer = torch.optim.SGD([parameter], 0.1, weight_decay=0.1)
        (model(IDS) * WEIGHTS).sum().backward()
        kept, alias = parameter.grad * 0.5, parameter.grad.data
        for _ in range(2):  # without zero_grad, gradients add up
            optimizer.step()
            found += readings(parameter.grad)
            model(IDS.flip(0)).square().sum().backward()
        found += readings(kept) + readings(alias)
        parameter.grad = kept
        optimizer.step()
        optimizer.step()
        return found, model(IDS)

    torch.testing.assert_close(*map(train, twins()))


def test_the_rows_that_servers_have_averaged_are_read_and_stepped_too(job):
    def train():
        fleet.init()
        table = dist.SparseEmbedding(4, name="t")
        optimizer = fleet.distributed_optimizer(torch.optim.SGD(table.parameters(), 0.1))
        own, found = torch.arange(4).chunk(fleet.worker_num())[fleet.worker_index()], []
        for _ in range(2):
            ((table(IDS[own]) + 1).square() * WEIGHTS[own]).mean().backward()
            clip_grad_norm_(table.parameters(), 0.1, "inf")
            optimizer.step()
            optimizer.step()
            found += readings(table.anchor.grad)
        fleet.barrier_worker()
        found.append(table.eval()(IDS))
        fleet.stop_worker()
        return found

    torch.testing.assert_close(job(2, 2, train), [train()] * 2)


def test_what_cannot_reach_the_rows_is_refused():
    (table := dist.SparseEmbedding(4))(IDS).sum().backward()
    for change in (lambda x: x.clamp(-1, 1), lambda x: x.add_(0.1), torch.sign):
        with pytest.raises(oarlock.OarlockError, match="only their norm"):
            change(table.anchor.grad)
    with pytest.raises(RuntimeError, match="Inplace update"):
        table.anchor.grad.view(-1).mul_(2)
    for hook in (lambda x: x.clamp(-1, 1), lambda x: x * 0.5, torch.norm):
        with table.anchor.register_hook(hook), pytest.raises(oarlock.OarlockError, match="hook"):
            (table(IDS) + table(IDS)).sum().backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x, "grad", x.grad + 0.1),
        lambda x: setattr(x, "grad", torch.ones(1)),
        lambda x: x.data.add_(x.grad, alpha=-0.1),
        lambda x: setattr(x, "data", x.data - 0.1 * x.grad),
        lambda x: x.grad.abs_(),
        lambda x: x.grad.__setitem__(0, 1.0),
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


def test_a_program_may_read_and_scale_a_tables_gradient_and_no_more():
    with fresh():
        rows = static.nn.sparse_embedding(static.data("ids", [None, 1], "int64"), [None, 4])
        optimizer, feed = fluid.optimizer.SGD(1.0), {"ids": IDS[:, None]}
        ((anchor, gradient),) = optimizer.backward((rows * WEIGHTS).sum())
        optimizer.backward(rows.sum())  # it must not take the place of the first
        optimizer.apply_gradients([(anchor, gradient * 0.5)])
        exe = started()
        before, largest = exe.run(feed=feed, fetch_list=[rows, gradient.abs().max()])
        wanted = torch.zeros(3, 4).index_add(0, IDS, WEIGHTS)
        assert largest == wanted.abs().max()
        after = exe.run(feed=feed, fetch_list=[rows])[0]
        torch.testing.assert_close(torch.tensor(before - after), wanted[IDS] / 2)
        optimizer.apply_gradients([(anchor, fluid.layers.clip(gradient, -1, 1))])
        with pytest.raises(oarlock.OarlockError, match="GradientClipByValue"):
            exe.run(feed=feed)
