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
from oarlock.checkpoint.barrier import CheckpointBarrier
from oarlock.checkpoint.commit import reading
from oarlock.checkpoint.readers import open_reader
from oarlock.checkpoint.readers.reader import CheckpointReader
from oarlock.checkpoint.state import generators
from oarlock.checkpoint.state.load_plan import LoadPlan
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
    folder, barrier = (
        durable.checked_path(path),
        CheckpointBarrier.of(process_group, coordinator_rank),
    )
    if barrier is not None:
        with reading(folder):
            reader = agreed_reader(folder, lambda: open_reader(folder, unique_id), barrier)
            load(state_dict, folder, reader, barrier, strict, random_state)


def load(
    state: Any,
    folder: Path,
    reader: CheckpointReader,
    barrier: CheckpointBarrier,
    strict: bool,
    random_state: bool,
    is_resuming: bool = False,
) -> None:
    doing = f"load {folder}"
    matched: list[LoadPlan] = []

    def match() -> None:
        matched.append(LoadPlan(state, reader, barrier.position, barrier.size))
        matched[0].check(strict)
        if is_resuming and strict and (unused := matched[0].unused):
            # Its later saves would replace the only checkpoints that have these.
            raise CheckpointError(
                f"The model has no place for {listed(unused, _MOST_KEYS_IN_A_WARNING)}. Nothing "
                "has been changed. If that is meant, pass strict=False."
            )

    barrier.run(doing, match)
    (plan,) = matched
    barrier.run(doing, plan.fill)
    barrier.run(doing, lambda: plan.apply() and None)
    aliases.after_write(plan.tensors)
    if random_state:
        # One saver cannot show which generators the script keeps in step, but the loaders can.
        compared = barrier.run(doing, generators.capture) if len(reader.random) == 1 else None
        saved = reader.random
        barrier.run(doing, lambda: generators.restore(saved, barrier.position, compared or saved))
    if lacking := plan.missing + plan.skipped:
        keys = listed(lacking, _MOST_KEYS_IN_A_WARNING)
        warnings.warn(f"{folder} lacks {keys}: left unchanged.", stacklevel=3)
    if plan.unused and strict:
        keys = listed(plan.unused, _MOST_KEYS_IN_A_WARNING)
        warnings.warn(f"{folder} has {keys}, for which the model has no place.", stacklevel=3)
    if plan.saved.ambiguous and barrier.is_coordinator:
        warnings.warn(
            f"{listed(plan.saved.ambiguous, _MOST_KEYS_IN_A_WARNING)} differed between the "
            f"{len(reader.random)} ranks that saved {folder}. All now get the first rank's.",
            stacklevel=3,
        )


def agreed_reader(
    folder: Path, opened: Callable[[], CheckpointReader], barrier: CheckpointBarrier
) -> CheckpointReader:
    readers: list[CheckpointReader] = []

    def identify() -> str:
        background.clear_async_save_task_queue()
        readers.append(opened())
        return readers[0].id

    if len(set(barrier.run(f"load {folder}", identify))) > 1:
        raise CheckpointError(
            f"The ranks see different checkpoints at {folder}. All must name one folder, on a file "
            "system that their hosts share, and nothing may be saving into it."
        )
    return readers[0]
