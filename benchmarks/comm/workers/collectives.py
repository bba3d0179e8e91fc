"""This worker calls oarlock's public collectives, and PyTorch's on Gloo."""

from functools import partial

import torch
import torch.distributed as c10d

import oarlock.distributed as dist
from benchmarks.harness.worker import serve

dist.init_parallel_env()
rank, size = dist.get_rank(), dist.get_world_size()
gloo = c10d.new_group(backend="gloo")


def round_trip(send, recv, tensor):
    first, second = (recv, send) if rank else (send, recv)
    first(tensor, 1 - rank)
    second(tensor, 1 - rank)


def make_call(library, name, nbytes):
    # Sums of zeros do not overflow however often they are repeated. fill_ makes the pages real.
    whole, other = (torch.empty(nbytes // 4).fill_(0) for _ in range(2))
    piece, pieces = other[: len(whole) // size], list(whole.chunk(size))
    if library == "oarlock":
        return {
            "copy": partial(other.copy_, whole),
            "all_reduce": partial(dist.all_reduce, whole),
            "all_gather": partial(dist.all_gather, pieces, piece),
            "reduce_scatter": partial(dist.reduce_scatter, piece, pieces),
            "alltoall_single": partial(dist.alltoall_single, other, whole),
            "round trip": partial(round_trip, dist.send, dist.recv, whole),
        }[name]
    send, recv = partial(c10d.send, group=gloo), partial(c10d.recv, group=gloo)
    calls = {
        "all_reduce": partial(c10d.all_reduce, whole, group=gloo),
        "all_gather": partial(c10d.all_gather, pieces, piece, group=gloo),
        "reduce_scatter": partial(c10d.reduce_scatter, piece, pieces, group=gloo),
        "alltoall_single": partial(c10d.all_to_all_single, other, whole, group=gloo),
        "round trip": partial(round_trip, send, recv, whole),
    }
    if library == "gloo on one tensor":
        calls["all_gather"] = partial(c10d.all_gather_single, whole, piece, group=gloo)
        calls["reduce_scatter"] = partial(c10d.reduce_scatter_single, piece, whole, group=gloo)
    return calls[name]


serve(make_call, dist.barrier)
