"""`load_state_dict`."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oarlock.base import durable
from oarlock.base.errors import ArgumentError, CheckpointError
from oarlock.base.words import listed
from oarlock.checkpoint import background
from oarlock.checkpoint.commit import reading
from oarlock.checkpoint.sources import open_source
from oarlock.checkpoint.sources.source import Source
from oarlock.checkpoint.state import generators
from oarlock.checkpoint.state.restore import Restoration
from oarlock.checkpoint.team import Team
from oarlock.comm.group import Group
from oarlock.tensor import aliases

_MOST_KEYS_IN_A_WARNING = 10


def load_state_dict(
    state_dict: Any,
    path: str | os.PathLike[str],
    process_group: Group | None = None,
    coordinator_rank: int = 0,
    unique_id: int | None = None,
    offload: bool = False,
    mw_name_compatibility: bool = True,
    aoa_config: None = None,
    safetensors: bool = False,
    worker_groups: object = None,
    comm_method: str = "broadcast",
    *,
    strict: bool = True,
    random_state: bool = True,
) -> None:
    """Fills `state_dict` in place from a checkpoint of any number of ranks. Every rank calls it.

    Tensors are overwritten, live objects load their state, and plain values are replaced. `None` or
    an empty dict takes whatever was saved in its place. Keys that only the checkpoint has are left.

    Args:
        path: A folder of `save_state_dict`'s, of Paddle's, or of Hugging Face's safetensors.
        unique_id: Which of the saves in a folder of Paddle's; by default the last.
        strict: Refuse a checkpoint that lacks a key. Otherwise that key is skipped, with a warning.
        random_state: Also put the random generators back as they were.
        offload, mw_name_compatibility, safetensors, worker_groups, comm_method: No effect: each
            rank reads what it needs straight from the files.
    """
    if aoa_config is not None:
        raise ArgumentError("aoa_config is not supported. Pass the tensors under their saved keys.")
    folder, team = durable.checked_path(path), Team.of(process_group, coordinator_rank)
    if team is not None:
        with reading(folder):
            source = agreed_source(folder, lambda: open_source(folder, unique_id), team)
            load(state_dict, folder, source, team, strict, random_state)


def load(
    state: Any,
    folder: Path,
    source: Source,
    team: Team,
    strict: bool,
    random_state: bool,
    is_resuming: bool = False,
) -> None:
    doing = f"load {folder}"
    matched: list[Restoration] = []

    def match() -> None:
        matched.append(Restoration(state, source, team.position, team.size))
        matched[0].check(strict)
        if is_resuming and strict and (unused := matched[0].unused):
            # Its later saves would replace the only checkpoints that have these.
            raise CheckpointError(
                f"The model has no place for {listed(unused, _MOST_KEYS_IN_A_WARNING)}. Nothing "
                "has been changed. If that is meant, pass strict=False."
            )

    team.each(doing, match)
    (restoration,) = matched
    team.each(doing, restoration.fill)
    team.each(doing, lambda: restoration.apply() and None)
    aliases.after_write(restoration.tensors)
    if random_state:
        # One saver cannot show which generators the script keeps in step, but the loaders can.
        compared = team.each(doing, generators.capture) if len(source.random) == 1 else None
        saved = source.random
        team.each(doing, lambda: generators.restore(saved, team.position, compared or saved))
    if lacking := restoration.missing + restoration.skipped:
        keys = listed(lacking, _MOST_KEYS_IN_A_WARNING)
        warnings.warn(f"{folder} lacks {keys}: left unchanged.", stacklevel=3)
    if restoration.unused and strict:
        keys = listed(restoration.unused, _MOST_KEYS_IN_A_WARNING)
        warnings.warn(f"{folder} has {keys}, for which the model has no place.", stacklevel=3)
    if restoration.saved.ambiguous and team.coordinates:
        warnings.warn(
            f"{listed(restoration.saved.ambiguous, _MOST_KEYS_IN_A_WARNING)} differed between the "
            f"{len(source.random)} ranks that saved {folder}. All now get the first rank's.",
            stacklevel=3,
        )


def agreed_source(folder: Path, opened: Callable[[], Source], team: Team) -> Source:
    sources: list[Source] = []

    def identify() -> str:
        background.clear_async_save_task_queue()
        sources.append(opened())
        return sources[0].id

    if len(set(team.each(f"load {folder}", identify))) > 1:
        raise CheckpointError(
            f"The ranks see different checkpoints at {folder}. All must name one folder, on a file "
            "system that their hosts share, and nothing may be saving into it."
        )
    return sources[0]
