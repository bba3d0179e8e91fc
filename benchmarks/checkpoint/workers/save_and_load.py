"""This worker saves and loads with oarlock, with DCP, and with a plain write."""

import functools
import os
import shutil
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import oarlock.distributed as dist
from benchmarks.harness.worker import serve

dist.init_parallel_env()
GLOO = dist.new_group(backend="gloo").process_group
RANK = dist.get_rank()


@functools.cache
def state_of(layout):
    torch.manual_seed(0)
    mesh, wholes = dist.ProcessMesh([0, 1]), (torch.randn(2048, 2048) for _ in range(32))
    return {
        f"layer{index}": dist.shard_tensor(each, mesh, [dist.Shard(0)])
        if layout == "sharded"
        else each
        for index, each in enumerate(wholes)
    }


def write_plainly(folder):
    folder.mkdir(exist_ok=True)
    with (folder / str(RANK)).open("wb", buffering=0) as file:
        for each in state_of("sharded").values():
            file.write(each.to_local().numpy().data)
        os.fsync(file.fileno())
    dist.barrier()


def saver(method, state, folder):
    if method == "oarlock":
        return functools.partial(dist.save_state_dict, state, folder)
    if method == "plain":
        return functools.partial(write_plainly, folder)
    threads = 2 if "threads" in method else 1
    return lambda: dcp.save(
        state, storage_writer=dcp.FileSystemWriter(folder, thread_count=threads), process_group=GLOO
    )


def remove(folder):
    dist.barrier()
    if RANK == 0:
        shutil.rmtree(folder)
        os.sync()
    dist.barrier()


def drop_from_page_cache(folder):
    dist.barrier()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dist.barrier()


def make_call(work, method, layout, root):
    state, folder, pending = state_of(layout), Path(root, f"{work} {method} {layout}"), []
    save = saver(method, state, folder)

    def start_saving():
        if method == "oarlock":
            pending.append(save(async_save=True))
        else:
            pending.append(dcp.async_save(state, checkpoint_id=folder, process_group=GLOO))

    def load():
        if method == "oarlock":
            dist.load_state_dict(state, folder)
        else:
            dcp.load(state, checkpoint_id=folder, process_group=GLOO)

    if work.startswith("load"):
        save()
        load.tidy = (
            functools.partial(drop_from_page_cache, folder) if "disk" in work else dist.barrier
        )
        return load
    start_saving.tidy = lambda: (pending.pop().result(), remove(folder))
    save.tidy = functools.partial(remove, folder)
    return save if work == "save" else start_saving


serve(make_call, dist.barrier)
