"""Paddle's `gloo_*` functions give CPU processes a barrier that is independent of any group."""

from typing import Any

import torch.distributed as c10d

from oarlock.base import environment, network
from oarlock.base.errors import ArgumentError, UsageError
from oarlock.comm import rendezvous
from oarlock.comm._torch import standalone_gloo

_gloo: Any = None


def gloo_init_parallel_env(rank_id: int, rank_num: int, server_endpoint: str) -> None:
    """Connect to the other processes through `"ip:port"`, which rank 0 serves.

    The call blocks until all have arrived and have proved the job's secret.
    """
    global _gloo
    if _gloo is not None:
        raise UsageError("gloo_init_parallel_env was called already. Call gloo_release first.")
    if not 0 <= rank_id < rank_num:
        raise ArgumentError(f"rank_id must be from 0 to rank_num - 1, not {rank_id} of {rank_num}.")
    host, port = environment.parse_endpoint(server_endpoint, "server_endpoint")
    timeout = environment.group_timeout()
    store = rendezvous.lasting_tcp_store(host, port, rank_id == 0, timeout)
    store = rendezvous.fresh_keys(c10d.PrefixStore("gloo_barrier", store), rank_id)
    # These ranks are numbered apart from the job's, so the launcher cannot tell which have exited.
    admission = c10d.PrefixStore("admission", store)
    rendezvous.admit(admission, rank_id, range(rank_num), None, timeout, is_gone=lambda _: False)
    _gloo = standalone_gloo(store, rank_id, rank_num, network.address_toward(host), timeout)
    gloo_barrier()


def gloo_barrier() -> None:
    """Block until every process of `gloo_init_parallel_env` has called this function."""
    if _gloo is None:
        raise UsageError("Call gloo_init_parallel_env before gloo_barrier.")
    _gloo.barrier().wait()


def gloo_release() -> None:
    """Close the connections that `gloo_init_parallel_env` made, if there are any."""
    global _gloo
    _gloo = None
