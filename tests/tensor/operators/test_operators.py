"""Operators give on distributed tensors what they give on plain ones."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import oarlock.distributed as dist
from oarlock.distributed import Partial, ProcessMesh, Replicate, Shard
from oarlock.distributed import unshard_dtensor as whole

LINE, GRID = ProcessMesh([2, 0, 1]), ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])


def check(function, inputs, mesh, placements):
    plain = [each.clone().requires_grad_() for each in inputs]
    spread = [dist.shard_tensor(each, mesh, placements, stop_gradient=False) for each in inputs]
    expected, result = function(*plain), whole(function(*spread))
    assert_close(result, expected)
    weights = torch.randn_like(expected)
    for output in (expected, result):
        (output * weights).sum().backward()
    assert_close([whole(each.grad) for each in spread], [each.grad for each in plain])


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [(LINE, [Shard(dim)]) for dim in range(3)] + [(GRID, [Shard(0), Shard(1)])],
    ids=str,
)
def test_attention(ranks, mesh, placements):
    def on_each_rank():
        torch.manual_seed(0)
        masks = [None, torch.randn(5, 5), torch.randn(2, 1, 5, 5), torch.randn(2, 4, 5, 5) > -1]
        for key_heads in (4, 2, 1):
            inputs = [torch.randn(2, heads, 5, 8) for heads in (4, key_heads, key_heads)]
            for mask in masks:
                options = {
                    "attn_mask": mask,
                    "is_causal": mask is None,
                    "enable_gqa": key_heads < 4,
                }
                attend = functools.partial(F.scaled_dot_product_attention, **options)
                check(attend, inputs, mesh, placements)

    ranks(mesh.size, "shm").run(on_each_rank)


@pytest.mark.quick_with(reduction="mean")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(7, 5), (4, 5), (4, 5, 3)], ids=str)
def test_cross_entropy_with_padding(ranks, reduction, shape):
    def on_each_rank():
        torch.manual_seed(0)
        scores, labels = torch.randn(shape), torch.randint(5, (shape[0], *shape[2:]))
        labels[1] = -100
        for weight in (None, torch.rand(5)):
            for placement in (Shard(0), Shard(1)):
                loss = functools.partial(
                    F.cross_entropy, target=labels, weight=weight, reduction=reduction
                )
                check(loss, [scores], LINE, [placement])

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.quick_with(rows=4)
@pytest.mark.parametrize("rows", [7, 4])
@pytest.mark.parametrize(
    "loss",
    [
        F.mse_loss,
        F.l1_loss,
        F.smooth_l1_loss,
        F.huber_loss,
        F.binary_cross_entropy_with_logits,
        F.binary_cross_entropy,
        functools.partial(F.mse_loss, reduction="none"),
        lambda a, b: (a * b).mean(),
    ],
)
def test_other_means_over_uneven_shards(ranks, rows, loss):
    inputs = list(torch.rand(2, rows, 3, generator=torch.Generator().manual_seed(0)))
    ranks(3, "shm").run(lambda: (torch.manual_seed(0), check(loss, inputs, LINE, [Shard(0)]))[1])


@pytest.mark.parametrize("same_seed", [True, False])
@pytest.mark.parametrize(
    "draw", [F.dropout, nn.init.normal_, torch.rand_like, lambda x: (x / 2).bernoulli()]
)
def test_randomness_differs_between_shards_and_agrees_between_replicas(ranks, same_seed, draw):
    def on_each_rank():
        torch.manual_seed(0 if same_seed else dist.get_rank())
        ones = dist.shard_tensor(torch.ones(2, 500), GRID, [Shard(0), Replicate()])
        return [draw(ones.clone()).to_local() for _ in range(2)], torch.rand(1)

    (a, after_a), (b, _), (c, after_c), (d, _) = ranks(4, "shm").run(on_each_rank)
    assert_close((a, c), (b, d), rtol=0, atol=0)
    assert not torch.equal(a[0], c[0])
    assert not torch.equal(a[0], a[1])
    assert (after_a == after_c) == same_seed


def test_dropout_on_partial_values_and_under_checkpointing(ranks):
    def on_each_rank():
        torch.manual_seed(dist.get_rank())
        terms = dist.shard_tensor(torch.zeros(300), LINE, [Partial()])
        terms.to_local().fill_(1)
        assert set(whole(F.dropout(terms)).tolist()) == {0, 6}
        ones = dist.shard_tensor(torch.ones(300), LINE, [Shard(0)], stop_gradient=False)
        dropped = whole(checkpoint(F.dropout, ones, use_reentrant=False))
        dropped.sum().backward()
        assert_close(whole(ones.grad), dropped)

    ranks(3, "shm").run(on_each_rank)


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("annotated", [[], ["0"], ["2"], ["0", "2"]], ids=str)
def test_shard_layer_keeps_ties(ranks, annotated):
    def on_each_rank():
        visited = []

        def shard_fn(name, layer, mesh):
            visited.append(name)
            if name in annotated:
                layer.weight = dist.shard_tensor(layer.weight, mesh, [Shard(0)])

        model = dist.shard_layer(tied_model(), LINE, shard_fn)
        assert visited == ["", "0", "1", "2"]
        assert model[0].weight is model[2].weight
        assert model[0].weight.placements == (Shard(0) if annotated else Replicate(),)
        assert model[1].running_mean.placements == (Replicate(),)

    ranks(3, "shm").run(on_each_rank)


def test_shard_layer_explains_bad_arguments(ranks):
    def on_each_rank():
        def sharding(dims):
            def shard_fn(name, layer, mesh):
                if name in dims:
                    layer.weight = dist.shard_tensor(layer.weight, mesh, [Shard(dims[name])])

            return shard_fn

        with pytest.raises(ValueError, match=r"Tied weights.*0\.weight.*2\.weight"):
            dist.shard_layer(tied_model(), LINE, sharding({"0": 0, "2": 1}))
        with pytest.raises(ValueError, match=r"In layer 1: .*has no dim 1"):
            dist.shard_layer(tied_model(), LINE, sharding({"1": 1}))
        with pytest.raises(ValueError, match="Expected a ProcessMesh"):
            dist.shard_layer(tied_model(), None)

    ranks(3, "shm").run(on_each_rank)


def test_shard_op(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        x, w = torch.randn(5, 3, requires_grad=True), torch.randn(3, 4)
        with GRID:
            matmul = dist.shard_op(torch.matmul, None, [["dp", "tp"], None], [[None, "dp"]])
        product = matmul(x, w)
        assert product.placements == (Shard(1), Replicate())
        assert_close(whole(product), x @ w)
        whole(product).sum().backward()
        assert_close(x.grad, torch.ones(5, 4) @ w.T)
        with pytest.raises(ValueError, match=r"input 0 is float32\[3\]"):
            matmul(x[0], w)
        with pytest.raises(ValueError, match="needs a process_mesh"):
            dist.shard_op(torch.matmul)

    ranks(4, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_any_view_of_any_layout(ranks):
    shapes = [(36,), (6, 6), (3, 12), (9, 4), (3, 2, 6), (1, 9, 2, 2), (4, 1, 9), (2, 18, 1)]

    def on_each_rank():
        draw = random.Random(0)
        for seed in range(150):
            torch.manual_seed(seed)
            old, new = draw.choices(shapes, k=2)
            choices = [Replicate(), Partial(), *map(Shard, range(len(old)))]
            check(
                lambda x, new=new: x.view(new), [torch.randn(old)], GRID, draw.choices(choices, k=2)
            )
        heads = dist.shard_tensor(torch.zeros(4, 5, 12), GRID, [Shard(0), Shard(2)])
        assert heads.view(20, 6, 2).add_(1).placements == (Shard(0), Shard(1))
        assert whole(heads).min() == 1

    ranks(4, "shm").run(on_each_rank)


@pytest.mark.parametrize(
    "placements", [[Shard(0), Shard(0)], [Shard(1), Shard(0)], [Replicate(), Shard(1)]], ids=str
)
def test_embedding_padding_and_joining(ranks, placements):
    def on_each_rank():
        torch.manual_seed(0)
        ids = torch.randint(5, (3, 4))

        def look_up(table):
            rows = (
                dist.shard_tensor(ids, GRID, [Shard(0), Replicate()])
                if isinstance(table, DTensor)
                else ids
            )
            found = F.embedding(rows, table, padding_idx=1) + torch.arange(3)
            return torch.cat(
                [torch.tensor([]), F.pad(found, (1, 0), value=2), F.pad(found, (0, 1))], 1
            )

        check(look_up, [torch.randn(5, 3)], GRID, placements)

    ranks(4, "shm").run(on_each_rank)


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Shard(2), Partial()], ids=str)
def test_convolution(ranks, placement):
    def on_each_rank():
        torch.manual_seed(0)
        inputs = [torch.randn(4, 4, 5), torch.randn(4, 4, 3)]
        check(
            lambda x, weight: F.conv1d(x, weight, weight.sum((1, 2)), padding=1),
            inputs,
            LINE,
            [placement],
        )

    ranks(3, "shm").run(on_each_rank)


def test_calls_that_dtensors_own_rules_get_wrong(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        x, ids = torch.randn(6, 3, 2).double() - 2, torch.randint(9, (3, 3))

        def by(dim, tensor):
            return dist.shard_tensor(tensor, LINE, [Shard(dim)])

        pairs = [
            (by(0, ids).sum() + torch.tensor(1), ids.sum() + 1),
            (torch.addmm(ids, by(1, ids), by(0, ids)), torch.addmm(ids, ids, ids)),
            (by(0, x).amax(0).norm(torch.inf, -1), x.amax(0).norm(torch.inf, -1)),
            (by(2, x).norm(torch.inf, 2), x.norm(torch.inf, 2)),
            (by(1, x).logsumexp(0, keepdim=True), x.logsumexp(0, keepdim=True)),
            (by(1, x) * by(1, x[:, :1]), x * x[:, :1]),
            (torch.where(by(1, x[:, :1] > -2), by(1, x), 0), torch.where(x[:, :1] > -2, x, 0)),
        ]
        for actual, expected in pairs:
            assert_close(whole(actual), expected)

    ranks(3, "shm").run(on_each_rank)


def test_item_gives_the_whole_value(ranks):
    def on_each_rank():
        tensor = dist.shard_tensor(torch.arange(6.0), LINE, [Shard(0)])
        return (
            tensor.mean().item(),
            float(tensor.max()),
            int((tensor > 0).sum()),
            bool(tensor.min() > 0),
        )

    assert ranks(3, "shm").run(on_each_rank) == [(2.5, 5, 5, False)] * 3


def test_a_padded_loss_is_right_after_pytorchs_loss_parallel(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        loss = functools.partial(F.cross_entropy, target=torch.tensor([1, -100, 2, 0, 3, 3]))
        check(loss, [torch.randn(6, 4)], LINE, [Shard(0)])
        with loss_parallel():
            pass
        check(loss, [torch.randn(6, 4)], LINE, [Shard(0)])

    ranks(3, "shm").run(on_each_rank)
