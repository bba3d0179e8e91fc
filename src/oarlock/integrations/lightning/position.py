"""A Trainer's checkpoint also says where its loaders and random generators stood.

Lightning could save a loader's state itself. But it would resume after an epoch's last batch with
an empty epoch, forget the state if `configure_optimizers` has counted the batches, and refuse the
checkpoint under another strategy.
"""

import contextlib
import inspect
import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from oarlock.base.errors import ArgumentError, CheckpointError
from oarlock.checkpoint.state import generators
from oarlock.checkpoint.state.live import is_stateful
from oarlock.parallel.loader.api import ShardedLoader

KEY, VERSION = "oarlock", 1


def save_position(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Add our entry, and move the loaders' states into it if one of them is sharded."""
    loaders = [x for x in CombinedLoader(trainer.train_dataloader).flattened if is_stateful(x)]
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    unfinished, states = batches.ready - batches.processed, []
    if any(isinstance(each, ShardedLoader) for each in loaders):
        saved = checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader")
        unused = unfinished + reads_ahead(trainer)
        for loader, state in zip(loaders, saved, strict=True):
            states.append(_set_back(state, unused) if isinstance(loader, ShardedLoader) else state)
    checkpoint[KEY] = {
        "version": VERSION,
        "loaders": states,
        "is_between_epochs": trainer.is_last_batch and not unfinished,
        "random": generators.capture(),
    }


class SavedPosition:
    """This object gives a resuming run its loaders' positions, and then its random state."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint[KEY]
        if saved["version"] != VERSION:
            raise CheckpointError(
                f"The checkpoint's {KEY!r} entry has version {saved['version']!r}, and this "
                f"release knows only {VERSION}. Upgrade oarlock."
            )
        self._states, self._random = list(saved["loaders"]), saved["random"]
        self._is_between_epochs = saved["is_between_epochs"]

    def restore_loader(self, trainer: Trainer, loader: Any) -> None:
        """Restore the next of the training loaders."""
        if not (self._states and is_stateful(loader)):
            return
        state, is_sharded = self._states.pop(0), isinstance(loader, ShardedLoader)
        if not is_sharded or (state["position"] and not self._is_between_epochs):
            loader.load_state_dict(state)
        elif not trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            with contextlib.suppress(ArgumentError):  # a new epoch may have another batch size
                loader.load_state_dict(state)
                if state["position"]:  # Lightning does not read on until a loader stops
                    next(iter(loader), None)

    def restore_random_state(self) -> None:
        generators.restore([self._random], 0, [self._random])


def reads_ahead(trainer: Trainer) -> bool:
    """Return whether Lightning holds one more batch, to tell when a loader of no length ends."""
    parameters = inspect.signature(trainer.lightning_module.training_step).parameters
    return trainer.num_training_batches == math.inf and "dataloader_iter" not in parameters


def _set_back(state: dict[str, Any], batches: int) -> dict[str, Any]:
    """Return a loader's state as it was before some batches that have not been trained on."""
    if not (batches and state["position"]):
        return state
    return state | {"position": max(state["position"] - batches, 0), "digest": None}
