"""Pieces are copied no more often than their layout demands."""

import pytest
import torch
from small_programs import mlp, program_of, rank_program
from torch.utils._python_dispatch import TorchDispatchMode

import oarlock.distributed as dist
from oarlock.comm import packing, world
from oarlock.comm.packing import DividedTensor
from oarlock.comm.reduce_op import ReduceOp
from oarlock.graph.program import meta_of, name_of
from oarlock.spmd import collectives
from oarlock.spmd.placement import Split


class Work(TorchDispatchMode):
    """It lists the operators that allocate or write, and the bytes of each allocation."""

    def __init__(self):
        super().__init__()
        self.writes, self.allocations = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if "empty" in name:
            self.allocations.append(result.nbytes)
        elif func.namespace == "aten" and not func.is_view:
            self.writes.append(name)
        return result


def values(*shape, rank=0):
    return torch.arange(float(torch.Size(shape).numel())).view(shape) + 1000 * rank


@pytest.mark.parametrize("sync", [True, False])
def test_even_contiguous_pieces_are_never_staged(ranks, backend, sync):
    def on_each_rank():
        group, rows = world.member_transport(None), [Split(0, 1, (2, 2, 2))]
        whole, rank = values(6, 5, rank=group.rank), group.rank

        def run(collective, tensor, **arguments):
            with Work() as work:
                result = collective(group=group, tensors=[tensor], sync=sync, **arguments)
                (result,) = result if sync else collectives.wait(result)
            return result, (work.writes, work.allocations)

        gathered, work = run(collectives.all_gather, whole[:2], splits=rows)
        assert torch.equal(gathered, torch.cat([values(2, 5, rank=each) for each in range(3)]))
        assert work == ([], [120])

        reduced, work = run(collectives.reduce_scatter, whole, splits=rows)
        assert torch.equal(reduced, (3 * values(6, 5) + 3000).chunk(3)[rank])
        # Gloo has no true reduce-scatter, so each rank receives the terms and adds them.
        assert work == (([], [40]) if backend == "shm" else (["sum"], [40, 120]))

        joins = [Split(1, 1, (5, 5, 5))]
        _, work = run(
            collectives.all_to_all, whole[:3], splits=[Split(0, 1, (1,) * 3)], joins=joins
        )
        assert work == ([], [60])

    ranks(3, backend).run(on_each_rank)


def test_a_list_of_one_tensors_chunks_is_never_staged(ranks, backend):
    def on_each_rank():
        rank, whole, other = dist.get_rank(), torch.zeros(6, 5), torch.zeros(6, 5)
        pieces = list(whole.chunk(3))
        pieces[rank].fill_(rank)
        with Work() as work:
            dist.all_gather(pieces, pieces[rank])
            dist.alltoall(list(other.chunk(3)), pieces)
        assert (work.writes, work.allocations) == ([], [])
        assert whole[:, 0].tolist() == [0, 0, 1, 1, 2, 2]
        assert other.eq(rank).all()

    ranks(3, backend).run(on_each_rank)


def test_an_even_bucket_copies_each_tensor_once(ranks, backend):
    def on_each_rank():
        group, wholes = world.member_transport(None), [torch.empty(6, 2), torch.empty(2, 3)]
        divided = [DividedTensor(wholes[0], 0, [2] * 3), DividedTensor(wholes[1], 1, [1] * 3)]
        pieces = [torch.ones(2, 2), torch.ones(2, 1)]
        with Work() as work:
            packing.all_gather(group, pieces, divided, sync=True)
        return work.writes, work.allocations

    assert ranks(3, backend).run(on_each_rank) == [(["cat", "copy_", "copy_"], [72])] * 3


@pytest.mark.parametrize("sync", [True, False])
def test_any_layout_and_any_lengths_arrive_in_their_places(ranks, backend, sync):
    layouts = [((7, 3), 0, [3, 3, 1]), ((2, 4, 3), 1, [2, 2, 0]), ((3,), 0, [1, 1, 1])]
    layouts += [((1, 6), 1, [1, 2, 3]), ((4, 6), 1, [2, 2, 2]), ((0, 3), 1, [1, 1, 1])]

    def on_each_rank():
        group = world.member_transport(None)
        for bucket in [*([each] for each in layouts), layouts]:
            for strided in (lambda x: x, lambda x: torch.stack([x, x], -1)[..., 0]):
                wholes = [DividedTensor(strided(values(*x)), *rest) for x, *rest in bucket]
                own = [whole.split(lengths, dim)[group.rank] for whole, dim, lengths in wholes]
                task, sums = packing.reduce_scatter(group, wholes, ReduceOp.SUM, sync)
                task.wait()
                torch.testing.assert_close(list(sums), [3 * each.flatten() for each in own])

                empty = [each._replace(whole=strided(each.whole * 0)) for each in wholes]
                packing.all_gather(group, own, empty, sync).wait()
                torch.testing.assert_close([x.whole for x in empty], [x.whole for x in wholes])

    ranks(3, backend).run(on_each_rank)


@pytest.mark.parametrize("rows", [6, 7])
def test_a_program_counts_what_its_gathers_stage(ranks, rows):
    def on_each_rank():
        program = rank_program(program_of(mlp(4, rows)), 3, dist.get_rank(), zero=3)
        node = next(each for each in program.calls() if name_of(each.target) == "all_gather")
        piece = torch.ones(meta_of(node.kwargs["tensors"][0]).type.shape)
        with Work() as work:
            group = world.member_transport(None)
            collectives.all_gather(group=group, tensors=[piece], splits=node.kwargs["splits"])
        return sum(work.allocations) - rows * 16, meta_of(node).workspace

    staged, counted = zip(*ranks(3, "gloo").run(on_each_rank), strict=True)
    assert set(counted) == {max(staged)} == {0 if rows == 6 else 4 * 3 * 16}
