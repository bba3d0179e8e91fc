"""oarlock works in a default group that the script has made with PyTorch."""

import pytest
import torch
import torch.distributed as c10d

import oarlock.distributed as dist
from oarlock.comm import world


@pytest.mark.thorough
def test_no_group_is_split_from_a_default_group_that_has_a_device(ranks, tmp_path):
    """`ncclCommSplit` would wait for rank 2, which never hears of the group."""

    def on_each_rank():
        rank, splits = dist.get_rank(), []

        def recording_backend(store, rank, size, timeout):
            # This is how `_new_process_group_helper` decides on a split, in 2.11 to 2.13.
            splits.append(c10d.is_initialized() and c10d.group.WORLD.bound_device_id is not None)
            return c10d.ProcessGroupGloo(store, rank, size, timeout)

        dist.destroy_process_group()
        c10d.Backend.register_backend("recording", recording_backend, devices=["cpu", "cuda"])
        c10d.init_process_group("recording", f"file://{tmp_path}/store", rank=rank, world_size=3)
        c10d.group.WORLD.bound_device_id = device = torch.device("cuda", rank)
        total = torch.ones(())
        if rank < 2:
            dist.all_reduce(total, group=world.group_of([1, 0]))
        assert c10d.group.WORLD.bound_device_id == device
        c10d.all_reduce(torch.ones(()))
        return splits, total.item()

    assert ranks(3).run(on_each_rank) == [([False] * 2, 2), ([False] * 2, 2), ([False], 1)]


def test_a_destroyed_group_of_the_same_ranks_can_be_made_again(ranks, backend):
    def on_each_rank():
        total = torch.ones(())
        for _ in range(3):
            dist.all_reduce(total, group=(group := world.group_of([1, 0], "again")))
            dist.barrier()
            dist.destroy_process_group(group)
        return total.item()

    assert ranks(2, backend).run(on_each_rank) == [8, 8]
