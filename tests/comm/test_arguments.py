"""A bad call is refused on the rank that made it, before anything is sent."""

import re

import pytest
import torch
from torch import ones

import oarlock
import oarlock.distributed as dist


def a_dtensor():
    from torch.distributed.tensor import DeviceMesh, distribute_tensor

    return distribute_tensor(ones(2), DeviceMesh("cpu", [0, 1]))


REFUSALS = [
    (lambda: dist.all_reduce([1.0]), TypeError, "Expected a torch.Tensor, not list"),
    (lambda: dist.all_reduce(ones(1, device="meta")), TypeError, "on meta"),
    (lambda: dist.all_reduce(a_dtensor()), TypeError, "to_local()"),
    (lambda: dist.broadcast(ones(1).to_sparse(), 0), TypeError, "Only all_reduce takes sparse"),
    (lambda: dist.all_reduce(ones(1), 9), ValueError, "Unknown reduce op 9"),
    (lambda: dist.all_reduce(ones(1).long(), "avg"), ValueError, "AVG is not defined for int64"),
    (lambda: dist.all_reduce(ones(1), group=[0, 1]), TypeError, "must come from new_group"),
    (lambda: dist.broadcast(ones(1), 2), ValueError, "src=2 is not in the group of ranks 0, 1"),
    (lambda: dist.send(ones(1), -1), ValueError, "dst=-1 is not in the group"),
    (lambda: dist.irecv(ones(1)), ValueError, "irecv needs src"),
    (lambda: dist.all_gather([ones(1)], ones(1)), ValueError, "list of 2 tensors"),
    (lambda: dist.all_gather([ones(2)] * 2, ones(1)), ValueError, "this rank's own piece"),
    (lambda: dist.all_gather([ones(1).int()] * 2, ones(1)), ValueError, "share a dtype"),
    (lambda: dist.all_gather(ones(3), ones(1)), ValueError, "must hold 2 pieces"),
    (lambda: dist.all_gather(ones(2, 6), ones(2, 3)), ValueError, "along dim 0"),
    (lambda: dist.gather(ones(1), None, dist.get_rank()), ValueError, "but is None"),
    (lambda: dist.scatter(ones(1), [], dist.get_rank()), ValueError, "but has 0"),
    (lambda: dist.alltoall([ones(1)] * 2, []), ValueError, "Paddle 2.6 took the input first"),
    (lambda: dist.alltoall_single(ones(3), ones(3)), ValueError, "cannot split equally"),
    (lambda: dist.alltoall_single(ones(3), ones(4), [1, 2], [2, 2]), ValueError, "Paddle 2.6"),
    (lambda: dist.alltoall_single(ones(2, 2), ones(2, 3)), ValueError, "other dims"),
    (lambda: dist.all_gather_object([], lambda: 0), TypeError, "pickle"),
    (lambda: dist.scatter_object_list([], [1], dist.get_rank()), ValueError, "hold 2 objects"),
    (lambda: dist.P2POp(dist.send, ones(1), 0), RuntimeError, "isend or irecv"),
    (lambda: dist.batch_isend_irecv([ones(1)]), RuntimeError, "a list of P2POp"),
    (lambda: dist.new_group(backend="glo"), ValueError, "Did you mean 'gloo'?"),
    (lambda: dist.new_group(timeout=5), TypeError, "timedelta"),
    (lambda: dist.new_group(nccl_config=object()), ValueError, "not supported"),
]


@pytest.mark.parametrize(("call", "kind", "words"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_is_refused_and_the_group_lives_on(ranks, call, kind, words):
    def on_each_rank():
        with pytest.raises(kind, match=re.escape(words)) as refusal:
            call()
        assert isinstance(refusal.value, oarlock.OarlockError)
        dist.barrier()

    ranks(2, "shm").run(on_each_rank)


def test_an_op_may_be_spelt_as_paddle_pytorch_or_lightning_does(ranks):
    def on_each_rank():
        theirs = torch.distributed.ReduceOp
        spellings = [1, "max", theirs.MAX, 4, "mean", theirs.AVG, theirs(theirs.PRODUCT)]
        tensors = [torch.tensor(2.0 + 2 * dist.get_rank()) for _ in spellings]
        for tensor, op in zip(tensors, spellings, strict=True):
            dist.all_reduce(tensor, op)
        return [tensor.item() for tensor in tensors]

    assert ranks(2, "shm").run(on_each_rank)[0] == [4, 4, 4, 3, 3, 3, 8]
