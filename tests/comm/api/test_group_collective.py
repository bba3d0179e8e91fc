import os
import socket
import subprocess
import sys
from datetime import timedelta

import pytest
import torch

import oarlock.distributed as dist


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
        own, both = "x" * 9 * me, ["", "x" * 9]
        assert collective.all_gather_object([0, 0], own) == both
        assert collective.gather_object(own, [None, None] if me else None, 2) == [None, both][me]
        assert collective.broadcast_object_list([own], 2) == both[1:]
        assert collective.scatter_object_list([None], both if me else None, 2) == [own]
        collective.barrier()

    ranks(3, backend).run(on_each_rank)


def test_it_has_the_default_group_until_it_makes_one(ranks):
    def on_each_rank():
        collective = dist.GroupCollective().setup()
        assert collective.group is dist.get_group()
        assert collective.create_group(ranks=[0]).group.ranks == [0]
        assert collective.teardown().group is dist.get_group()
        assert not collective.teardown().is_initialized()

    ranks(2).run(on_each_rank)


def test_setup_takes_the_arguments_of_init_process_group(ranks, tmp_path):
    def on_each_rank():
        rank, variables, collective = dist.get_rank(), dict(os.environ), dist.GroupCollective()
        collective.teardown()
        with pytest.raises(ValueError, match=f"launched as rank {rank} of 2"):
            collective.setup(rank=0, world_size=1)
        for more in ({}, {"init_method": f"file://{tmp_path}/store"}):
            given = {"backend": "gloo", "timeout": timedelta(seconds=40), **more}
            collective.setup(main_address="localhost", rank=rank, world_size=2, **given)
            assert collective.group.backend == "GLOO"
            assert collective.all_reduce(torch.ones(()), "sum") == 2
            assert dict(os.environ) == variables
            collective.teardown()

    ranks(2).run(on_each_rank)


@pytest.mark.jobs
def test_processes_without_a_launcher_meet_at_the_main_address(no_gpus):
    script = """if True:
        import os, sys
        from oarlock.distributed import GroupCollective

        rank, port = map(int, sys.argv[1:])
        collective = GroupCollective().setup("127.0.0.1", port, rank=rank, world_size=2)
        assert collective.all_gather_object([], collective.rank) == [0, 1]
        assert "MASTER_ADDR" not in os.environ
        collective.teardown()
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    processes = [subprocess.Popen([sys.executable, "-c", script, rank, port]) for rank in "01"]
    try:
        assert [each.wait(60) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
