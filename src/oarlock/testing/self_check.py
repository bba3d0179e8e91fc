"""The self-check trains a tiny model to show whether this installation works."""

import importlib
import platform
import subprocess
import sys
from collections.abc import Callable

import torch
import torch.distributed as c10d
from torch import nn

import oarlock
from oarlock.base import host
from oarlock.base.errors import OarlockError, UnavailableError
from oarlock.base.words import counted
from oarlock.testing.ranks import Ranks

_STEPS = 5


def run_check(say: Callable[[str], None]) -> bool:
    say(
        f"oarlock {oarlock.__version__}, PyTorch {torch.__version__}, "
        f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    )
    gpus = [torch.cuda.get_device_name(each) for each in range(torch.cuda.device_count())]
    say(f"Devices: {counted(host.available_cores(), 'CPU core')}, {', '.join(gpus) or 'no GPU'}")
    if not gpus and (listed := host.visible_gpus()):
        say(f"  {counted(len(listed), 'GPU')} are listed, but this build of PyTorch sees none.")
    lacks = _lacks(bool(gpus))
    say(f"Transports: {', '.join(f'{x} ({why})' if why else x for x, why in lacks.items())}")
    try:
        alone = _trained(1, None, say)
        backends = [x for x, why in lacks.items() if not why and (x != "nccl" or len(gpus) > 1)]
        wrong = [x for x in backends if not torch.allclose(_trained(2, x, say), alone, atol=1e-5)]
    except OarlockError as error:
        say(f"FAILED: {error}")
        return False
    say(f"FAILED: two ranks over {wrong[0]} got other weights than one." if wrong else "It works.")
    return not wrong


def check_installation() -> None:
    """Print the report of `oarlock check`, and raise if something is wrong.

    It runs that command, so a script that calls it needs no `__main__` guard.
    """
    done = subprocess.run(
        [sys.executable, "-m", "oarlock", "check"], capture_output=True, text=True
    )
    print(done.stdout, end="")
    if done.returncode:
        raise UnavailableError(f"oarlock check has failed.\n{done.stdout}{done.stderr}")


def _lacks(has_gpu: bool) -> dict[str, str]:
    """Return why each transport cannot be used, or an empty string if it can."""
    shm = "needs Linux" * (sys.platform != "linux")
    try:
        importlib.import_module("oarlock._native.shm")
    except ImportError:
        shm = shm or "its C core is missing: install oarlock again, with a C compiler"
    absent = "not in this build of PyTorch"
    return {
        "shm": shm,
        "gloo": absent * (not c10d.is_gloo_available()),
        "nccl": absent if not c10d.is_nccl_available() else "needs a GPU" * (not has_gpu),
    }


def _trained(size: int, backend: str | None, say: Callable[[str], None]) -> torch.Tensor:
    with Ranks(size, backend) as ranks:
        weights, used = ranks.run(_train)[0]
    say(f"Trained on {counted(size, 'rank')} over {used.lower()}.")
    return weights


def _train() -> tuple[torch.Tensor, str]:
    import oarlock.distributed as dist

    torch.manual_seed(0)
    device = dist.ParallelEnv().device
    model = dist.DataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in torch.randn(_STEPS, 8, 4).to(device):
        optimizer.zero_grad()
        model(rows.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu(), dist.get_backend()
