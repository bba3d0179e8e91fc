"""A rank is bound to the CPUs near its GPU, within those that it may use."""

import os
import threading

import pytest

from oarlock.base import numa

GPU, ALLOWED = "0000:1b:00.0", sorted(os.sched_getaffinity(0))


def sysfs(root, node, cpus):
    files = {f"bus/pci/devices/{GPU}/numa_node": node, "devices/system/node/node1/cpulist": cpus}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("node", "cpus", "near"),
    [
        (1, f"{ALLOWED[0]},9000-9003", ALLOWED[:1]),
        (1, f"0-{ALLOWED[-1]}", ALLOWED),
        (1, "9000-9003", []),
        (1, "", []),
        (-1, "0-63", []),
    ],
)
def test_only_cpus_that_the_job_may_use_are_near(tmp_path, node, cpus, near):
    assert numa.cpus_near(GPU, sysfs(tmp_path, node, cpus)) == near
    assert numa.cpus_near("0000:ff:00.0", tmp_path) == []


@pytest.mark.skipif(len(ALLOWED) < 2, reason="It needs two CPUs.")
@pytest.mark.parametrize(("sharers", "is_bound"), [(1, True), (3, False)])
def test_every_thread_is_bound_unless_the_node_would_be_crowded(ranks, sharers, is_bound):
    def on_the_rank():
        before, done = sorted(os.sched_getaffinity(0)), threading.Event()
        (thread := threading.Thread(target=done.wait)).start()
        try:
            numa.bind(before[:1], sharers, ranks_on_host=len(before))
            return [sorted(os.sched_getaffinity(each)) for each in (0, thread.native_id)]
        finally:
            numa.bind(before, 1, 1)
            done.set()

    assert ranks(1).run(on_the_rank) == [[ALLOWED[:1] if is_bound else ALLOWED] * 2]
