"""`save_group_sharded_model` saves a ZeRO model in Paddle's format."""

import contextlib
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from oarlock.base import durable
from oarlock.base.errors import ArgumentError
from oarlock.checkpoint.barrier import CheckpointBarrier
from oarlock.checkpoint.paddle import objects, pickles
from oarlock.comm import world
from oarlock.parallel.optimizer import ShardedOptimizer
from oarlock.parallel.zero.api import GroupSharded
from oarlock.tensor.gather import whole_value

_PROTOCOL = 4


def save_group_sharded_model(
    model: GroupSharded, output: str | os.PathLike[str], optimizer: ShardedOptimizer | None = None
) -> None:
    """Write the whole state of the plain model and optimizer, which `oarlock.load` reads.

    Every rank of the model calls it. The first gathers the state on its CPU, and writes
    `model.pdmodel` and `model.pdopt` into the folder `output`.
    """
    if not isinstance(model, GroupSharded) or not isinstance(optimizer, ShardedOptimizer | None):
        raise ArgumentError("Pass the model and optimizer that group_sharded_parallel returned.")
    folder, barrier = (
        durable.checked_path(output),
        CheckpointBarrier.of(world.group_of(model._ranks)),
    )
    assert barrier is not None

    def gathered(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        whole = whole_value(value.detach())
        return whole.cpu() if barrier.is_coordinator else None

    states = {"model.pdmodel": model, "model.pdopt": optimizer}
    wholes = {
        name: pickles.mapped(x.state_dict(), gathered)
        for name, x in states.items()
        if x is not None
    }
    barrier.confirm_calls(f"save to {folder}")
    barrier.run_on_coordinator(f"save to {folder}", lambda: _write(folder, wholes))


def _write(folder: Path, states: dict[str, Any]) -> None:
    if folder.is_file():
        raise ArgumentError("output must be a folder, and that is a file.")
    with contextlib.ExitStack() as drafts:  # Neither file is replaced before both are written.
        for name, state in states.items():
            file = drafts.enter_context(durable.replacing(folder / name))
            pickles.write(objects.to_content(state, _PROTOCOL), file, _PROTOCOL)
            durable.sync_file(file)
