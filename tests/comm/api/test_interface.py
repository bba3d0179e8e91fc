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
        *collective.all_gather_object(outputs, tensor),
        *collective.broadcast_object_list([tensor], 0),
        *collective.gather_object(tensor, outputs),
        *collective.scatter_object_list(outputs, [tensor]),
    ]
    assert [each is tensor for each in returned] == [True] * 13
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
