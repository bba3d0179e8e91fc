"""The time and memory of a pipeline: its layers' profile, cut into chunks and put on a schedule."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oarlock.cluster.routes import Matrix
from oarlock.planner.cost.balance import balanced_starts
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.operators import overlapped
from oarlock.planner.cost.profile import Profile
from oarlock.planner.plans import HEADROOM, Recompute
from oarlock.planner.stage_sharding import reduces_early
from oarlock.planner.workload import Workload
from oarlock.spmd.pipeline.schedules import (
    PipelineSchedule,
    ScheduleAction,
    ScheduleName,
    TimedAction,
)

#: Beyond this, further micro-batches are taken to pass at the busiest stage's pace.
_MOST_TURNS = 10_000
#: Uneven chunks can fill a pipeline in this share of the time that even ones take.
_SHORTEST_FILL = 0.8


@dataclass(frozen=True)
class Choices:
    stages: int
    #: The axes of one stage.
    mesh: tuple[int, ...]
    data_axis: int | None
    micro_batches: int
    virtual_stages: int = 1
    zero: int = 0
    recompute: Recompute = "none"
    schedule: ScheduleName = "1F1B"

    @property
    def dp(self) -> int:
        return 1 if self.data_axis is None else self.mesh[self.data_axis]

    @property
    def tp(self) -> int:
        return math.prod(self.mesh) // self.dp


@dataclass(frozen=True, eq=False)
class Prediction:
    """Arrays have an entry for each layer, unless they say otherwise."""

    workload: Workload
    hardware: Hardware
    profile: Profile
    choices: Choices
    #: The first layer of each chunk. With none, only `lower_bound` and `balanced` can be asked.
    starts: Sequence[int] = ()

    def balanced(self, limit: int) -> "Prediction":
        """Cut for time or, if that does not fit, for time within the limit, or else for memory."""
        seconds = self._usual.sum(0) + self._once / self.choices.micro_batches
        lasting = np.sum([*self._state.values()], axis=0) * self.choices.virtual_stages
        plan = self.schedule
        in_flight = [sum(plan.in_flight(chunk % plan.stages)) for chunk in range(plan.chunks)]
        for room in (math.inf, limit / HEADROOM - self.profile.transient.max(), 0):
            starts = balanced_starts(
                seconds, self._delays, lasting, self.profile.kept, in_flight, room
            )
            if (cut := replace(self, starts=starts)).needs <= limit or plan.chunks == 1:
                break
        return cut

    @property
    def schedule(self) -> PipelineSchedule:
        chosen = self.choices
        counts = chosen.stages, chosen.virtual_stages, chosen.micro_batches
        return PipelineSchedule(chosen.schedule, *counts, self.workload.trains)

    @functools.cached_property
    def lower_bound(self) -> float:
        """On `seconds`, however the layers are cut."""
        plan, each = self.schedule, self._usual.sum()
        filling = (plan.stages - 1) / plan.chunks * each * _SHORTEST_FILL
        return float((plan.micro_batches * each + self._once.sum()) / plan.stages + filling)

    @property
    def least_seconds(self) -> float:
        """A close bound on `seconds`, with no simulation: each stage waits only at its two ends."""
        stages, trains = self.choices.stages, self.workload.trains
        passes = (self.choices.micro_batches - 1) * self._usual + self._at_the_ends
        busy = self._by_stage(passes[: 1 + trains].sum(0))
        filling, draining = (
            np.cumsum([0, *self._by_chunk(x)[: stages - 1] + self._chunk_delays[1:stages]])
            for x in self._at_the_ends
        )
        afterwards = np.maximum(self.updates, (draining + self.updates[0]) * trains)
        return float((filling + busy + afterwards).max())

    @property
    def least_bytes(self) -> float:
        """A bound on `needs`, however the layers are cut."""
        lasting = sum(each.sum() for each in self._state.values()) + self.profile.kept.sum()
        return float(lasting / self.choices.stages * HEADROOM)

    @functools.cached_property
    def timelines(self) -> list[list[TimedAction]]:
        """Of all micro-batches or, if they are very many, of enough to reach a steady pace."""
        plan = self.schedule
        most = max(_MOST_TURNS // (2 * plan.chunks * plan.stages), 3) * plan.stages
        plan = replace(plan, micro_batches=min(plan.micro_batches, most))
        usual, ends = (
            [self._by_chunk(x).tolist() for x in passes]
            for passes in (self._usual, self._at_the_ends)
        )

        def seconds(action: ScheduleAction) -> float:
            is_at_an_end = action.micro_batch == (plan.micro_batches - 1) * action.is_backward
            return float((ends if is_at_an_end else usual)[action.is_backward][action.chunk])

        return plan.simulate(seconds, self._chunk_delays.tolist())

    @property
    def updates(self) -> Matrix:
        """For each stage, the seconds of what it does once a step, after its last turn."""
        return self._by_stage(self._once)

    @functools.cached_property
    def seconds(self) -> float:
        simulated = 1 + max(each.action.micro_batch for each in self.timelines[0])
        pace = self._by_stage(self._usual.sum(0)).max()
        ends = np.array([line[-1].end for line in self.timelines]) + self.updates
        return float(ends.max() + (self.choices.micro_batches - simulated) * pace)

    @functools.cached_property
    def spent(self) -> dict[str, float]:
        """What the average rank does in those seconds."""
        profile, count, stages = self.profile, self.choices.micro_batches, self.choices.stages
        own = count * (profile.forward + profile.backward + self._accumulating).sum() / stages
        passes = (count - 1) * self._usual + self._at_the_ends
        recomputing = profile.recomputing.sum() * (self.choices.recompute != "none")
        parts = {
            "tensor-parallel traffic": count * profile.talking.sum() / stages,
            "recomputation": count * recomputing / stages,
        }
        parts["computing"] = own - sum(parts.values()) + self._once.sum() / stages
        parts["data-parallel traffic"] = max(np.sum(passes) / stages - own, 0)
        return parts | {"waiting for other stages": max(self.seconds - sum(parts.values()), 0)}

    @functools.cached_property
    def memory(self) -> list[dict[str, int]]:
        """For each stage's fullest rank at its peak, by kind."""
        profile, plan, chosen = self.profile, self.schedule, self.choices
        kinds = {kind: self._by_stage(each) for kind, each in self._state.items()}
        ends, stages = [*self.starts[1:], len(profile.names)], []
        chunks = [slice(*each) for each in zip(self.starts, ends, strict=True)]
        for stage in range(plan.stages):
            own = [
                x
                for x in zip(chunks[stage :: plan.stages], plan.in_flight(stage), strict=True)
                if x[0].stop > x[0].start
            ]
            held = sum(count * (profile.kept[x].sum() + profile.shared[0]) for x, count in own)
            # While a layer runs, those after it in its chunk hold nothing of that micro-batch.
            excess = (
                (profile.transient[x] + profile.kept[x].cumsum() - profile.kept[x].sum()).max()
                for x, _ in own
            )
            largest = max((profile.largest[x].max() for x, _ in own), default=0)
            arriving = max((profile.crossing[x.start] for x, _ in own), default=0)
            mail = 2 * arriving if plan.stages > 1 else 0
            travelling = largest * (1 + (chosen.zero == 3)) * (chosen.dp > 1)
            passing = held + max(excess, default=0) + mail + travelling
            state = {kind: int(each[stage]) for kind, each in kinds.items()}
            updating = self._temporaries(state["gradients"], largest)
            state["activations"] += int(max(passing, updating))
            stages.append(state)
        return stages

    @property
    def peak_bytes(self) -> int:
        return max(sum(each.values()) for each in self.memory)

    @property
    def needs(self) -> int:
        return math.ceil(self.peak_bytes * HEADROOM)

    @property
    def stage_of_layers(self) -> list[int]:
        chunks = np.searchsorted(self.starts, np.arange(len(self.profile.names)), "right") - 1
        return (chunks % self.choices.stages).tolist()  # type: ignore[no-any-return]

    def collectives(self) -> list[dict[tuple[str, int], tuple[int, int]]]:
        """For each stage, by collective and axis: how many a step has, and their bytes."""
        profile, count = self.profile, self.choices.micro_batches
        calls, volumes = ([Counter[tuple[str, int]]() for _ in self.memory] for _ in range(2))
        for layer, stage in enumerate(self.stage_of_layers):
            for totals, own in ((calls, profile.calls), (volumes, profile.volumes)):
                totals[stage].update({kind: each * count for kind, each in own[layer].items()})
        for name, nbytes, times in self._data_traffic:
            kind, buckets = (name, self.choices.data_axis or 0), self._by_stage(profile.buckets)
            for stage, each in enumerate(self._by_stage(nbytes)):
                calls[stage][kind] += math.ceil(buckets[stage]) * times
                volumes[stage][kind] += int(each) * times
        return [{x: (n[x], v[x]) for x in v if v[x]} for n, v in zip(calls, volumes, strict=True)]

    def messages(self) -> list[tuple[int, int, int]]:
        """For each cut: the stages before and after it, and the bytes of one message."""
        stages, crossing = self.choices.stages, self.profile.crossing
        cuts = enumerate(each for each in self.starts[1:] if each < len(crossing))
        return [(i % stages, (i + 1) % stages, int(crossing[x])) for i, x in cuts if stages > 1]

    @functools.cached_property
    def _data_traffic(self) -> list[tuple[str, Matrix, int]]:
        """The gathers of weights and the reductions of gradients: their bytes, and how often."""
        profile, chosen, count = self.profile, self.choices, self.choices.micro_batches
        if chosen.dp == 1:
            return []
        passes = count * (1 + self.workload.trains) if chosen.zero == 3 else min(chosen.zero, 1)
        name = "reduce_scatter" if chosen.zero else "all_reduce"
        reduction = (profile.terms, count) if self._is_early else (profile.gradients, 1)
        return [("all_gather", profile.used, passes), (name, *reduction)]

    @property
    def _is_early(self) -> bool:
        return reduces_early(self.choices.zero, self.choices.micro_batches)

    @property
    def _shards(self) -> int:
        return self.choices.dp if self.choices.zero else 1

    @functools.cached_property
    def _usual(self) -> Matrix:
        return np.array(self._passes(is_at_an_end=False))

    @functools.cached_property
    def _at_the_ends(self) -> Matrix:
        return np.array(self._passes(is_at_an_end=True))

    def _passes(self, is_at_an_end: bool) -> tuple[Matrix, Matrix]:
        """A micro-batch's forward and backward; or the first's forward and the last's backward."""
        profile, chosen, hardware = self.profile, self.choices, self.hardware
        own = profile.forward, profile.backward + self._accumulating
        if not self._data_traffic:
            return own
        gather, reduction = (
            hardware.collective(
                name, chosen.mesh, chosen.data_axis or 0, nbytes, *self._starts_of(nbytes)
            )
            + self._copying(nbytes) * (name != "all_reduce" or not self._is_early)
            for name, nbytes, _ in self._data_traffic
        )
        forward = gather * (chosen.zero == 3 or (chosen.zero > 0 and is_at_an_end))
        backward = gather * (chosen.zero == 3) + reduction * (self._is_early or is_at_an_end)
        backward *= self.workload.trains
        if hardware.kernels.is_cpu or not hardware.overlaps:
            return own[0] + forward, own[1] + backward
        # A layer's collectives run beside its neighbours, so a heavy one is spread over them all.
        stretch = [
            overlapped(x.sum(), y.sum()) / (x.sum() or 1)
            for x, y in zip(own, (forward, backward), strict=True)
        ]
        return own[0] * stretch[0], own[1] * stretch[1]

    def _starts_of(self, nbytes: Matrix) -> tuple[Matrix, Matrix]:
        return self.profile.buckets * (nbytes > 0), self.profile.tensors * (nbytes > 0)

    def _copying(self, nbytes: Matrix) -> Matrix:
        return nbytes / self.hardware.kernels.bandwidth * self.hardware.kernels.is_cpu

    @functools.cached_property
    def _accumulating(self) -> Matrix:
        profile, kernels = self.profile, self.hardware.kernels
        passes = 2 if self.choices.micro_batches > 1 else 1
        shards = self._shards if self._is_early else 1
        nbytes = (profile.terms + passes * profile.gradients) / shards
        return nbytes / kernels.bandwidth + profile.tensors * kernels.overhead * (nbytes > 0)

    @functools.cached_property
    def _once(self) -> Matrix:
        profile, stages = self.profile, self.choices.stages
        casting = 3 * profile.cast / self.hardware.kernels.bandwidth
        lending = profile.borrowed / self.hardware.between_stages(stages).bandwidth
        return profile.once + (profile.update + casting + lending) / self._shards

    @functools.cached_property
    def _delays(self) -> Matrix:
        """Of a cut before each layer."""
        line, stages = self.hardware.between_stages(self.choices.stages), self.choices.stages
        start = line.latency + self.hardware.python(2, 2) * (stages > 1)
        return start + self.profile.crossing / line.bandwidth

    @property
    def _chunk_delays(self) -> Matrix:
        return self._delays.take(self.starts, mode="clip")

    @functools.cached_property
    def _state(self) -> dict[str, Matrix]:
        """What is held throughout the step."""
        profile, zero, shards = self.profile, self.choices.zero, self._shards
        working = profile.used if shards > 1 and zero < 3 else profile.cast / shards
        borrowed = profile.borrowed * (self.choices.stages > 1)
        summed = profile.gradients * (not self._is_early and shards > 1)
        merged = profile.gradients / shards * self.workload.optimizer.accumulates
        return {
            "parameters": profile.stored / shards + working + borrowed,
            "gradients": profile.gradients / shards + summed + merged,
            "optimizer": profile.state / shards,
            "activations": profile.lasting,
        }

    def _temporaries(self, gradients: float, largest: float) -> float:
        """Those of the optimizer's step. On a GPU it works on all parameters at once."""
        if self.workload.optimizer.is_fused:
            return 0
        return 2 * largest if self.hardware.kernels.is_cpu else gradients

    def _by_chunk(self, values: Any) -> Matrix:
        sums = np.concatenate([[0], np.cumsum(values)])
        return np.diff(sums[[*self.starts, len(values)]])

    def _by_stage(self, values: Any) -> Matrix:
        return np.array(self._by_chunk(values).reshape(-1, self.choices.stages).sum(axis=0))
