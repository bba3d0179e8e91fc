"""Paddle's mapper chooses each rank's device, given each rank's program and a cluster."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from torch import fx

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.base.words import name_ranks
from oarlock.cluster.cluster import Cluster
from oarlock.cluster.parts import DeviceType
from oarlock.cluster.placement.place import is_occupied, place
from oarlock.cluster.volumes import message_of, sent_by
from oarlock.graph.program import Program, meta_of

if TYPE_CHECKING:
    import networkx as nx

GroupTable: TypeAlias = Mapping[int, Sequence[int]] | None
"""A group table maps a mesh axis to the ranks to use in place of those that the program names."""
ProgramSource: TypeAlias = Program | Sequence[Any]
"""This is a rank's program, or a pair of the program and its group table."""
Programs: TypeAlias = Mapping[int, ProgramSource] | Sequence[ProgramSource]
Volumes: TypeAlias = dict[int, dict[str, int]]


def analyze_comm_requirements_from_op(
    op: fx.Node, rank: int, g_process_group_map: GroupTable = None
) -> Volumes:
    """Return what `rank` sends in this operator in a step, as `{peer: {"comm_volume": bytes}}`."""
    if (message := message_of(op)) is None:
        return {}
    resharding = meta_of(op).resharding
    if group := (g_process_group_map or {}).get(resharding.axis if resharding else -1):
        message = message._replace(ranks=tuple(group))
    return {peer: {"comm_volume": nbytes} for peer, nbytes in sent_by(message, rank).items()}


def analyze_requirements_for_program(
    src_info: ProgramSource, rank: int
) -> tuple[dict[str, Any], Volumes]:
    """Return the `device_type` and `memory` that the rank needs, and what its operators send."""
    program, table = src_info if isinstance(src_info, list | tuple) else (src_info, None)
    if not isinstance(program, Program):
        raise ArgumentTypeError(
            f"Expected a program from dist_main_program(), not a {type(program).__name__}."
        )
    sent = Counter[int]()
    for op in program.calls():
        for peer, each in analyze_comm_requirements_from_op(op, rank, table).items():
            sent[peer] += each["comm_volume"]
    kind = DeviceType.CPU if program.device_type == "cpu" else DeviceType.GPU
    needs = {"device_type": kind, "memory": program.peak_bytes}
    return needs, {peer: {"comm_volume": nbytes} for peer, nbytes in sent.items()}


def build_process_graph(distributed_program: Programs) -> "nx.DiGraph[int]":
    """Return a graph of ranks with `resource_requirements`, and edges with `comm_requirements`."""
    is_mapping = isinstance(distributed_program, Mapping)
    programs = dict(distributed_program if is_mapping else enumerate(distributed_program))  # type: ignore[arg-type]
    graph = _new_graph()
    for rank, source in programs.items():
        needs, volumes = analyze_requirements_for_program(source, rank)
        graph.add_node(rank, resource_requirements=needs)
        graph.add_edges_from((rank, peer, {"comm_requirements": x}) for peer, x in volumes.items())
    if absent := graph.nodes - programs.keys():
        raise ArgumentError(f"The programs send to {name_ranks(absent)}, with no program here.")
    return graph


def build_cluster_graph(cluster: Cluster) -> "nx.DiGraph[int]":
    """Return a graph of global ids with `device` and `occupied`, and edges with their `link`."""
    graph = _new_graph()
    for id, device in cluster.devices.items():
        graph.add_node(id, device=device, occupied=is_occupied(device))
    graph.add_edges_from((*ends, {"link": link}) for ends, link in cluster.links.items())
    return graph


def mapping(distributed_program: Programs, cluster: Cluster) -> dict[int, dict[str, Any]]:
    """Place the ranks, and describe each machine that is used.

    The result is `{machine id: {"hostname", "addr", "port", "ranks": {rank: [local id]}}}`. A CPU
    job's programs are placed on the cluster's accelerators if it lists too few CPUs, so that a dry
    run on CPUs can be mapped.
    """
    graph = build_process_graph(distributed_program)
    ranks = sorted(graph)
    traffic, row = np.zeros((len(ranks), len(ranks))), {x: i for i, x in enumerate(ranks)}
    for source, target, volume in graph.edges(data="comm_requirements"):
        traffic[row[source], row[target]] = volume["comm_volume"]
    needs = [graph.nodes[rank]["resource_requirements"] for rank in ranks]
    on_cpus = [each for each in needs if each["device_type"] is DeviceType.CPU]
    for each in on_cpus if len(on_cpus) > len(cluster.get_all_devices("CPU")) else ():
        del each["device_type"]
    return by_machine(dict(zip(ranks, place(traffic, cluster, needs), strict=True)), cluster)


def _new_graph() -> "nx.DiGraph[int]":
    import networkx as nx  # late: every `to_static` would wait for it

    return nx.DiGraph()


def by_machine(devices: Mapping[int, int], cluster: Cluster) -> dict[int, dict[str, Any]]:
    result: dict[int, dict[str, Any]] = {}
    for rank, id in devices.items():
        machine = (device := cluster.devices[id]).machine
        address = {"hostname": machine.hostname, "addr": machine.addr, "port": machine.port}
        result.setdefault(machine.id, address | {"ranks": {}})["ranks"][rank] = [device.local_id]
    return dict(sorted(result.items()))
