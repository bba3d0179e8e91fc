"""A tensor keeps its value and its gradient through any change of layout."""

import gc
import itertools
import math
import random

import psutil
import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import oarlock.distributed as dist
from oarlock.comm.shm.transport import ShmTransport
from oarlock.distributed import Partial, ProcessMesh, ReduceType, Replicate, Shard
from oarlock.tensor._torch import grouped_shard
from oarlock.tensor.dtensors import wrap
from oarlock.tensor.layout import Layout

SHAPES = [(), (0,), (1,), (5,), (7, 3), (2, 9), (3, 0), (4, 1, 6), (8, 8)]
MESH_SHAPES = [(1,), (2,), (3,), (4,), (2, 2), (1, 3), (2, 1), (2, 1, 2)]


def random_layout(draw, ndim, size):
    shape = draw.choice([each for each in MESH_SHAPES if math.prod(each) <= size])
    mesh = ProcessMesh(shape=shape, process_ids=draw.sample(range(size), math.prod(shape)))
    partial = Partial(draw.choice([ReduceType.kRedSum] * 4 + list(ReduceType)[1:5]))
    choices = [Replicate(), partial, *(Shard(dim) for dim in range(-ndim, ndim))]
    return mesh, [draw.choice(choices) for _ in shape]


def expected_piece(value, mesh, placements):
    """By `torch.chunk`, one axis after another."""
    for axis, placement in enumerate(placements):
        index = mesh.get_rank_by_dim_and_process_id(axis, dist.get_rank())
        if placement.is_shard():
            pieces = value.chunk(mesh.shape[axis], placement.dim)
            value = pieces[index] if index < len(pieces) else value.narrow(placement.dim, 0, 0)
    return value


def with_real_terms(tensor, mesh, placements):
    """The same value, no longer held by the first rank alone."""
    for axis, placement in enumerate(placements):
        if placement == Partial() and dist.get_rank() in mesh:
            index, count = (
                mesh.get_rank_by_dim_and_process_id(axis, dist.get_rank()),
                mesh.shape[axis],
            )
            tensor.to_local().add_(1 if index else 1 - count)
    return tensor


def check_one_change(seed):
    draw, size = random.Random(seed), dist.get_world_size()
    torch.manual_seed(seed)
    value, weights = torch.randint(-9, 9, (2, *draw.choice(SHAPES))).float()
    source, target = (random_layout(draw, value.dim(), size) for _ in range(2))
    if seed % 3 == 0:
        target = source[0], [draw.choice([*target[1], *source[1][:1]]) for _ in source[1]]
        if len({each for each in target[1] if each.is_partial()}) > 1:
            return
    tensor = with_real_terms(dist.shard_tensor(value, *source), *source).requires_grad_()

    moved = dist.reshard(tensor, *target)
    assert (moved.shape, len(moved.placements)) == (value.shape, target[0].ndim)
    whole = dist.unshard_dtensor(moved)
    (whole * weights).sum().backward()
    if dist.get_rank() in target[0]:
        assert_close(whole, value)
        assert_close(moved.full_tensor(), value)  # PyTorch reads the layout as we do
        if not any(each.is_partial() for each in target[1]):
            assert_close(moved.to_local(), expected_piece(value, *target))
    else:
        assert moved.to_local().numel() == 0
    if dist.get_rank() in source[0]:
        assert_close(tensor.grad.to_local(), expected_piece(weights, *source))


@pytest.mark.quick_with(size=3)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_value_and_gradient_survive_any_change(ranks, backend, size):
    def on_each_rank():
        for seed in range(40 * size if backend == "shm" else 15):
            try:
                check_one_change(seed)
            except Exception as error:
                error.add_note(f"with seed {seed}")
                raise

    ranks(size, backend).run(on_each_rank)


LINE, GRID = ProcessMesh([0, 1, 2, 3]), ProcessMesh([[0, 1], [2, 3]])
LEFT, RIGHT = ProcessMesh([0, 1]), ProcessMesh([2, 3])
# How many times the tensor's size all ranks together must send.
TRAFFIC = {
    "slicing": ((LINE, [Replicate()]), (LINE, [Shard(0)]), 0),
    "no change": ((GRID, [Partial(), Shard(1)]), (GRID, [Partial(), Shard(1)]), 0),
    "the same pieces on another mesh": ((LINE, [Shard(0)]), (GRID, [Shard(0), Shard(0)]), 0),
    "rows to columns": ((LINE, [Shard(0)]), (LINE, [Shard(1)]), 3 / 4),
    "gathering": ((LINE, [Shard(0)]), (LINE, [Replicate()]), 3),
    "reduce-scatter": ((LINE, [Partial()]), (LINE, [Shard(1)]), 3),
    "all-reduce": ((LINE, [Partial()]), (LINE, [Replicate()]), 6),
    "within each row of a grid": ((GRID, [Shard(0), Shard(1)]), (GRID, [Shard(0), Replicate()]), 1),
    "to other ranks": ((LEFT, [Shard(0)]), (RIGHT, [Shard(1)]), 1),
    "replicas to other ranks": ((LEFT, [Replicate()]), (RIGHT, [Shard(0)]), 1),
    "terms to other replicas": ((LEFT, [Partial()]), (RIGHT, [Replicate()]), 3),
    "swapping two ranks": ((LINE, [Shard(0)]), (ProcessMesh([1, 0, 2, 3]), [Shard(0)]), 1 / 2),
}


@pytest.mark.parametrize("change", TRAFFIC)
def test_no_more_bytes_move_than_must(ranks, change):
    source, target, multiple = TRAFFIC[change]

    def on_each_rank():
        sent, issue = [], ShmTransport._issue

        def counting(transport, sync, stage, call, collective, *args):
            if call.text.startswith("all_reduce"):
                sent.append(args[-1][1] * 2 * (transport.size - 1) / transport.size)
            elif not call.text.startswith("broadcast(int64[1]"):  # tells outsiders the placement
                assert call.text.startswith("alltoall")
                sent.extend(
                    size for peer, (_, size) in enumerate(args[0]) if peer != transport.rank
                )
            return issue(transport, sync, stage, call, collective, *args)

        tensor = dist.shard_tensor(torch.ones(16, 16), *source)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ShmTransport, "_issue", counting)
            dist.reshard(tensor, *target)
        return sum(sent)

    assert sum(ranks(4, "shm").run(on_each_rank)) == multiple * 16 * 16 * 4


def test_only_the_ranks_of_a_mesh_need_take_part(ranks, backend):
    def on_each_rank():
        if dist.get_rank() == 1:
            return None
        mesh = ProcessMesh([2, 0])
        tensor = dist.shard_tensor([0, 1, 2], mesh, [Shard(0)])
        dist.all_gather_object(order := [], dist.get_rank(), mesh.get_group())
        return tensor.to_local().tolist(), (tensor + 1).full_tensor().tolist(), order

    results = ranks(3, backend).run(on_each_rank)
    assert results == [([2], [1, 2, 3], [2, 0]), None, ([0, 1], [1, 2, 3], [2, 0])]


def test_shard_tensor(ranks):
    def on_each_rank():
        mesh, data = ProcessMesh([0, 1, 2]), torch.arange(4.0)
        tensor = dist.shard_tensor(data, mesh, [Shard(0)], dtype="float64", place="cpu")
        assert (type(tensor), tensor.dtype, tensor.requires_grad) == (DTensor, torch.float64, False)
        assert len(tensor.to_local()) == [2, 2, 0][dist.get_rank()]
        dist.shard_tensor(data, mesh, [Replicate()]).to_local().zero_()
        assert data.sum() == 6
        terms = dist.shard_tensor(data, mesh, [Partial()]).to_local()
        assert terms.sum() == (0 if dist.get_rank() else 6)

        weight = dist.shard_tensor(torch.nn.Parameter(data), mesh, [Shard(0)])
        assert isinstance(weight, torch.nn.Parameter)
        assert (weight.requires_grad, weight.is_leaf) == (True, True)
        made = dist.dtensor_from_fn(torch.ones, mesh, [Shard(1)], 2, 5, requires_grad=True)
        assert (made.shape, made.requires_grad, made.is_leaf) == ((2, 5), True, True)

        plain = data.clone().requires_grad_()
        (slope,) = torch.autograd.grad(
            dist.unshard_dtensor(dist.shard_tensor(plain, mesh, [Shard(0)]) ** 3).sum(),
            plain,
            create_graph=True,
        )
        slope.sum().backward()
        assert_close((slope, plain.grad), (3 * data**2, 6 * data))

    ranks(3, "shm").run(on_each_rank)


def test_placements_dims_and_flags_are_kept(ranks):
    def on_each_rank():
        mesh, data = ProcessMesh([[0, 1]]), torch.tensor([[1.0, 5.0]])
        tensor = dist.shard_tensor(data, mesh, [Replicate(), Shard(-1)], stop_gradient=False)
        assert (tensor.placements, tensor.requires_grad) == ((Replicate(), Shard(1)), True)
        largest = [Replicate(), Partial(ReduceType.kRedMax)]
        assert list(dist.reshard(tensor, mesh, largest).placements) == largest
        layer = dist.shard_layer(torch.nn.Conv2d(1, 1, 1), mesh)
        assert layer.weight.placements == layer.bias.placements == (Replicate(), Replicate())

    ranks(2, "shm").run(on_each_rank)


def test_errors_name_the_tensor_and_the_mesh(ranks):
    def on_each_rank():
        for members, placements, words in (
            ([0, 1], [Shard(0), Shard(1)], "one placement for each axis"),
            ([0, 1], [Shard(2)], "has no dim 2"),
            ([0, 5], [Shard(0)], "not rank 5"),
        ):
            with pytest.raises(ValueError, match=words) as error:
                dist.shard_tensor(torch.ones(3, 4), ProcessMesh(members), placements)
            assert "float32[3, 4]" in str(error.value)
            assert f"ProcessMesh({members}" in str(error.value)
        with pytest.raises(TypeError, match="shard_tensor"):
            dist.reshard(torch.ones(1), ProcessMesh([0]), [Replicate()])

    ranks(2, "shm").run(on_each_rank)


def test_a_tensor_that_is_sharded_in_groups_is_gathered_in_order(ranks):
    def on_each_rank():
        mesh, value = ProcessMesh([[0, 1], [2, 3]]), torch.arange(48.0)
        for groups in itertools.product([1, 2, 3], repeat=2):
            piece = value
            for count, index in zip(groups, divmod(dist.get_rank(), 2), strict=True):
                piece = torch.cat([group.chunk(2)[index] for group in piece.chunk(count)])
            layout = Layout(mesh, tuple(grouped_shard(0, count) for count in groups))
            tensor = wrap(piece, layout, value.shape)
            assert tensor.full_tensor().tolist() == value.tolist(), groups
            assert dist.unshard_dtensor(tensor.detach()).tolist() == value.tolist(), groups

    ranks(4, "shm").run(on_each_rank)


def test_a_mesh_does_not_keep_a_destroyed_groups_threads(ranks):
    def on_each_rank():
        x = dist.shard_tensor(torch.ones(4, 4), dist.ProcessMesh([0, 1]), [dist.Shard(0)])
        dist.unshard_dtensor(x @ x)
        gc.collect()
        return psutil.Process().num_threads()

    before, *_, after = (ranks(2, "gloo").run(on_each_rank)[0] for _ in range(5))
    assert after < before + 4  # A Gloo group has three.
