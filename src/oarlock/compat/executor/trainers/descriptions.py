"""Each kind of `TrainerDesc` runs a pass over a dataset in its own way."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from oarlock.base.environment import ParallelEnv
from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.compat.executor.distributed.collective import c_allreduce_mean
from oarlock.compat.executor.distributed.parameter_server import Deployment
from oarlock.compat.executor.distributed.rank_layout import RankLayout, stage_numbers
from oarlock.compat.executor.selection import Selection
from oarlock.compat.executor.trainers import loops
from oarlock.compat.executor.trainers.progress import ProgressReporter
from oarlock.compat.executor.trainers.step import BatchStep
from oarlock.compat.graph.scope import Scope
from oarlock.data.batches import Batch
from oarlock.data.dataset import Dataset
from oarlock.sparse.servers import connection


@dataclass(frozen=True)
class DatasetPass:
    selection: Selection
    dataset: Dataset
    scope: Scope
    device: torch.device
    threads: int
    progress: ProgressReporter
    #: This function runs a batch as `Executor.run` would.
    run: Callable[[Batch], None]
    has_replicas: bool

    @property
    def deployment(self) -> Deployment | None:
        return Deployment.of(self.selection.block.program)

    @property
    def has_stages(self) -> bool:
        return len(stage_numbers(self.selection.block)) > 1

    @property
    def is_sharded(self) -> bool:
        return RankLayout.of(self.selection, 1) is not None

    @property
    def is_collective(self) -> bool:
        return any(each.target is c_allreduce_mean for each in self.selection.nodes)

    @property
    def is_in_step(self) -> bool:
        """Return whether each step waits for other processes, so that two steps cannot overlap."""
        if deployment := self.deployment:
            return deployment.replica_in(self.scope).is_in_step
        return self.is_collective or self.is_sharded

    @contextlib.contextmanager
    def batches(self) -> Iterator[Iterator[Batch]]:
        if deployment := self.deployment:  # a trainer without batches must join the others too
            deployment.replica_in(self.scope)
        with contextlib.closing(iter(self.dataset)) as own:  # type: ignore[type-var]
            batches = self.progress.timed(own)
            if self.is_collective or self.is_sharded:
                batches = loops.in_lockstep(batches, self.dataset.slots, pads=self.is_collective)
            yield batches
        if deployment and (servers := connection.current()):
            servers.barrier()


class TrainerDesc:
    """A trainer decides how a pass runs.

    This base class chooses by the program's stages and servers.
    """

    def _run(self, work: DatasetPass) -> None:
        plain = DistMultiTrainer if work.deployment else MultiTrainer
        (PipelineTrainer if work.has_stages and not work.deployment else plain)()._run(work)

    def _refuse_if(self, is_so: object, why: str) -> None:
        if is_so:
            raise ArgumentError(f"A {type(self).__name__} cannot run this pass: {why}.")


class MultiTrainer(TrainerDesc):
    """This trainer runs a batch on each thread.

    The threads update the shared parameters one at a time.

    A program that steps together with other ranks, or has replicas, takes one batch at a time.
    """

    def _run(self, work: DatasetPass) -> None:
        self._refuse_if(work.deployment, "the program has servers. Use DistMultiTrainer")
        self._refuse_if(work.has_stages, "the program has stages. Use PipelineTrainer")
        if work.is_sharded or work.has_replicas:
            _one_by_one(work)
        else:
            _threaded(work, BatchStep(work.selection, work.scope, work.device, work.progress))


class DistMultiTrainer(TrainerDesc):
    """This trainer runs threads against parameter servers, or one thread in a synchronous job.

    The trainers may have different numbers of batches. All leave with the same parameters.
    """

    def _run(self, work: DatasetPass) -> None:
        self._refuse_if(not connection.role().servers, "the job has no servers. Use MultiTrainer")
        _threaded(work, BatchStep(work.selection, work.scope, work.device, work.progress))


class PipelineTrainer(TrainerDesc):
    """This trainer runs each stage of `device_guard` on its ranks.

    All ranks read the same batches.
    """

    def _run(self, work: DatasetPass) -> None:
        self._refuse_if(not work.has_stages, "the program has no stages. Mark some by device_guard")
        _one_by_one(work)


class HeterXpuTrainer(TrainerDesc):
    """This trainer's threads look ids up on the CPU, and run the rest on the job's accelerator, if
    any.
    """

    def _run(self, work: DatasetPass) -> None:
        _threaded(work, self._step(work))

    def _step(self, work: DatasetPass) -> BatchStep:
        self._refuse_if(work.is_sharded or work.has_replicas, "the program is spread over devices")
        device = work.device if work.device.type != "cpu" else ParallelEnv().device
        return BatchStep(work.selection, work.scope, device, work.progress, splits_lookups=True)


class HeterPipelineTrainer(HeterXpuTrainer):
    """This trainer looks the next batch's ids up on the CPU while the accelerator runs this batch.

    So the rows that a batch reads may lack the update of the one before.
    """

    def _run(self, work: DatasetPass) -> None:
        self._refuse_if(work.is_in_step, "it reads ahead, which a synchronous job cannot")
        with work.batches() as batches:
            loops.one_ahead(self._step(work), batches)


def run_pass(trainer: Any, work: DatasetPass) -> None:
    trainer = trainer() if isinstance(trainer, type) else trainer or TrainerDesc()
    if not isinstance(trainer, TrainerDesc):
        raise ArgumentTypeError(f"trainer is a TrainerDesc, such as MultiTrainer, not {trainer!r}.")
    trainer._run(work)
    work.progress.finish()


def _threaded(work: DatasetPass, step: BatchStep) -> None:
    with work.batches() as batches:
        loops.in_threads(step, batches, 1 if work.is_in_step else work.threads)


def _one_by_one(work: DatasetPass) -> None:
    with work.batches() as batches:
        loops.in_threads(work.run, batches, 1)
