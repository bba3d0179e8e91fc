"""A plan is printed as a short table."""

import re
from collections import defaultdict
from typing import TYPE_CHECKING

from oarlock.base.sizes import format_size
from oarlock.base.words import in_ranges, printable
from oarlock.spmd.placement import GroupedShard, Placement

if TYPE_CHECKING:
    from oarlock.planner.plans import Plan

_MOST_ROWS = 40


def text_of(plan: "Plan") -> str:
    mesh = "x".join(map(str, plan.mesh))
    lines = [f"Mesh {mesh}: {plan.origin}.", "", *_aligned(parameter_rows(plan, _MOST_ROWS)), ""]
    if plan.stages > 1:
        stages = enumerate(layers_by_stage(plan)[:_MOST_ROWS])
        lines += [*(f"Stage {number}: {layers}" for number, layers in stages), ""]
    for each in plan.collectives:
        axis = f" on axis {each.axis}" * (len(plan.mesh) > 1)
        lines.append(f"{each.count} x {each.collective}{axis}, {format_size(each.nbytes)} in all")
    if plan.replicated_operators:
        lines.append(f"Replicated, having no sharding rule: {', '.join(plan.replicated_operators)}")
    if plan.step_seconds is not None:
        lines.append(f"Predicted step: {plan.step_seconds * 1e3:,.1f} ms")
    kinds = ", ".join(f"{kind} {format_size(x)}" for kind, x in plan.memory.items() if x)
    peak, limit = format_size(plan.peak_bytes), format_size(plan.memory_limit)
    lines.append(f"Predicted memory: {peak} of {limit} a rank ({kinds})")
    return "\n".join(map(printable, lines))


def parameter_rows(plan: "Plan", most: int) -> list[tuple[str, ...]]:
    """Return the heading and the rows. Numbered layers that are placed alike share a row."""
    alike = defaultdict(list)
    for key, each in plan.parameters.items():
        stored, updated = (", ".join(map(_in_words, x)) for x in each.parameter_sharding)
        pattern = re.sub(r"(?<![^.])\d{1,9}(?![^.])", "\n", printable(key))
        alike[pattern, str(each.shape), stored, updated].append(key)
    rows = [(printable(_joint_name(keys)), *rest) for (_, *rest), keys in alike.items()]
    more = [(f"and {len(rows) - most} more", "", "", "")] * (len(rows) > most)
    return [("Parameter", "Shape", "Stored", "Updated"), *rows[:most], *more]


def layers_by_stage(plan: "Plan") -> list[str]:
    held = defaultdict(list)
    for key, each in plan.parameters.items():
        held[each.stage].append(re.sub(r"((?<![^.])\d+)\..*|\.[^.]*$", r"\1", key))
    return [_in_short(held[stage]) for stage in range(plan.stages)]


def _in_short(layers: list[str]) -> str:
    """Abbreviate a list of layers.

    >>> _in_short(["wte", "h.0", "h.0", "h.1", "h.4"])
    'wte, h.{0,1,4}'
    """
    alike = defaultdict(list)
    for each in dict.fromkeys(layers):
        alike[re.sub(r"(?<![^.])\d{1,9}$", "\n", printable(each))].append(each)
    return ", ".join(map(_joint_name, alike.values()))


def _joint_name(keys: list[str]) -> str:
    """Write names that differ only in their numbers as one.

    >>> _joint_name(["h.0.w", "h.1.w", "h.2.w", "h.5.w"])
    'h.{0-2,5}.w'
    """
    parts = (set(column) for column in zip(*(key.split(".") for key in keys), strict=True))
    return ".".join(
        f"{{{in_ranges(map(int, x)).replace(' ', '')}}}" if len(x) > 1 else x.pop() for x in parts
    )


def _in_words(placement: Placement) -> str:
    if not isinstance(placement, GroupedShard):
        return "Replicate"
    return f"Shard({placement.dim})" + f" in {placement.groups} groups" * (placement.groups > 1)


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
