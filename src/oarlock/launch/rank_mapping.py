"""Reads Paddle's rank mapping: which device of which machine each rank is to have."""

import json
from pathlib import Path
from typing import Any

from oarlock.base.errors import ArgumentError, name_ranks


def devices_in(file: Path) -> list[int]:
    """Each rank's local id. The file has `mapping`'s result, or the list of its values."""
    try:
        content = json.loads(file.read_bytes())
        machines = list(content.values()) if isinstance(content, dict) else content
        if not isinstance(machines, list):
            raise ValueError("it must be a list of machines")
        in_use = list(filter(None, map(_ranks_of, machines, range(len(machines)))))
        if len(in_use) != 1:
            raise ValueError(f"it has ranks on {len(in_use)} machines, and oarlock run starts one")
        if absent := set(range(len(ranks := in_use[0]))) - ranks.keys():
            raise ValueError(f"it lacks {name_ranks(absent)}")
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise ArgumentError(f"Cannot use the rank mapping in {file}: {why}.") from None
    return [ranks[rank] for rank in range(len(ranks))]


def _ranks_of(machine: Any, number: int) -> dict[int, int]:
    if not isinstance(machine, dict) or not isinstance(ranks := machine.get("ranks"), dict):
        raise ValueError(f'[{number}] must have "ranks", as in {{"ranks": {{"0": [1], "1": [0]}}}}')
    for rank, ids in ranks.items():
        if not (
            rank.isdecimal() and isinstance(ids, list) and len(ids) == 1 and str(ids[0]).isdecimal()
        ):
            raise ValueError(f"[{number}].ranks.{rank} must be a rank with one device, as in [0]")
    return {int(rank): int(ids[0]) for rank, ids in ranks.items()}
