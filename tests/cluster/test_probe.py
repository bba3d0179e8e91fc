"""The probe measures a job's ranks."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as c10d
from torch import nn

from oarlock.cluster import Cluster, DeviceType, LinkType, nvml, probe
from oarlock.planner import plan


@pytest.mark.jobs
def test_the_probe_writes_a_file_that_the_planner_takes(tmp_path, no_gpus):
    launcher = [sys.executable, "-m", "oarlock", "run", "--nproc_per_node", "3"]
    probe = ["-m", "oarlock", "cluster", "probe", "--out", "here.json"]
    subprocess.run([*launcher, *probe], cwd=tmp_path, check=True, timeout=100)
    cluster = Cluster.from_file(tmp_path / "here.json")
    devices = cluster.get_all_devices()
    assert [(x.global_id, x.type, x.measured) for x in devices] == [
        (rank, DeviceType.CPU, True) for rank in range(3)
    ]
    assert all(x.memory > 0 and x.sp_gflops > 0 and x.memory_bandwidth > 0 for x in devices)
    assert all(each.latency > 0 for each in cluster.route(0, 2))
    assert sorted(plan(nn.Linear(8, 8), tmp_path / "here.json", 6).ranks) == [0, 1, 2]


@pytest.mark.quick_with(backend="gloo")
def test_the_probe_leaves_no_group_behind(ranks, backend):
    def on_each_rank():
        before = len(c10d.distributed_c10d._world.pg_map)
        with mock.patch.object(probe, "hosts", return_value=[[0, 1], [2]]):
            cluster = probe.measure(torch.device("cpu"), repeats=1).cluster
        return len(cluster.machines), len(c10d.distributed_c10d._world.pg_map) - before

    assert ranks(3, backend).run(on_each_rank) == [(2, 0)] * 3


class FakeNvml:
    """GPU "a" has two links to "b", one that is down, and no fourth."""

    NVML_NVLINK_MAX_LINKS, NVML_NVLINK_DEVICE_TYPE_SWITCH = 4, 2
    NVMLError = LookupError

    def __getattr__(self, name):
        return {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetHandleByUUID": {"GPU-a": "a", "GPU-b": "b"}.__getitem__,
            "nvmlDeviceGetPciInfo": lambda gpu: SimpleNamespace(busId=gpu),
            "nvmlDeviceGetNvLinkState": lambda gpu, link: {"a": [1, 0, 1], "b": []}[gpu][link],
            "nvmlDeviceGetNvLinkRemoteDeviceType": lambda gpu, link: 0,
            "nvmlDeviceGetNvLinkRemotePciInfo": lambda gpu, link: SimpleNamespace(busId="b"),
        }[name]


def test_nvlinks_become_direct_links():
    cluster = Cluster.parse("2xV100")
    gpus = [nvml.read(FakeNvml(), uuid) for uuid in ("GPU-a", "GPU-b")]
    nvml.add_links(dict(zip(cluster.get_all_devices(), gpus, strict=True)))
    link = cluster.machines[0].get_link(0, 1)
    assert (link.type, link.bandwidth) == (LinkType.NVL, 35)
    assert cluster.machines[0].get_link(1, 0) is None
    assert nvml.read(FakeNvml(), "MIG-c") is None
