import gc
import os
import stat
from pathlib import Path

import pytest
import torch

import oarlock.distributed as dist
from oarlock._native import shm
from oarlock.comm.shm.shared_file import SharedFile


def shared_bytes():
    lines = [
        each for each in Path("/proc/self/maps").read_text().splitlines() if "memfd:oarlock" in each
    ]
    spans = (line.split()[0].split("-") for line in lines)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def open_segments():
    links = (each for each in Path("/proc/self/fd").iterdir() if each.is_symlink())
    return [each for each in links if "memfd:oarlock" in str(each.readlink())]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 33, 64, 200, shm.MAX_RANKS])
def test_a_rank_costs_under_two_mebibytes_in_a_group_of_any_size(size):
    assert shm.segment_bytes(size) / size < 1.65 * 2**20


def test_memory_does_not_grow_with_the_message_and_goes_with_the_group(ranks):
    def on_each_rank():
        gc.collect()
        before = shared_bytes(), len(open_segments())
        group, tensor = dist.new_group(), torch.ones(2**23)
        dist.all_reduce(tensor, group=group, sync_op=False).wait()
        (dist.isend if dist.get_rank() else dist.irecv)(tensor, 1 - dist.get_rank(), group).wait()
        assert 0 < shared_bytes() - before[0] < 2 * 1.1 * 2**20
        dist.destroy_process_group(group)
        assert (shared_bytes(), len(open_segments())) == before

    ranks(2, "shm").run(on_each_rank)


def test_memory_has_no_name_and_is_closed_to_other_users(ranks):
    def on_each_rank():
        # Nameless, it cannot be left behind by a kill, and /dev/shm's size is nothing to it.
        segments = [each.stat() for each in open_segments()]
        return {(stat.S_IMODE(each.st_mode), each.st_nlink, each.st_dev) for each in segments}

    for ((mode, names, device),) in ranks(2, "shm").run(on_each_rank):
        assert (mode, names) == (0o600, 0)
        assert device != Path("/dev/shm").stat().st_dev


def test_a_shortage_is_an_error_and_not_a_bus_error(ranks):
    def on_each_rank():
        import resource

        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, before[1]))
        try:
            with pytest.raises(RuntimeError, match=r"Cannot get [\d,]+ bytes of shared memory"):
                dist.new_group()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    ranks(1, "shm").run(on_each_rank)


def test_the_core_refuses_what_would_make_it_stray():
    shared = SharedFile.create(shm.segment_bytes(2))
    memory = shared.map()
    shared.close()
    for rank, size in ((2, 2), (-1, 2), (0, 3)):
        with pytest.raises(ValueError, match="do not fit"):
            shm.Channel(memory, rank, size, False)
    channel = shm.Channel(memory, 0, 2, False)
    with pytest.raises(ValueError, match="no address"):
        channel.all_reduce(os.abort, 0, 0, 0, 0, (0, 4))
    with pytest.raises(ValueError, match="not in"):
        channel.all_reduce(os.abort, 0, 0, 99, 0, (0, 0))
    with pytest.raises(IndexError):
        channel.exchange(os.abort, 0, 0, [(0, 0)], [(0, 0)])
    with pytest.raises(ValueError, match="oneself"):
        channel.read_envelope(0)
