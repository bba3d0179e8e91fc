"""How many ranks to start, and what each is told about its place."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from oarlock.base import host
from oarlock.base.errors import ArgumentError

MAX_RANKS_PER_HOST = 512
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Layout:
    size: int
    #: Positions among the visible GPUs. Ranks take them in turn.
    gpus: tuple[int, ...]

    @staticmethod
    def choose(size: int | None, devices: str | None, without_gpus: int = 1) -> "Layout":
        """Where `size` is not given, there is a rank for each GPU, or else `without_gpus` ranks."""
        visible = host.visible_gpus()
        chosen = visible if devices is None else devices.replace(",", " ").split()
        if devices is not None and not (chosen and set(chosen) <= set(visible)):
            raise ArgumentError(
                f"The devices {devices!r} are not among the visible GPUs "
                f"({', '.join(visible) or 'there are none'})."
            )
        if size is None:
            size = len(chosen) or without_gpus
        if not isinstance(size, int) or not 1 <= size <= MAX_RANKS_PER_HOST:
            raise ArgumentError(f"A host runs from 1 to {MAX_RANKS_PER_HOST} ranks, not {size!r}.")
        return Layout(size, tuple(map(visible.index, chosen)))

    @staticmethod
    def mapped(devices: Sequence[int], size: int | None) -> "Layout":
        """Each rank has the device with that number on this machine."""
        if size not in (None, len(devices)):
            raise ArgumentError(f"The rank mapping has {len(devices)} rank(s), not {size}.")
        if host.visible_gpus():
            return Layout.choose(len(devices), ",".join(map(str, devices)))
        return replace(Layout.choose(len(devices), None), gpus=tuple(devices))

    def variables(self, rank: int, ports: Sequence[int]) -> dict[str, str]:
        """Paddle's and PyTorch's variables. `ports` has one for each rank, then the master's."""
        *endpoints, master = (f"{LOOPBACK}:{port}" for port in ports)
        names_by_value = (
            (rank, "PADDLE_TRAINER_ID PADDLE_GLOBAL_RANK RANK ROLE_RANK"),
            (rank, "PADDLE_LOCAL_RANK PADDLE_RANK_IN_NODE LOCAL_RANK"),
            (self.size, "PADDLE_TRAINERS_NUM PADDLE_GLOBAL_SIZE WORLD_SIZE ROLE_WORLD_SIZE"),
            (self.size, "PADDLE_LOCAL_SIZE LOCAL_WORLD_SIZE"),
            (1, "PADDLE_NNODES GROUP_WORLD_SIZE"),
            (0, "GROUP_RANK"),
            (master, "PADDLE_MASTER"),
            (LOOPBACK, "MASTER_ADDR"),
            (ports[-1], "MASTER_PORT"),
            (endpoints[rank], "PADDLE_CURRENT_ENDPOINT"),
            (",".join(endpoints), "PADDLE_TRAINER_ENDPOINTS"),
        )
        variables = {name: str(value) for value, names in names_by_value for name in names.split()}
        if self.gpus:
            own = self.gpus if self.size == 1 else [self.gpus[rank % len(self.gpus)]]
            variables["FLAGS_selected_gpus"] = ",".join(map(str, own))
        # Each rank would otherwise start a thread for every core of the machine.
        threads = max(host.available_cores() // self.size, 1)
        defaults = {"OMP_NUM_THREADS": str(threads), **host.LOOPBACK_ONLY}
        if not self.gpus:
            # A CPU step allocates its large tensors anew. In 4 KiB pages, faulting them in can
            # take a third of the step.
            defaults["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        return variables | {name: os.environ.get(name) or each for name, each in defaults.items()}
