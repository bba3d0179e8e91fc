"""Shuffled traffic is placed on a cluster. Each cost is shown over the planted placement's."""

import itertools
import json
import math
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table
from scipy.optimize import linear_sum_assignment, quadratic_assignment

from benchmarks.harness.jobs import BENCHMARKS, PADDLE_3
from oarlock.cluster import Cluster, place

#: Stages, replicas and the tensor axis; and the machines, their islands and those's devices.
CASES = [
    ((2, 2, 4), (2, 1, 8)),
    ((4, 4, 4), (8, 2, 4)),
    ((3, 5, 8), (15, 1, 8)),
    ((4, 8, 8), (32, 1, 8)),
    ((8, 32, 2), (64, 2, 4)),
    ((8, 16, 8), (128, 1, 8)),
    ((8, 32, 4), (128, 2, 4)),
    ((16, 32, 2), (128, 1, 8)),
]
#: Gigabytes along each axis; and GB/s between machines, between islands and within one.
VOLUMES, RATES = (3, 10, 100), (12.5, 50, 300)
SHUFFLES, SECONDS, TOLERANCE = 3, 5, 1.02


def traffic_on(mesh):
    ranks = np.arange(math.prod(mesh)).reshape(mesh)
    traffic = np.zeros((ranks.size, ranks.size))
    traffic[ranks[:-1], ranks[1:]] = traffic[ranks[1:], ranks[:-1]] = VOLUMES[0] * 1e9
    for axis in (1, 2):
        traffic[ranks, np.roll(ranks, -1, axis)] += VOLUMES[axis] * 1e9
    return traffic


def write_cluster(tree, file):
    """Every GPU has a link to its island's switch, to its machine's, and to the network's."""
    size, machines = math.prod(tree), [{"devices": [], "links": []} for _ in range(tree[0])]
    hubs = {}
    for id, position in enumerate(np.ndindex(*tree)):
        machine = machines[position[0]]
        machine["devices"].append(
            {"global_id": id, "local_id": id % (size // tree[0]), "type": "GPU"}
        )
        for level, rate in enumerate(RATES):
            if position[:level] not in hubs:
                hubs[position[:level]] = hub = size + len(hubs)
                machine["devices"].append({"global_id": hub, "local_id": hub, "type": "NIC"})
            machine["links"] += [
                {"source_global_id": source, "target_global_id": target, "bandwidth": rate}
                for source, target in itertools.permutations((id, hubs[position[:level]]))
            ]
    file.write_text(json.dumps({"machines": machines}))


def by_paddle(traffic, folder):
    (folder / "edges.json").write_text(json.dumps(np.argwhere(traffic).tolist()))
    command = [PADDLE_3, BENCHMARKS / "cluster/workers/paddle_mapper.py"]
    return json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)


def by_scipy(traffic, costs):
    starts = ({}, {"P0": "randomized", "rng": np.random.default_rng(0)})
    found = (quadratic_assignment(traffic, costs, options=each) for each in starts)
    return min(found, key=lambda each: each.fun).col_ind


def by_scotch(traffic, tree, costs, folder):
    """Scotch runs with strict balance, for quality. Ranks that still share a device are moved."""
    weights = ((traffic + traffic.T) / 1e9).astype(int)
    rows = [[f"{row[peer]} {peer}" for peer in np.flatnonzero(row)] for row in weights]
    lines = [0, f"{len(rows)} {sum(map(len, rows))}", "0 010"]
    lines += [f"{len(row)} {' '.join(row)}" for row in rows]
    steps = -np.diff([round(RATES[-1] / rate) for rate in RATES], append=0)
    levels = [f"{count} {step}" for count, step in zip(tree, steps, strict=True) if count > 1]
    (folder / "graph.grf").write_text("\n".join(map(str, lines)))
    (folder / "tree.tgt").write_text(f"tleaf {len(levels)} {' '.join(levels)}")
    command = ["scotch_gmap", "-b0", "-cq", "graph.grf", "tree.tgt", "found.map"]
    subprocess.run(command, cwd=folder, check=True)
    pairs = np.loadtxt(folder / "found.map", int, skiprows=1)
    return linear_sum_assignment(costs[pairs[pairs[:, 0].argsort(), 1]])[1]


def trial(mesh, tree, seed, folder):
    """Return our seconds, which include finding the routes, and each contestant's cost."""
    planted = traffic_on(mesh)
    order = np.random.default_rng(seed).permutation(ids := range(len(planted)))
    traffic, cluster = planted[np.ix_(order, order)], Cluster.from_file(folder / "cluster.json")
    start = time.perf_counter()
    ours = place(traffic, cluster)
    seconds, costs = time.perf_counter() - start, 1 / cluster.routes.bandwidths(ids)
    peers = (
        by_paddle(traffic, folder),
        by_scipy(traffic, costs),
        by_scotch(traffic, tree, costs, folder),
    )
    totals = [(traffic * costs[np.ix_(each, each)]).sum() for each in (ours, ids, *peers)]
    return seconds, *np.divide(totals, (planted * costs).sum())


def table():
    if not shutil.which("scotch_gmap"):
        return "Skipped: one peer is Scotch. Install it, as with `apt-get install scotch`."
    columns = "Mesh", "Cluster", "Time", "oarlock", "Rank order", "Paddle", "SciPy", "Scotch"
    shown = Table(*columns, "Targets", box=box.MARKDOWN)
    for mesh, tree in CASES:
        with tempfile.TemporaryDirectory() as folder:
            write_cluster(tree, Path(folder, "cluster.json"))
            trials = np.array([trial(mesh, tree, seed, Path(folder)) for seed in range(SHUFFLES)])
        seconds, *costs = np.median(trials, axis=0)
        bars = np.minimum(trials[:, 2:].min(axis=1), TOLERANCE) + 1e-9
        verdict = "met" if seconds < SECONDS and (trials[:, 1] <= bars).all() else "MISSED"
        shapes = ("x".join(map(str, each)) for each in (mesh, tree))
        shown.add_row(*shapes, f"{seconds:.2f} s", *(f"{x:.3f}" for x in costs), verdict)
    return shown
