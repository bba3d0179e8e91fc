"""A study in figures and words: for the terminal, for JSON and for the page."""

import json
from typing import Any

from oarlock.base.sizes import format_size
from oarlock.planner.cost.prediction import Prediction
from oarlock.planner.offline.study import Study

_MOST_SHOWN = 6
_CHOICES = {
    "dp": "dp",
    "tp": "tp",
    "pp": "pp",
    "virtual_stages": "Virtual",
    "micro_batch": "Micro-batch",
    "zero": "ZeRO",
    "recompute": "Recompute",
}
COLUMNS = (*_CHOICES.values(), "Step", "Tokens/s", "Use", "Memory", "Why not")


def figures(study: Study, found: Prediction) -> dict[str, Any]:
    chosen, kernels, rows = found.choices, found.hardware.kernels, found.workload.rows
    peak = (kernels.flops if study.dtype == "float32" else kernels.half_flops) * kernels.peak
    return {
        "step_seconds": found.seconds,
        "tokens_per_second": study.tokens and study.tokens / found.seconds,
        "rows_per_second": rows / found.seconds,
        "utilisation": found.workload.flops / (found.seconds * found.hardware.size * peak),
        "peak_bytes": found.peak_bytes,
        "memory_limit": study.limit,
        "fits": found.needs <= study.limit,
        "ranks": found.hardware.size,
        "dp": chosen.dp,
        "tp": chosen.tp,
        "pp": chosen.stages,
        "micro_batch": -(-rows // (chosen.micro_batches * chosen.dp)),
        "micro_batches": chosen.micro_batches,
        "virtual_stages": chosen.virtual_stages,
        "zero": chosen.zero,
        "recompute": chosen.recompute,
        "schedule": chosen.schedule,
        "dtype": study.dtype,
    }


def as_json(study: Study) -> str:
    best = study.best
    memory = max(best.memory, key=lambda each: sum(each.values()))
    more = {"memory": memory, "seconds": best.spent, "notes": study.notes}
    return json.dumps(figures(study, best) | more, indent=2)


def heading(study: Study) -> str:
    parameters = sum(each.numel() for each in study.example.model.parameters())
    size = f"{parameters / 1e9:.3g}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
    batch = f"{study.tokens:,} tokens" if study.tokens else f"{study.best.workload.rows:,} rows"
    cluster = study.best.hardware.cluster
    return f"{study.example.name}, {size} parameters, {batch} a step in {study.dtype}, on {cluster}"


def table(study: Study) -> list[tuple[str, ...]]:
    """The best few, under `COLUMNS`."""
    rows = []
    for found in study.ranked[:_MOST_SHOWN]:
        each = figures(study, found)
        rate = f"{each['tokens_per_second']:,.0f}" if study.tokens else ""
        speed = duration(found.seconds), rate, f"{each['utilisation']:.0%}"
        rest = format_size(found.peak_bytes), _why_not(study, found)
        rows.append((*(str(each[name]) for name in _CHOICES), *speed, *rest))
    return rows


def verdict(study: Study) -> str:
    best, limit = study.best, format_size(study.limit)
    spent = ", ".join(
        f"{kind} {x / best.seconds:.0%}" for kind, x in best.spent.items() if x > best.seconds / 200
    )
    if best.needs > study.limit:
        return f"It does not fit: with 5% to spare it needs {format_size(best.needs)} of {limit}."
    return f"It fits, in {format_size(best.peak_bytes)} of {limit}. Its time: {spent}."


def strategy_for(study: Study, file: str) -> str:
    """The settings under which the prediction holds."""
    settings: dict[str, Any] = {"plan": file}
    if study.dtype != "float32":
        settings["amp"] = {"enable": True, "dtype": study.dtype}
    if study.best.workload.fuses:
        settings["fused_passes"] = True
    return f"Strategy({settings!r})"


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _why_not(study: Study, found: Prediction) -> str:
    if found.needs > study.limit:
        return "does not fit"
    if found is study.best:
        return ""
    excess = {kind: each - study.best.spent[kind] for kind, each in found.spent.items()}
    kind = max(excess, key=excess.__getitem__)
    return f"{duration(excess[kind])} more {kind}"
