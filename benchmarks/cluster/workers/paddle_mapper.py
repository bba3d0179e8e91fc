"""This worker runs Paddle's mapper, which is given the ranks' graph in place of programs."""

import json
from pathlib import Path

from paddle.distributed.auto_parallel.static import mapper
from paddle.distributed.auto_parallel.static.cluster import Cluster, DeviceType

edges, graph, cluster = json.loads(Path("edges.json").read_text()), mapper.Graph(), Cluster()
for rank in range(size := 1 + max(map(max, edges))):
    graph.add_node(rank, resource_requirements={"device_type": DeviceType.GPU})
for source, target in edges:
    graph.add_edge(source, target, comm_requirements={"comm_volume": 1})
mapper.build_process_graph = lambda programs: graph
cluster.build_from_file("cluster.json")
machines = mapper.mapping({}, cluster)
devices = {
    rank: number * size // len(machines) + local_id
    for number, machine in machines.items()
    for rank, (local_id,) in machine["ranks"].items()
}
print(json.dumps([devices[rank] for rank in range(size)]))
