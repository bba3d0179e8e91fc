"""On two hosts, a sum is timed against flat Gloo, and a placed pipeline against rank order.

The hosts are network namespaces, which takes root and iproute2.
"""

import os
import sys
from functools import partial

from benchmarks.harness.jobs import BENCHMARKS, RUN, Job
from benchmarks.harness.rotation import compare, take_turns
from tests.launch import namespaces

SIZE = 4


def on_own_cores(host):
    """Real hosts share no cores, and ranks that assume so would spin on each other's."""
    return "taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[host::2]))


def sum_over(link, rate):
    with namespaces.Network(2, rate) as network:
        flags = "--ips", ",".join(network.addresses), "--nproc_per_node", SIZE // 2
        command = *RUN, *flags, BENCHMARKS / "comm/workers/collectives.py"
        hosts = [[*network.inside(x), *on_own_cores(x), *command] for x in (0, 1)]
        with Job(hosts, SIZE, {}) as job:
            turns = {x: partial(job.time, 10, x, "all_reduce", 2**22) for x in ("oarlock", "gloo")}
            times = take_turns(turns, 15)
    return compare(
        f"all_reduce, 4 MiB, {link}", times["oarlock"], "flat Gloo", [times["gloo"]], 1.3
    )


def placed_pipeline():
    """The ranks alternate between the hosts."""
    with namespaces.Network(2, "200mbit") as network:
        variables = {"MASTER_ADDR": network.addresses[0], "MASTER_PORT": "29500"}
        variables |= {"WORLD_SIZE": str(SIZE), "LOCAL_WORLD_SIZE": str(SIZE // 2)}
        script = sys.executable, BENCHMARKS / "comm/workers/placed_pipeline.py"
        ranks = [
            [*network.inside(x % 2), "env", f"RANK={x}", f"LOCAL_RANK={x // 2}", *script]
            for x in range(SIZE)
        ]
        with Job(ranks, SIZE, variables) as job:
            times = take_turns({x: partial(job.time, 2, x) for x in ("placed", "rank order")}, 7)
    work = "2 stages of 2 replicas, 200 Mbit/s"
    return compare(work, times["placed"], "rank order", [times["rank order"]], 1)


def results():
    if not namespaces.is_possible():
        print("Skipped: network namespaces take root and iproute2.")
        return
    yield sum_over("link not limited", None)
    yield sum_over("1 Gbit/s", "1gbit")
    yield placed_pipeline()
