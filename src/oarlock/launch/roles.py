"""This module turns the flags about servers and trainers into the processes of this host."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from oarlock.base import network
from oarlock.base.environment import parse_endpoint
from oarlock.base.errors import ArgumentError
from oarlock.base.words import counted
from oarlock.launch.hosts import HostFlags
from oarlock.launch.layout import HostLayout
from oarlock.launch.rendezvous import LauncherRendezvous


class _RolePorts(NamedTuple):
    """These are the ports of this host's processes of one role."""

    #: A port is 0 if the kernel is to choose it.
    ports: tuple[int, ...]
    #: These are the processes' indices in the list of endpoints, if there is one.
    numbers: tuple[int, ...] = ()


@dataclass(frozen=True)
class RoleFlags:
    """These are the flags of `oarlock run` that concern parameter servers."""

    run_mode: str | None
    server_num: int | None
    trainer_num: int | None
    servers: str | None
    trainers: str | None

    def ask_for_servers(self) -> bool:
        given = [
            x for x, value in vars(self).items() if x != "run_mode" and value not in (None, "")
        ]
        if given and self.run_mode not in (None, "ps"):
            raise ArgumentError(
                f"--{given[0]} is for parameter servers, but --run_mode is {self.run_mode}. "
                "Drop one of the two, and unset its variable."
            )
        return bool(given) or self.run_mode == "ps"

    def place(
        self, hosts: HostFlags, job_id: str, nproc_per_node: int | None, devices: str | None
    ) -> tuple[HostLayout, LauncherRendezvous]:
        """Return this host's layout, and its rendezvous with the other hosts."""
        if len({nproc_per_node, self.trainer_num} - {None}) > 1:
            raise ArgumentError(
                f"--nproc_per_node is {nproc_per_node}, but --trainer_num is {self.trainer_num}. "
                "Both count this host's trainers, so give only one."
            )
        trainer_num = nproc_per_node if self.trainer_num is None else self.trainer_num
        all_servers = _endpoints(self.servers, "--servers")
        all_trainers = _endpoints(self.trainers, "--trainers")
        if listed := all_trainers + all_servers:
            _refuse_repeats(listed)
            hosts = hosts.among(listed)
        servers = _role_ports("server", self.server_num, all_servers, hosts.host)
        trainers = _role_ports("trainer", trainer_num, all_trainers, hosts.host)
        layout = HostLayout.with_servers(trainers.ports, servers.ports, devices)

        lists = _as_flag("servers", all_servers) + _as_flag("trainers", all_trainers)
        rendezvous = hosts.rendezvous(f"--job_id {job_id} --run_mode ps{lists}", needs_servers=True)
        if rendezvous.policy.most == 1 and not (servers.ports and trainers.ports):
            raise ArgumentError(
                "A job with parameter servers needs a server and a trainer. "
                "A count of 0 is for a job on several hosts, where others have those."
            )
        rendezvous.update_status(ranks=trainers.numbers, servers=servers.numbers)
        if listed:
            rendezvous.update_status(address=hosts.host)
        return layout, rendezvous


def _endpoints(text: str | None, flag: str) -> list[tuple[str, int]]:
    entries = (text or "").replace(",", " ").split()
    return [parse_endpoint(each, f"Each entry of {flag}") for each in entries]


def _refuse_repeats(endpoints: list[tuple[str, int]]) -> None:
    [(commonest, times)] = Counter(endpoints).most_common(1)
    if times > 1:
        raise ArgumentError(
            f"{network.endpoint(*commonest)} is listed {times} times. "
            "Each server and trainer needs a port of its own."
        )


def _role_ports(
    role: str, count: int | None, listed: list[tuple[str, int]], own: str | None
) -> _RolePorts:
    if not listed:
        return _RolePorts((0,) * (1 if count is None else count))
    here = {number: port for number, (address, port) in enumerate(listed) if address == own}
    if count not in (None, len(here)):
        raise ArgumentError(
            f"--{role}s lists {counted(len(here), role)} on {own}, but this host is told to start "
            f"{count}. Drop the count: the list is enough."
        )
    return _RolePorts(tuple(here.values()), tuple(here))


def _as_flag(name: str, listed: list[tuple[str, int]]) -> str:
    return f" --{name} {','.join(network.endpoint(*each) for each in listed)}" * bool(listed)
