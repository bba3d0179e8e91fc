"""How many ranks to start, and what each is told about its place."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from oarlock.base import environment, host, network
from oarlock.base.errors import ArgumentError
from oarlock.launch.orders import Member

MAX_RANKS_PER_HOST = 512


@dataclass(frozen=True)
class Site:
    """This host's place in one start of a job."""

    members: Sequence[Member]
    position: int = 0
    round: int = 0
    #: Where the ranks meet, if not in their folder.
    store_endpoint: str | None = None

    @property
    def ranks(self) -> tuple[int, ...]:
        """This host's, as the whole job numbers them."""
        return self.members[self.position].ranks

    @functools.cached_property
    def endpoints(self) -> list[str]:
        seats = (
            (x, m.address, port)
            for m in self.members
            for x, port in zip(m.ranks, m.ports, strict=False)
        )
        return [network.endpoint(address, port) for _, address, port in sorted(seats)]

    @property
    def size(self) -> int:
        return len(self.endpoints)

    def interfaces(self) -> dict[str, str]:
        """Gloo would choose by the host's name. Between hosts, NCCL knows best."""
        if all(network.is_loopback(each.address) for each in self.members):
            return host.LOOPBACK_ONLY
        interface = network.interface_with(self.members[self.position].address)
        return {"GLOO_SOCKET_IFNAME": interface} if interface else {}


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

    def variables(self, rank: int, site: Site) -> dict[str, str]:
        """Paddle's and PyTorch's variables, for that rank of this host's."""
        endpoints, overall = site.endpoints, site.ranks[rank]
        address, port = next((x.address, x.ports[-1]) for x in site.members if 0 in x.ranks)
        names_by_value = (
            (overall, "PADDLE_TRAINER_ID PADDLE_GLOBAL_RANK RANK ROLE_RANK"),
            (rank, "PADDLE_LOCAL_RANK PADDLE_RANK_IN_NODE LOCAL_RANK"),
            (site.size, "PADDLE_TRAINERS_NUM PADDLE_GLOBAL_SIZE WORLD_SIZE ROLE_WORLD_SIZE"),
            (self.size, "PADDLE_LOCAL_SIZE LOCAL_WORLD_SIZE"),
            (len(site.members), "PADDLE_NNODES GROUP_WORLD_SIZE"),
            (site.position, "GROUP_RANK"),
            (site.round, "TORCHELASTIC_RESTART_COUNT"),
            (site.store_endpoint or "", environment.STORE_VARIABLE),
            (network.endpoint(address, port), "PADDLE_MASTER PADDLE_MASTER_ENDPOINT"),
            (address, "MASTER_ADDR"),
            (port, "MASTER_PORT"),
            (endpoints[overall], "PADDLE_CURRENT_ENDPOINT PADDLE_WORKER_ENDPOINT"),
            (",".join(endpoints), "PADDLE_TRAINER_ENDPOINTS"),
        )
        variables = {name: str(value) for value, names in names_by_value for name in names.split()}
        if self.gpus:
            own = self.gpus if self.size == 1 else [self.gpus[rank % len(self.gpus)]]
            variables["FLAGS_selected_gpus"] = ",".join(map(str, own))
        # Each rank would otherwise start a thread for every core of the machine.
        threads = max(host.available_cores() // self.size, 1)
        defaults = {"OMP_NUM_THREADS": str(threads), **site.interfaces()}
        if not self.gpus:
            # A CPU step allocates its large tensors anew. In 4 KiB pages, faulting them in can
            # take a third of the step.
            defaults["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        return variables | {name: os.environ.get(name) or each for name, each in defaults.items()}
