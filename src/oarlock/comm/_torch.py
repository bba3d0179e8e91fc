"""This module holds the package's uses of PyTorch's private interfaces.

They are tested on 2.11, 2.13 and 2.14. shm/backend.py imports nothing private, but the methods that
it overrides have private names.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as c10d

from oarlock.base.errors import ArgumentTypeError

# PyTorch 2.13 renamed these, and warns about the old names.
all_gather_single: Callable[..., Any] = (
    getattr(c10d, "all_gather_single", None) or c10d.all_gather_into_tensor
)
reduce_scatter_single: Callable[..., Any] = (
    getattr(c10d, "reduce_scatter_single", None) or c10d.reduce_scatter_tensor
)

#: Its `_default_pg` is `c10d.group.WORLD`, without the two Python calls that the latter costs.
c10d_world: Any = c10d.distributed_c10d._world

#: This is `torch.autograd.graph.increment_version`, without its Python call.
increment_versions = torch._C._increment_version


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that holds the data of a tensor subclass."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(
            f"A {type(tensor).__name__} has no memory of its own to communicate. "
            "Pass the plain tensor inside it; for a DTensor, that is to_local(). A prepared "
            "model's output is the whole batch's already, and dist.unshard_dtensor makes it plain."
        )
    return tensor


def default_store() -> c10d.Store:
    return c10d.distributed_c10d._get_default_store()


def new_group_among(
    ranks: list[int], timeout: timedelta, purpose: str = "", backend: str | None = None
) -> c10d.ProcessGroup:
    """Create a group with the ranks in the given order. Only its members call this.

    `new_group` names groups by counting them, so it needs every rank of the job, and in PyTorch
    2.11 it sorts the ranks.
    """
    internals: Any = c10d.distributed_c10d
    default = c10d_world.default_pg
    default_backend, store = c10d_world.pg_map[default]
    backend = c10d.Backend(backend) if backend else default_backend
    name = "oarlock-" + hashlib.blake2b(f"{ranks}{purpose}".encode(), digest_size=8).hexdigest()
    with _unbound(default):
        group: c10d.ProcessGroup = internals._new_process_group_helper(
            len(ranks), ranks.index(c10d.get_rank()), ranks, backend, store, name, timeout=timeout
        )[0]
    c10d_world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


@contextlib.contextmanager
def _unbound(default: c10d.ProcessGroup) -> Iterator[None]:
    """Hide the `device_id` that the script may have given `init_process_group`.

    With one, PyTorch makes a group by `ncclCommSplit`, which waits for every rank of the job.
    """
    if (device := default.bound_device_id) is None:
        yield
        return
    default.bound_device_id = None
    try:
        yield
    finally:
        default.bound_device_id = device


def standalone_gloo(
    store: c10d.Store, rank: int, size: int, address: str, timeout: timedelta
) -> Any:
    """Create a Gloo group that listens on `address` and is unknown to `torch.distributed`."""
    gloo: Any = c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    return gloo(store, rank, size, options)
