"""A `Checkpointer` manages a folder of checkpoints, one for each saved step."""

import contextlib
import functools
import operator
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.base import durable
from oarlock.base.errors import ArgumentError, CheckpointError, DamagedCheckpointError
from oarlock.checkpoint import background, preemption
from oarlock.checkpoint.accumulation import Accumulation, has_gradients
from oarlock.checkpoint.barrier import CheckpointBarrier
from oarlock.checkpoint.commit import Commit, reading
from oarlock.checkpoint.divergence import describe_divergence, fallbacks
from oarlock.checkpoint.load import agreed_reader, load
from oarlock.checkpoint.manifest import MANIFEST, Manifest
from oarlock.checkpoint.ownership import Ownership
from oarlock.checkpoint.readers.native import NativeReader
from oarlock.checkpoint.save import save
from oarlock.comm.group import Group

_STEP_FOLDER = re.compile(r"step-(\d{8}|[1-9]\d{8,})")


class Checkpointer:
    """A checkpointer saves by step, keeps the last few, and resumes from the newest good one.

    Every rank makes the same calls. Give the state as the dict that `save_state_dict` takes, or as
    keywords: `Checkpointer("checkpoints", model=model, optimizer=optimizer)`.

    The last checkpoint whose tensors are finite always stays. From the first `save` or `maybe_save`
    the folder belongs to this job, for as long as this object lives. Other jobs can only read it.

    It defers SIGTERM for up to `FLAGS_preemption_seconds`, unless the program handles that signal
    itself. The next `save` or `maybe_save` then saves, and exits with code 143.

    Args:
        keep: How many checkpoints to keep. None keeps all.
        async_save: Write in the background.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: Mapping[str, Any] | None = None,
        *,
        keep: int | None = 3,
        async_save: bool = False,
        process_group: Group | None = None,
        **objects: Any,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ArgumentError(f"keep must be 1 or more, or None for all, not {keep!r}.")
        for name, value in objects.items():
            if isinstance(value, int | float | str | None):  # likelier a misspelt setting
                raise ArgumentError(
                    f"{name} is not a setting: those are keep, async_save and process_group. To "
                    "keep a plain value, put it in the dict of state."
                )
        if (state is None) == (not objects):
            raise ArgumentError("Give what is to be kept either as one dict or as keywords.")
        self.folder = durable.checked_path(folder)
        #: This is what is saved and loaded. `save` reads its plain values, and `resume` sets them.
        self.state = objects or state
        self._keep = keep
        self._async_save = async_save
        self._group = process_group
        self._skipped: set[int] = set()
        self._has_claimed = False
        self._ownership: Ownership | None = None
        self._accumulation = Accumulation()
        preemption.defer_sigterm()

    def path(self, step: int) -> Path:
        """Return the folder of that step's checkpoint, which `load_state_dict` can read."""
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Return the steps whose saves have finished, oldest first."""
        return list(_finished_steps(self.folder))

    def save(self, step: int) -> None:
        """Save the state as it is after `step` steps, and then remove the oldest checkpoints."""
        self.maybe_save(step, every=1)

    def maybe_save(self, step: int, every: int) -> bool:
        """Save if `step` is a multiple of `every`, or if any rank has received SIGTERM.

        Call it after every step. It returns whether it saved. After SIGTERM it waits for the next
        update, if the loop is in the middle of accumulating gradients.
        """
        if not hasattr(step, "__index__") or (step := operator.index(step)) < 0:
            raise ArgumentError(f"A step is an int from 0 up, not {step!r}.")
        if type(every) is not int or every < 1:
            raise ArgumentError(f"every must be an int from 1 up, not {every!r}.")
        if (barrier := CheckpointBarrier.of(self._group)) is None:
            return False
        if not self._has_claimed:  # so that a second job fails at its first step
            barrier.run_on_coordinator(f"save to {self.folder}", lambda: self._claim(step))
            self._has_claimed = True
        is_preempted = any(barrier.all_gather_object(preemption.was_signalled()))
        has_stepped = self._accumulation.has_stepped()
        if is_preempted and step % every:
            is_halfway = not has_stepped and has_gradients(self.state)
            is_preempted = not any(barrier.all_gather_object(is_halfway))
        if is_due := is_preempted or step % every == 0:
            self._save(step, barrier)
        if is_preempted:
            self.wait()
            barrier.all_gather_object(None)  # a rank that exits has the others stopped
            preemption.exit_preempted()
        return is_due

    def _save(self, step: int, barrier: CheckpointBarrier) -> None:
        barrier.run_on_coordinator(
            f"save to {self.folder}", lambda: self._claim(step)
        )  # the lock may have gone
        prune = functools.partial(self._prune, step)
        save(self.state, self.path(step), barrier, self._async_save, prune)

    def resume(self, *, strict: bool = True, fallback_rank: int | None = None) -> int:
        """Load the newest good checkpoint and return its step, or 0 if there is none yet.

        It skips, with a warning, a checkpoint that is damaged or in which a tensor has turned NaN
        or infinite. If all are damaged it raises, and changes nothing. `strict` and `fallback_rank`
        are those of `load_state_dict`.
        """
        if (barrier := CheckpointBarrier.of(self._group)) is None:
            return 0
        doing = f"resume from {self.folder}"
        barrier.run(doing, background.clear_async_save_task_queue)
        steps, faults = None, list[str]()
        # The job that owns the folder may replace all that this one has seen.
        while steps != (steps := barrier.run_on_coordinator(doing, self._list_steps)):
            faults, self._skipped = [], set()
            for step, _ in reversed(steps):
                try:
                    with reading(self.path(step)):
                        if (reason := self._load(step, barrier, strict, fallback_rank)) is None:
                            return step
                except DamagedCheckpointError as error:
                    faults.append(reason := str(error))
                self._skipped.add(step)
                if barrier.is_coordinator:
                    warnings.warn(f"Skipping {self.path(step)}. {reason}", stacklevel=2)
        if faults:
            raise DamagedCheckpointError(
                f"No checkpoint in {self.folder} verifies. To start afresh, move it away.\n"
                + "\n".join(faults)
            )
        return 0

    def wait(self) -> None:
        """Block until the saves in the background are on disk, or raise their error."""
        background.clear_async_save_task_queue()

    def _claim(self, step: int) -> None:
        """Take the folder for this job, and refuse to save behind a later step."""
        self._ownership = Ownership.of(self.folder)
        if (newest := max({*self.steps()} - self._skipped, default=0)) > step:
            raise CheckpointError(
                f"This is step {step}, but {self.path(newest)} is there, and is what resume() "
                "would load. Call resume() first, move the later steps away, or use another folder."
            )

    def _list_steps(self) -> list[tuple[int, bool]]:
        """Return each step that has a folder, and whether its save has finished."""
        steps = [(step, (path / MANIFEST).exists()) for step, path in _step_folders(self.folder)]
        if not steps and (self.folder / MANIFEST).exists():
            raise ArgumentError(
                "It is one checkpoint, not a folder of steps. Name the folder above it, or read it "
                "with load_state_dict."
            )
        return steps

    def _load(
        self, step: int, barrier: CheckpointBarrier, strict: bool, fallback_rank: int | None
    ) -> str | None:
        """Load this step, or return the reason why it must be skipped."""
        path, share = self.path(step), (barrier.position, barrier.size)
        doing = f"load {path}"
        barrier.all_gather_object(None)  # all are reading it from here on
        if not barrier.run_on_coordinator(doing, (path / MANIFEST).exists):
            return f"It has no {MANIFEST}: its save has not finished."
        reader = agreed_reader(path, functools.partial(NativeReader, path), barrier)
        keys = set().union(*barrier.run(doing, lambda: reader.not_finite(None, *share)))
        if fault := barrier.run_on_coordinator(
            doing,
            lambda: describe_divergence(reader.entries, keys, [*self._earlier(step).values()]),
        ):
            return f"It has {fault}. If that is meant, move the earlier steps away."
        barrier.run(doing, lambda: reader.verify(*share))
        load(self.state, path, reader, barrier, strict, fallback_rank, is_resuming=True)
        return None

    def _earlier(self, step: int) -> dict[int, Path]:
        """Return the usable checkpoints before this step, newest first."""
        steps = (each for each in reversed(self.steps()) if each not in self._skipped)
        return {each: self.path(each) for each in steps if each < step}

    def _prune(self, saved: int, manifest: Manifest) -> None:
        """Remove old checkpoints. Later steps stay, and a skipped one does not count as kept."""
        self._skipped.discard(saved)
        earlier = self._earlier(saved)
        oldest = [saved, *earlier][: self._keep][-1]
        needed = fallbacks(manifest.entries, manifest.not_finite or (), [*earlier.values()])
        for step, is_finished in self._list_steps():
            path = self.path(step)
            is_expired = step < oldest and path not in needed
            # The files behind a link belong to another run.
            if (is_expired or not is_finished) and not path.is_symlink():
                with contextlib.suppress(CheckpointError, OSError):  # the next save tries again
                    Commit(path).discard()


def newest_good(folder: Path) -> Path | None:
    """Return the checkpoint that `resume` would take, unless its tensors prove damaged."""
    paths = list(_finished_steps(folder).values())
    while paths[1:]:
        reader = NativeReader(paths[-1])
        if not describe_divergence(reader.entries, reader.not_finite(), paths[-2::-1]):
            break
        paths.pop()
    return paths[-1] if paths else None


def _finished_steps(folder: Path) -> dict[int, Path]:
    return {step: path for step, path in _step_folders(folder) if (path / MANIFEST).exists()}


def _step_folders(folder: Path) -> list[tuple[int, Path]]:
    paths = folder.iterdir() if folder.exists() else ()
    matches = ((_STEP_FOLDER.fullmatch(path.name), path) for path in paths)
    return sorted((int(match[1]), path) for match, path in matches if match and path.is_dir())
