"""`save_state_dict`."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from oarlock.base import durable
from oarlock.base.errors import ArgumentError
from oarlock.checkpoint import background
from oarlock.checkpoint.background import PendingSave
from oarlock.checkpoint.blocks import checksum
from oarlock.checkpoint.commit import Commit, check_shared, piece_file
from oarlock.checkpoint.manifest import FileEntry, Manifest
from oarlock.checkpoint.plan import SavePlan
from oarlock.checkpoint.snapshot import snapshot_of
from oarlock.checkpoint.state import generators
from oarlock.checkpoint.state.flatten import FlatState
from oarlock.checkpoint.state.streamed import fetched
from oarlock.checkpoint.team import Team
from oarlock.checkpoint.tensor_file import Slot, TensorFile, TensorWriter
from oarlock.comm.group import Group
from oarlock.tensor.layout import part


def save_state_dict(
    state_dict: Any,
    path: str | os.PathLike[str],
    process_group: Group | None = None,
    coordinator_rank: int = 0,
    unique_id: None = None,
    async_save: bool = False,
    safetensors: bool = False,
    save_replicas: bool = False,
) -> PendingSave | None:
    """Replaces the checkpoint in the folder `path`, wholly or not at all. Every rank calls it.

    Args:
        state_dict: Nested dicts and lists of tensors, distributed or not, of plain values, and of
            live objects: modules, optimizers, and anything with `state_dict` and `load_state_dict`.
            Each rank's random state is kept as well.
        coordinator_rank: The rank that writes the manifest.
        async_save: Copy this rank's share, and return a handle while a thread writes it. An error
            is raised by the handle's `wait()`, or else by the next save or load, or fails the exit.
        safetensors, save_replicas: No effect: pieces always are safetensors, and written once.
    """
    if unique_id is not None:
        raise ArgumentError("A folder holds one checkpoint. To keep several, use a Checkpointer.")
    folder, team = durable.checked_path(path), Team.of(process_group, coordinator_rank)
    return None if team is None else save(state_dict, folder, team, async_save)


def save(
    state: Any,
    folder: Path,
    team: Team,
    in_background: bool,
    after_commit: Callable[[], None] = lambda: None,
) -> PendingSave | None:
    with background.after_earlier_saves(), contextlib.ExitStack() as on_leaving:
        job = _Save(folder, after_commit)
        on_leaving.enter_context(job.held)
        job.prepare(state, team, snapshot=in_background)
        if not in_background:
            job.finish(team)
            return None
        aside, on_finishing = team.aside(job.id), on_leaving.pop_all()

        def finish() -> None:
            with on_finishing:
                job.finish(aside)

        return PendingSave(finish)


class _Save:
    def __init__(self, folder: Path, after_commit: Callable[[], None]) -> None:
        #: The folder's lock, and the snapshot.
        self.held = contextlib.ExitStack()
        self._folder = folder
        self._commit = self.held.enter_context(contextlib.closing(Commit(folder)))
        self._after_commit = after_commit
        self._doing = f"save to {folder}"
        self._pieces: dict[str, Tensor] = {}

    def prepare(self, state: Any, team: Team, snapshot: bool) -> None:
        """All that needs the user's state or groups."""
        flat: list[FlatState] = []

        def offer() -> tuple[Any, ...]:
            flat[0].add_streams(team.position, team.size)
            return flat[0].offers, flat[0].models, generators.capture()

        def take_share() -> None:
            check_shared(self._folder, self.id)
            writes = self._plan.writes_of(team.position)
            views = [flat[0].view(each.key, each.box) for each in writes]
            if snapshot:
                views = self.held.enter_context(snapshot_of(views))
            for write, view in zip(writes, views, strict=True):
                self._pieces |= {k: part(view, box, write.box) for k, box in write.strips().items()}

        team.each(self._doing, lambda: flat.append(FlatState(state, team.ranks)))
        offers, models, random = zip(*team.each(self._doing, offer), strict=True)
        self._models = list(dict.fromkeys(key for own in models for key in own))
        self._random = list(random)
        self._plan = SavePlan(offers, team.ranks)
        self.id = team.first(self._doing, self._commit.begin)
        team.each(self._doing, take_share)

    def finish(self, team: Team) -> None:
        team.first(self._doing, self._commit.clear_leftovers)
        receipts = team.each(self._doing, lambda: self._write(team.position))
        team.first(self._doing, lambda: self._publish(receipts))

    def _write(self, position: int) -> dict[str, Any]:
        if not self._pieces:
            return {"file": None, "pieces": {}}
        layout = TensorFile({name: Slot(t.shape, t.dtype) for name, t in self._pieces.items()})
        with (self._folder / piece_file(self.id, position)).open("xb") as file:
            writer = TensorWriter(file, layout)
            pieces = {
                name: (start, writer.append(fetched(self._pieces.pop(name))))
                for name, start in layout.starts.items()
            }
            durable.sync_file(file)
        return {
            "file": (layout.size, len(layout.header), checksum(layout.header)),
            "pieces": pieces,
        }

    def _publish(self, receipts: list[dict[str, Any]]) -> None:
        files = {
            piece_file(self.id, position): FileEntry(*each["file"])
            for position, each in enumerate(receipts)
            if each["file"]
        }
        entries, own = self._plan.entries(self.id, [each["pieces"] for each in receipts])
        self._commit.complete(
            Manifest(self.id, len(receipts), files, self._models, entries, own, self._random)
        )
        self._after_commit()
