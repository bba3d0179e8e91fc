import pytest
import torch

import oarlock.distributed as dist


def test_single_device_returns_its_inputs_and_writes_nothing():
    collective, tensor, outputs = dist.SingleDeviceCollective(), torch.ones(1), [torch.zeros(1)]
    returned = [
        collective.broadcast(tensor),
        collective.all_reduce(tensor, "sum", extra=1),
        collective.reduce(tensor, 0, op="max"),
        *collective.all_gather(outputs, tensor),
        *collective.gather(tensor, outputs),
        collective.scatter(outputs[0], [tensor]),
        collective.reduce_scatter(outputs[0], [tensor]),
        *collective.all_to_all(outputs, [tensor]),
        collective.recv(tensor),
    ]
    assert [each is tensor for each in returned] == [True] * 9
    assert (collective.send(tensor), collective.barrier(), outputs) == (None, None, [0])
    assert (collective.rank, collective.world_size) == (0, 1)


@pytest.mark.parametrize("kind", [dist.SingleDeviceCollective, dist.GroupCollective])
def test_a_collective_owns_one_group(ranks, kind):
    def on_each_rank():
        dist.destroy_process_group()
        collective = kind()
        with pytest.raises(RuntimeError, match="has no group"):
            collective.teardown()
        assert collective.setup().create_group() is collective
        assert kind.is_available() is kind.is_initialized() is True
        with pytest.raises(RuntimeError, match="already has a group"):
            collective.create_group()
        assert collective.teardown().create_group().group is not None

    ranks(2, "shm").run(on_each_rank)


def test_group_collective_communicates_in_its_group(ranks, backend):
    def on_each_rank():
        collective = dist.GroupCollective().create_group(ranks=[1, 2])
        if (me := collective.rank) < 0:
            return

        def mine(count=None):
            tensors = [torch.tensor(10.0 * me + index + 1) for index in range(count or 1)]
            return tensors if count else tensors[0]

        assert collective.world_size == 2
        assert collective.broadcast(mine(), 2) == 11
        assert collective.all_reduce(mine(), "mean") == 6
        assert collective.reduce(mine(), 1, "sum") == [12, 11][me]
        assert collective.all_gather(mine(2), mine()) == [1, 11]
        assert collective.gather(mine(), [], 2) == [[], [1, 11]][me]
        assert collective.scatter(mine(), mine(2), 2) == 11 + me
        assert collective.reduce_scatter(mine(), mine(2), "min") == 1 + me
        assert collective.all_to_all([], mine(2)) == [1 + me, 11 + me]
        assert collective.send(mine(), 1) is None if me else collective.recv(mine(), 2) == 11
        collective.barrier()

    ranks(3, backend).run(on_each_rank)
