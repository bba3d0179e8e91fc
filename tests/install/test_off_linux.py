"""Builds and runs the package while Python claims to be on another system."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = """
import runpy, sys, setuptools.command.build_ext, sysconfig

sysconfig.get_config_vars()
sys.platform = sys.argv.pop(1)
runpy.run_path("setup.py")
"""
# Libraries are imported first, as they would look for their own builds for macOS.
AS_ON_MACOS = """
import mmap, os, socket, sys
import psutil

if "RANK" in os.environ:
    import torch._dynamo

sys.platform = "darwin"
del os.memfd_create, os.pidfd_open, os.posix_fadvise, os.posix_fallocate, os.sched_getaffinity
del mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK, socket.TCP_KEEPIDLE, socket.TCP_USER_TIMEOUT
"""
LAUNCH = f"""{AS_ON_MACOS}
from oarlock.cli import main

main()
"""
TRAIN = f"""{AS_ON_MACOS}
import oarlock.distributed as dist

print(dist.init_parallel_env().backend)
model = dist.DataParallel(layer := torch.nn.Linear(1, 1))
model(torch.tensor([1.0 + dist.get_rank()])).backward()
dist.save_state_dict({{"gradient": layer.weight.grad}}, "saved")
dist.load_state_dict(loaded := {{"gradient": torch.zeros(1, 1)}}, "saved")
print(loaded["gradient"].item())
try:
    dist.new_group(backend="shm")
except RuntimeError as error:
    print(error)
"""


def python(*arguments, folder, **variables):
    command, env = [sys.executable, *map(str, arguments)], os.environ | variables
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=100)


def build(platform, into):
    folders = "--build-base", into / "build", "--build-lib", into / "lib"
    return python("-c", BUILD, platform, "build", *folders, folder=ROOT)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, every test shows this")
def test_on_macos_it_builds_without_the_transport_and_trains_over_gloo(tmp_path, no_gpus):
    built = build("darwin", tmp_path)
    assert built.returncode == 0, built.stderr
    extensions = {each.name.partition(".")[0] for each in tmp_path.glob("lib/oarlock/_native/*.so")}
    assert extensions == set(os.listdir(ROOT / "src/oarlock/_native/csrc")) - {"shm"}

    (tmp_path / "train.py").write_text(TRAIN)
    variables = {"PYTHONPATH": str(tmp_path / "lib"), "GLOO_SOCKET_IFNAME": "lo"}
    command = "-c", LAUNCH, "run", "--nproc_per_node", 2, "train.py"
    done = python(*command, folder=tmp_path, **variables)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["GLOO", "1.5", "The shm backend needs Linux. Use gloo."]


def test_on_windows_the_build_points_to_wsl(tmp_path):
    built = build("win32", tmp_path)
    assert (built.returncode, "install it in WSL" in built.stderr) == (1, True), built.stderr
