"""Closed forms estimate a config from the partitioned program of a similar one, to prune the grid.

The two configs have the same tensor axis, recomputation and, nearly, samples for each replica, so
their layers do the same work. What differs is the work on weights and gradients along the data
axis, which follows from their sizes. No estimate is ever the figure of a plan.
"""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from oarlock.cluster.routes import Matrix
from oarlock.graph.program import InputRole, meta_of, role_of, type_of
from oarlock.planner.config import ParallelConfig
from oarlock.planner.cost.memory import MemoryProfile, local_bytes
from oarlock.planner.cost.prediction import Prediction
from oarlock.planner.cost.profile import TimeProfile
from oarlock.planner.lowering import zero
from oarlock.spmd.collectives import UNBUCKETED_FRACTION


def replica_samples(config: ParallelConfig, batch_size: int) -> int:
    """Return the samples that a replica takes at a time. If they are too few, it takes them all."""
    samples = max(config.micro_batch_size(batch_size), 1)
    return samples if samples < config.dp else math.ceil(samples / config.dp)


class Estimator:
    """It extrapolates from the prediction of one config without ZeRO, which is called the probe."""

    def __init__(self, probe: Prediction) -> None:
        self._probe, step, attribution = probe, probe.step, probe.attribution
        #: A replica of the probe takes so many samples at a time, and so many seconds for each.
        self.samples = replica_samples(probe.config, probe.workload.batch_size)
        self.sample_seconds = float(probe.times.passes.sum()) / self.samples or math.ulp(0)
        sizes: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for node in (x for x in step.problem.use_def.inputs if role_of(x) is InputRole.PARAMETER):
            key, stored = meta_of(node).key, step.sharding.parameter_sharding(node).stored
            nbytes, layer = local_bytes(step, type_of(node), stored), attribution.of_parameter(key)
            copies = (each for each in node.users if meta_of(each).is_working_copy)
            cast = sum(local_bytes(step, type_of(each), stored) for each in copies)
            is_only_cast = zero.is_read_only_through_casts(node)
            is_trained = key in step.problem.use_def.program.outputs.gradients
            share = (cast or nbytes) / step.sharding.bucket_bytes
            figures = {
                "stored": nbytes,
                "cast": cast,
                "read": cast + nbytes * (not is_only_cast),
                "masters": nbytes * (is_trained and is_only_cast),
                "terms": (cast or nbytes) * is_trained,
                "tensors": 1,
                "buckets": share if share < UNBUCKETED_FRACTION else 1,
            }
            for name, each in figures.items():
                sizes[name][layer] += each
        #: The weights have so many bytes as stored, as cast, and as the operators read them.
        self._stored, self._cast, self._read = (
            attribution.array(sizes[name]) for name in ("stored", "cast", "read")
        )
        #: Of the stored bytes, these are read only through a cast. Backward makes gradients of so
        #: many bytes. The weights are so many, and fill so many buckets.
        self._masters, self._terms, self._tensors, self._buckets = (
            attribution.array(sizes[name]) for name in ("masters", "terms", "tensors", "buckets")
        )

    def estimate(self, config: ParallelConfig) -> Prediction:
        """Return the estimate, with its layers not yet split into chunks."""
        probe = self._probe
        scale = replica_samples(config, probe.workload.batch_size) / self.samples
        times, sizes = self._times(config, scale), self._sizes(config, scale)
        return Prediction(config, probe.hardware, probe.attribution, times, sizes)

    def _times(self, config: ParallelConfig, scale: float) -> TimeProfile:
        times, gradients = self._probe.times, self._probe.sizes.updated
        shards, trains = config.dp if config.zero else 1, self._probe.workload.trains
        is_early = zero.reduces_each_micro_batch(config)
        every, once = np.zeros((2, 2, len(gradients)))
        reduction = "reduce_scatter" if config.zero else "all_reduce"
        (every if is_early else once)[1] += self._collective(reduction, config, gradients)
        update = times.update / shards
        if config.zero == 3:
            every[: 1 + trains] += self._collective("all_gather", config, self._read)
        elif config.zero:
            once[0] += self._collective("all_gather", config, self._cast * self._in_masters)
            update = update + self._collective("all_gather", config, gradients - self._masters)
        return replace(
            times,
            passes=times.passes * scale,
            communication=times.communication * scale,
            recomputation=times.recomputation * scale,
            accumulation=self._accumulation(config, shards if is_early else 1),
            state_traffic=every,
            state_traffic_once=once,
            casts=times.casts / shards,
            update=update,
            collectives={},
        )

    def _collective(self, name: str, config: ParallelConfig, nbytes: Matrix) -> Matrix:
        hardware, kernels = self._probe.hardware, self._probe.hardware.kernels
        # A layer's weights that take no part are few, so the others' share of the calls is theirs.
        share = np.minimum(2 * nbytes / np.maximum(self._stored, 1), 1)
        calls = self._buckets * share, self._tensors * share
        seconds = hardware.collective(name, config.mesh, 0, nbytes, *calls)
        copying = nbytes / kernels.bandwidth * (kernels.is_cpu and name != "all_reduce")
        return np.array((seconds + copying) * (config.dp > 1))

    def _accumulation(self, config: ParallelConfig, shards: int) -> Matrix:
        """A term that is reduced at once is widened first. Otherwise the sum reads it as it is."""
        gradients, kernels = self._probe.sizes.updated, self._probe.hardware.kernels
        widening = (self._terms + gradients) * (self._terms < gradients)
        if not config.is_pipelined:
            return np.array(widening / kernels.bandwidth)
        is_reduced = zero.reduces_each_micro_batch(config) and config.dp > 1
        nbytes = widening + 3 * gradients / shards if is_reduced else self._terms + 2 * gradients
        return np.array(
            nbytes / kernels.bandwidth + self._tensors * kernels.overhead * (nbytes > 0)
        )

    @property
    def _in_masters(self) -> Matrix:
        return np.array(self._masters / np.maximum(self._stored, 1))

    def _sizes(self, config: ParallelConfig, scale: float) -> MemoryProfile:
        probe, sizes = self._probe, self._probe.sizes
        shards = config.dp if config.zero else 1
        weights = self._stored + self._cast
        weights = (
            weights / shards if config.zero == 3 else weights - self._masters * (1 - 1 / shards)
        )
        gradients = sizes.updated / (shards if zero.reduces_each_micro_batch(config) else 1)
        merged = sizes.updated / shards * probe.workload.optimizer.accumulates
        is_summed = config.micro_batches > 1
        # Without a pipeline, working copies are among what forward keeps.
        kept = sizes.kept if probe.config.is_pipelined else np.maximum(sizes.kept - self._cast, 0)
        travelling = sizes.largest * (shards > 1) * (config.zero - 1) * (config.zero > 1)
        return replace(
            sizes,
            parameters=weights,
            optimizer=sizes.optimizer / shards,
            sums=gradients * is_summed + merged,
            gradients=gradients * (not is_summed),
            borrowed=sizes.borrowed / (shards if config.zero == 3 else 1),
            kept=kept * scale,
            excess=np.maximum(sizes.excess, 0) * scale + travelling,
            crossing=sizes.crossing * scale,
            updated=sizes.updated / shards,
            largest=sizes.largest / shards,
            shared=round(sizes.shared * scale),
        )
