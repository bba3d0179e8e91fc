"""Predicted step times are compared with published runs.

Whatever a run does not state is left to the search.
"""

import json
import os
import statistics
from pathlib import Path

import torch
import transformers as hf
from rich import box
from rich.table import Table

from oarlock.cluster import Cluster
from oarlock.planner import plan

RUNS = Path(os.environ.get("PUBLISHED_RUNS", Path(__file__).parents[3] / "shared/data"))
RUNS /= "published-runs.json"
TARGET = 0.10
RECOMPUTE = {"attention": "selective"}
ZERO = {"FULL_SHARD": 3, "SHARD_GRAD_OP": 2}


def measured_runs():
    content = json.loads(RUNS.read_bytes())
    runs = (each for each in content["runs"] if content["sets"][each["set"]]["measured"])
    return [each | {"hardware": content["hardware"][each["hardware"]]} for each in runs]


def seconds_of(run):
    """Compute a run's step time by the formulas in the file's notes."""
    model, config, result = run["model"], run["config"], run["result"]
    tokens = config["global_batch"] * model["seq"]
    if "tflops_per_gpu" not in result:
        return result.get("step_seconds") or tokens / result["tokens_per_s"]
    hidden, layers = model["hidden"], model["layers"]
    factor = 6 + model["seq"] / hidden + model["vocab"] / (2 * layers * hidden)
    flops = 12 * tokens * layers * hidden**2 * factor
    return flops / (config["gpus"] * result["tflops_per_gpu"] * 1e12)


def model_of(run):
    sizes = run["model"]
    config = hf.GPT2Config(
        vocab_size=sizes["vocab"],
        n_positions=sizes["seq"],
        n_embd=sizes["hidden"],
        n_layer=sizes["layers"],
        n_head=sizes["heads"],
        n_inner=sizes.get("ffn"),
        use_cache=False,
    )
    with torch.device("meta"):
        return hf.GPT2LMHeadModel(config)


def cluster_of(run):
    hardware = run["hardware"]
    device = f"{hardware['gpu']}-{hardware.get('memory_gb', 80)}GB"
    return Cluster.uniform(run["config"]["gpus"] // 8, 8, device)


def constraints_of(run):
    config = run["config"]
    constraints = {name: config.get(name) for name in ("micro_batch", "virtual_stages")}
    return constraints | {
        "tp": config.get("tp", 1),
        "pp": config.get("pp", 1),
        "zero": ZERO.get(config.get("sharding")),
        "recompute": RECOMPUTE.get(config.get("recompute"), config.get("recompute")),
    }


def predicted(run):
    given = model_of(run), cluster_of(run), run["config"]["global_batch"], run["model"]["seq"]
    return plan(*given, **constraints_of(run))


def table():
    if not RUNS.exists():
        return f"Skipped: there is no {RUNS}. PUBLISHED_RUNS names its folder."
    hf.logging.set_verbosity_error()
    sets = {}
    for run in measured_runs():
        found = predicted(run)
        sets.setdefault(run["set"], []).append((found.step_seconds / seconds_of(run) - 1, found))
    columns = "Set", "Runs", "Mean error", "Bias", "Worst", "Said to fit", "Target"
    shown = Table(*columns, box=box.MARKDOWN)
    for name, outcomes in sets.items():
        errors, plans = zip(*outcomes, strict=True)
        mean = statistics.mean(map(abs, errors))
        figures = f"{mean:.1%}", f"{statistics.mean(errors):+.1%}", f"{max(errors, key=abs):+.0%}"
        verdict = f"{TARGET:.0%}: {'met' if mean < TARGET else 'MISSED'}"
        shown.add_row(name, str(len(errors)), *figures, str(sum(x.fits for x in plans)), verdict)
    return shown
