"""A step of Llama 3 8B on 8 emulated H100s is traced beside FSDP2's, both in bfloat16.

The collectives' bytes are exact. Times come from a roofline, and leave out communication. A fused
region is taken to read its inputs and write its results once. FSDP2 runs without `torch.compile`.
"""

import json
import subprocess
import sys

from rich import box
from rich.table import Table

from benchmarks.harness.jobs import ROOT

#: An H100 sustains these FLOPs in matmuls and in attention, and these bytes, in a second.
MATMULS, ATTENTION, MEMORY = 680e12, 450e12, 2.7e12
LEAST_SECONDS = 2e-6
BFLOAT16 = {"amp": {"enable": True, "dtype": "bfloat16"}}
STRATEGIES = {
    "FSDP2": "FSDP2",
    "ZeRO 3": BFLOAT16 | {"sharding": {"enable": True, "stage": 3}},
    "searched": BFLOAT16 | {"auto_mode": "full", "use_cache": False},
}
MOST_SHARE = 0.15


def seconds_of(kernel):
    if "attention" in kernel["name"]:
        return kernel["flops"] / 2 / ATTENTION  # Half of a causal mask's blocks are skipped.
    return kernel["flops"] / MATMULS or max(kernel["nbytes"] / MEMORY, LEAST_SECONDS)


def gigabytes(report, kind):
    return sum(x["nbytes"] for x in report["Collective"] if x["name"].startswith(kind)) / 1e9


def table():
    cases = [{"ranks": 8, "tokens": [8, 8192], "strategy": each} for each in STRATEGIES.values()]
    command = [sys.executable, ROOT / "tests/gpu/emulator/lone_rank.py", json.dumps(cases)]
    reports = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    columns = "Plan", "Computing", "Memory-bound", "Gathered", "All-to-all", "Summed", "Peak"
    shown = Table(*columns, "Planned peak", f"Target of {MOST_SHARE:.0%}", box=box.MARKDOWN)
    for name, report in zip(STRATEGIES, reports, strict=True):
        seconds = sum(map(seconds_of, report["Kernel"]))
        share = sum(seconds_of(each) for each in report["Kernel"] if not each["flops"]) / seconds
        peaks = report["peak"], report["planned_peak"]
        shown.add_row(
            name,
            f"{seconds * 1e3:.0f} ms",
            f"{share:.1%}",
            f"{gigabytes(report, 'allgather'):.1f} GB",
            f"{gigabytes(report, 'alltoall'):.1f} GB",
            f"{gigabytes(report, ('reduce_scatter', 'allreduce')):.1f} GB",
            *(f"{each / 2**30:.1f} GiB" if each else "" for each in peaks),
            "" if name == "FSDP2" else "met" if share <= MOST_SHARE else "MISSED",
        )
    return shown
