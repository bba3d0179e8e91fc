"""A group is a set of ranks that communicate."""

import operator
from collections.abc import Callable, Sequence
from typing import Self

import torch.distributed as c10d

from oarlock.base.errors import ArgumentError
from oarlock.base.words import name_ranks
from oarlock.comm.c10d.checked import CheckedTransport
from oarlock.comm.c10d.transport import C10dTransport
from oarlock.comm.shm.backend import ShmProcessGroup
from oarlock.comm.transport import Transport


class Group:
    """`init_parallel_env` and `new_group` return a group, to members and non-members alike."""

    def __init__(
        self,
        id: int,
        ranks: Sequence[int],
        backend: str,
        process_group: c10d.ProcessGroup | None,
        inner: C10dTransport | None = None,
    ) -> None:
        self._id = id
        self._ranks = tuple(ranks)
        self._backend = backend
        self._process_group = process_group
        self._transport: Transport | None = None
        self._destroyed = False
        self._on_destroy: set[Callable[[], None]] = set()
        if isinstance(process_group, ShmProcessGroup):
            self._transport = process_group.transport
        elif process_group is not None:
            self._transport = CheckedTransport(inner or C10dTransport(process_group))
        self._rank = self._transport.rank if self._transport else -1

    @property
    def id(self) -> int:
        """The id is 0 for the default group, 10 and up for `new_group`, and negative for a mesh."""
        return self._id

    @property
    def name(self) -> str:
        """The name is `_default_pg`, followed by the id unless that is 0."""
        return f"_default_pg{self._id or ''}"

    @property
    def ranks(self) -> list[int]:
        """These are the members' ranks in the whole job."""
        return list(self._ranks)

    @property
    def nranks(self) -> int:
        """This is the number of members."""
        return len(self._ranks)

    @property
    def rank(self) -> int:
        """This is the process's position in `ranks`, or -1 if it is not a member."""
        return self._rank

    @property
    def world_size(self) -> int:
        """This is the number of members, or -1 if this process is not one."""
        return self.nranks if self.is_member() else -1

    @property
    def backend(self) -> str:
        """The backend is `"SHM"`, `"GLOO"` or `"NCCL"`."""
        return self._backend.upper()

    @property
    def process_group(self) -> c10d.ProcessGroup | None:
        """This is the same group for `torch.distributed`, or None on a non-member."""
        return self._process_group

    def is_member(self) -> bool:
        """Return whether this process belongs to the group."""
        return self._rank >= 0

    def get_group_rank(self, rank: int) -> int:
        """Return the position of a global rank, or -1 if this process is not a member."""
        if not self.is_member():
            return -1
        if rank not in self._ranks:
            raise ArgumentError(f"Rank {rank} is not in the group of {name_ranks(self._ranks)}.")
        return self._ranks.index(rank)

    def get_global_rank(self, rank: int) -> int:
        """Return the global rank at a position, or -1 if this process is not a member."""
        if not self.is_member():
            return -1
        if not 0 <= operator.index(rank) < self.nranks:
            raise ArgumentError(f"A group of {self.nranks} has no position {rank}.")
        return self._ranks[rank]

    def __repr__(self) -> str:
        ranks = ", ".join(map(str, self._ranks))
        counts = f"rank: {self.rank}, nranks: {self.nranks}"
        return f"{counts}, id: {self.id}, ranks: {ranks}; name: {self.name}"

    def __deepcopy__(self, memo: object) -> Self:
        # A copied model still talks to the same ranks.
        return self

    def _forget(self) -> None:
        """Drop the c10d group, which closes its sockets only once nothing refers to it."""
        if isinstance(self._transport, CheckedTransport):
            self._transport.close()
        self._transport = self._process_group = None
        self._destroyed = True
        while self._on_destroy:
            self._on_destroy.pop()()
