"""This module translates the variables of Slurm and MPI into those that `torchrun` would set."""

import os
import re
import zlib

from oarlock.base.network import LOOPBACK

#: These ports lie below those that Linux hands out by itself.
_PORTS = range(15_000, 30_000)
#: A Slurm step from this number on is a batch script or an interactive shell, not a job of ranks.
_FIRST_SPECIAL_STEP = 2**31
_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = [f"OMPI_COMM_WORLD_{each}" for each in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
_MPICH = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]


def translated() -> dict[str, str]:
    """Return `torchrun`'s variables, or none if neither Slurm nor MPI has started this process.

    `mpirun` may run inside a Slurm allocation, so MPI comes first.
    """
    for names in (_OPEN_MPI, _MPICH):
        if names[2] in os.environ or (names is _OPEN_MPI and names[0] in os.environ):
            return _from_mpi(names)
    return _from_slurm() if _is_under_srun() else {}


def _from_mpi(names: list[str]) -> dict[str, str]:
    found = {ours: os.environ.get(theirs, "") for ours, theirs in zip(_NAMES, names, strict=True)}
    if found["LOCAL_WORLD_SIZE"] == found["WORLD_SIZE"]:
        found["MASTER_ADDR"] = LOOPBACK
    return found | {"MASTER_PORT": _port(_first("PMIX_NAMESPACE") or str(os.getppid()))}


def _is_under_srun() -> bool:
    if (step := _first("SLURM_STEP_ID")).isdecimal():
        return int(step) < _FIRST_SPECIAL_STEP
    return "SLURM_PROCID" in os.environ and _first("ENVIRONMENT") != "BATCH"


def _from_slurm() -> dict[str, str]:
    hosts = _first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    is_one_host = _first("SLURM_STEP_NUM_NODES", "SLURM_NNODES") == "1"
    return {
        "RANK": _first("SLURM_PROCID"),
        "WORLD_SIZE": _first("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        "LOCAL_RANK": _first("SLURM_LOCALID"),
        "LOCAL_WORLD_SIZE": tasks_on(
            int(_first("SLURM_NODEID") or 0), _first("SLURM_STEP_TASKS_PER_NODE")
        ),
        "MASTER_ADDR": LOOPBACK if is_one_host else first_host(hosts),
        "MASTER_PORT": _port(f"{_first('SLURM_JOB_ID')}.{_first('SLURM_STEP_ID')}"),
    }


def first_host(hosts: str) -> str:
    """
    >>> first_host("gpu[07-09,12],cpu1"), first_host("r[1-2]n[3,5]"), first_host("a,b")
    ('gpu07', 'r1n3', 'a')
    """
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).partition(",")[0]


def tasks_on(node: int, counts: str) -> str:
    """
    >>> [tasks_on(node, "8(x2),3") for node in range(4)]
    ['8', '8', '3', '']
    """
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    by_node = [count for count, times in runs for _ in range(int(times or 1))]
    return "".join(by_node[node : node + 1])


def _first(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _port(job: str) -> str:
    return str(_PORTS[zlib.crc32(job.encode()) % len(_PORTS)])
