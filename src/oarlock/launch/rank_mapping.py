"""Paddle's rank mapping file gives each rank a device on one of the machines."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from oarlock.base.errors import ArgumentError
from oarlock.base.words import name_ranks


class MappedMachine(NamedTuple):
    """This is one machine's entry in a rank mapping."""

    hostname: str | None
    addr: str | None
    #: This maps each rank to the local id of its device, in rank order.
    devices: dict[int, int]


def machines_in(file: Path) -> list[MappedMachine]:
    """Read the machines that have ranks.

    The file holds `mapping`'s result, or a list of its values.
    """
    try:
        content = json.loads(file.read_bytes())
        entries = list(content.values()) if isinstance(content, dict) else content
        if not isinstance(entries, list):
            raise ValueError("it must be a list of machines")
        machines = [
            MappedMachine(entry.get("hostname"), entry.get("addr"), dict(sorted(devices.items())))
            for number, entry in enumerate(entries)
            if (devices := _ranks_of(entry, number))
        ]
        ranks = [rank for each in machines for rank in each.devices]
        if absent := set(range(len(ranks) or 1)) - set(ranks):
            raise ValueError(f"it lacks {name_ranks(absent)}")
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise ArgumentError(f"Cannot use the rank mapping in {file}: {why}.") from None
    return machines


def _ranks_of(machine: Any, number: int) -> dict[int, int]:
    if not isinstance(machine, dict) or not isinstance(ranks := machine.get("ranks"), dict):
        raise ValueError(f'[{number}] must have "ranks", as in {{"ranks": {{"0": [1], "1": [0]}}}}')
    for rank, ids in ranks.items():
        if not (
            rank.isdecimal() and isinstance(ids, list) and len(ids) == 1 and str(ids[0]).isdecimal()
        ):
            raise ValueError(f"[{number}].ranks.{rank} must be a rank with one device, as in [0]")
    return {int(rank): int(ids[0]) for rank, ids in ranks.items()}
