"""A plan's parameters are shown as a short table, in which numbered layers share a row."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from oarlock.base.words import in_ranges, printable
from oarlock.spmd.placement import GroupedShard, Placement
from oarlock.spmd.sharding import ParameterSharding


class PlannedParameter(Protocol):
    @property
    def shape(self) -> list[int]: ...
    @property
    def stage(self) -> int: ...
    @property
    def parameter_sharding(self) -> ParameterSharding: ...


def parameter_rows(parameters: Mapping[str, PlannedParameter], most: int) -> list[tuple[str, ...]]:
    """Return the heading and the rows. Numbered layers that are placed alike share a row."""
    alike = defaultdict(list)
    for key, each in parameters.items():
        stored, updated = (", ".join(map(_in_words, x)) for x in each.parameter_sharding)
        pattern = re.sub(r"(?<![^.])\d{1,9}(?![^.])", "\n", printable(key))
        alike[pattern, str(each.shape), stored, updated].append(key)
    rows = [(printable(_joint_name(keys)), *rest) for (_, *rest), keys in alike.items()]
    more = [(f"and {len(rows) - most} more", "", "", "")] * (len(rows) > most)
    return [("Parameter", "Shape", "Stored", "Updated"), *rows[:most], *more]


def layers_by_stage(parameters: Mapping[str, PlannedParameter], stages: int) -> list[str]:
    held = defaultdict(list)
    for key, each in parameters.items():
        held[each.stage].append(re.sub(r"((?<![^.])\d+)\..*|\.[^.]*$", r"\1", key))
    return [_in_short(held[stage]) for stage in range(stages)]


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


def aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
