"""Closed forms estimate a config from the partitioned program of a similar one, to prune the grid.

The two configs have the same mesh for a replica, recomputation and, nearly, its samples, so
their layers do the same work. What differs is the work on weights and gradients along the data
axis, which follows from where `zero.py` places them. No estimate is ever the figure of a plan.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from oarlock.cluster.routes import Matrix
from oarlock.graph.program import InputRole, meta_of, role_of, type_of
from oarlock.planner.config import ParallelConfig
from oarlock.planner.cost.memory import STATE, MemoryProfile, local_bytes, state_bytes
from oarlock.planner.cost.prediction import Prediction
from oarlock.planner.cost.profile import TimeProfile
from oarlock.planner.lowering import zero
from oarlock.spmd.collectives import UNBUCKETED_FRACTION
from oarlock.spmd.pipeline.schedules import Phase


def replica_samples(config: ParallelConfig, batch_size: int) -> int:
    """Return the samples that a replica takes at a time. If they are too few, it takes them all."""
    samples = max(config.micro_batch_size(batch_size), 1)
    return samples if samples < config.dp else math.ceil(samples / config.dp)


class _Weights(NamedTuple):
    """These are each layer's bytes, for one ZeRO stage."""

    #: The memory model has worked these out from the placements.
    state: dict[str, Matrix]
    #: A rank's working copies have so many bytes, and the operators need so many more gathered.
    copies: Matrix
    gathered_to_read: Matrix
    gathered_after_update: Matrix
    #: Gradients of so many bytes are reduced into shards, and of so many on every rank.
    scattered: Matrix
    all_reduced: Matrix
    #: The weights are so many, and fill so many buckets.
    tensors: Matrix
    buckets: Matrix
    #: Backward makes gradients of so many bytes, before they are widened.
    terms: Matrix


class Estimator:
    """It extrapolates from the prediction of one config without ZeRO, which is called the probe."""

    def __init__(self, probe: Prediction) -> None:
        self._probe, self._known = probe, dict[int, _Weights]()
        self._estimates: dict[ParallelConfig, Prediction] = {}
        #: A replica of the probe takes so many samples at a time, and so many seconds for each.
        self.samples = replica_samples(probe.config, probe.workload.batch_size)
        self.sample_seconds = float(probe.times.passes.sum()) / self.samples or math.ulp(0)
        self._whole = self._on_two_ranks(probe.config)

    def estimate(self, config: ParallelConfig) -> Prediction:
        """Return the estimate, with its layers not yet split into chunks."""
        if config not in self._estimates:
            probe, weights = self._probe, self._weights(config)
            scale = replica_samples(config, probe.workload.batch_size) / self.samples
            times, sizes = self._times(config, weights, scale), self._sizes(config, weights, scale)
            found = replace(probe, config=config, times=times, sizes=sizes, starts=(0,))
            self._estimates[config] = found
        return self._estimates[config]

    def _weights(self, config: ParallelConfig) -> _Weights:
        """What two ranks save by sharding is half of what could be saved, so any number follows."""
        whole, halved = self._whole, self._on_two_ranks(config)
        if config.dp == 1 or not config.zero:
            return whole
        saved = 2 - 2 / config.dp
        state = {k: x + (halved.state[k] - x) * saved for k, x in whole.state.items()}
        return halved._replace(
            state=state, copies=whole.copies + (halved.copies - whole.copies) * saved
        )

    def _on_two_ranks(self, config: ParallelConfig) -> _Weights:
        """Place the probe's parameters as the config's ZeRO stage would, on a data axis of two."""
        if (known := config.zero) in self._known:
            return self._known[known]
        (attribution,), whole = self._probe.attributions, self._probe.step
        mesh = tuple(2 if axis == config.data_axis else x for axis, x in enumerate(config.mesh))
        problem, axes = replace(whole.problem, mesh=mesh), [*map(dict, whole.sharding.axes)]
        zero.apply_zero(config, problem, axes)
        step = replace(whole, problem=problem, sharding=replace(whole.sharding, axes=axes))
        use_def, figures = problem.use_def, np.zeros((len(_Weights._fields) - 1, attribution.parts))
        for node in (each for each in use_def.inputs if role_of(each) is InputRole.PARAMETER):
            before, after = (x.sharding.parameter_sharding(node) for x in (whole, step))
            is_stored_sharded, is_updated_sharded = (x != before.stored for x in after)
            nbytes, key = local_bytes(whole, type_of(node), before.stored), meta_of(node).key
            copies = (each for each in node.users if meta_of(each).is_working_copy)
            cast = sum(local_bytes(whole, type_of(each), before.stored) for each in copies)
            read = cast + nbytes * (not zero.is_read_only_through_casts(node))
            is_trained = bool(gradient := use_def.program.outputs.gradients.get(key))
            summed = local_bytes(whole, type_of(gradient), before.stored) if gradient else 0
            share = (cast or nbytes) / whole.sharding.bucket_bytes
            figures[:, attribution.of_parameter(key)] += (
                cast / 2 if is_stored_sharded else cast,
                read * is_stored_sharded,
                nbytes * (is_trained and is_updated_sharded and not is_stored_sharded),
                summed * is_updated_sharded,
                summed * (not is_updated_sharded),
                1,
                share if share < UNBUCKETED_FRACTION else 1,
                (cast or nbytes) * is_trained,
            )
        sizes = state_bytes(attribution, step)
        state = {name: attribution.array(sizes[name]) for name in STATE}
        self._known[known] = _Weights(state, *figures[:, attribution.representatives])
        return self._known[known]

    def _times(self, config: ParallelConfig, weights: _Weights, scale: float) -> TimeProfile:
        times, trains, whole = self._probe.times, self._probe.workload.trains, self._whole
        every, once = np.zeros((2, *times.passes.shape))
        reductions = (every if zero.reduces_each_micro_batch(config) else once)[Phase.WEIGHTS]
        reductions += self._collective("reduce_scatter", config, weights.scattered)
        reductions += self._collective("all_reduce", config, weights.all_reduced)
        gathers = once[:1] if zero.keeps_gathered_weights(config) else every[: 1 + trains]
        gathers += self._collective("all_gather", config, weights.gathered_to_read)
        update = times.update * weights.state["updated"] / np.maximum(whole.state["updated"], 1)
        return replace(
            times,
            passes=times.passes * scale,
            communication=times.communication * scale,
            recomputation=times.recomputation * scale,
            accumulation=self._accumulation(config, weights),
            state_traffic=every,
            state_traffic_once=once,
            casts=times.casts * weights.copies / np.maximum(whole.copies, 1),
            update=update + self._collective("all_gather", config, weights.gathered_after_update),
            collectives={},
        )

    def _collective(self, name: str, config: ParallelConfig, nbytes: Matrix) -> Any:
        hardware, whole = self._probe.hardware, self._whole
        if config.dp == 1 or config.data_axis is None or not nbytes.any():
            return 0
        # A layer's weights that take no part are few, so the others' share of the calls is theirs.
        share = np.minimum(2 * nbytes / np.maximum(whole.state["parameters"], 1), 1)
        calls, kernels = (whole.buckets * share, whole.tensors * share), hardware.kernels
        copying = nbytes / kernels.bandwidth * (kernels.is_cpu and name != "all_reduce")
        return hardware.collective(name, config.mesh, config.data_axis, nbytes, *calls) + copying

    def _accumulation(self, config: ParallelConfig, weights: _Weights) -> Matrix:
        """A term that is reduced at once is widened first. Otherwise the sum reads it as it is."""
        gradients, kernels = self._whole.state["updated"], self._probe.hardware.kernels
        widening = (weights.terms + gradients) * (weights.terms < gradients)
        if not config.is_pipelined:
            return np.array(widening / kernels.bandwidth)
        nbytes = weights.terms + 2 * gradients
        if zero.reduces_each_micro_batch(config) and config.dp > 1:
            nbytes = widening + 3 * weights.state["updated"]
        return np.array(
            nbytes / kernels.bandwidth + weights.tensors * kernels.overhead * (nbytes > 0)
        )

    def _sizes(self, config: ParallelConfig, weights: _Weights, scale: float) -> MemoryProfile:
        """Add to the state what the program would make: gathered weights, and gradients."""
        sizes, state, whole = self._probe.sizes, weights.state, self._whole
        keeps, reduces = zero.keeps_gathered_weights(config), zero.reduces_each_micro_batch(config)
        gradients, is_summed = (
            (weights if reduces else whole).state["updated"],
            config.micro_batches > 1,
        )
        # Without a pipeline, working copies may be among what forward keeps.
        copies = whole.state["parameters"] + whole.copies - sizes.parameters
        travelling = (weights.gathered_to_read > 0) * (not keeps) + 1.0 * (
            weights.scattered > 0
        ) * reduces
        changes: dict[str, Any] = state | {
            "parameters": state["parameters"] + weights.copies + weights.gathered_to_read * keeps,
            "sums": state["sums"] + gradients * is_summed,
        }
        return replace(
            sizes,
            **changes,
            gradients=gradients * (not is_summed),
            kept=np.maximum(sizes.kept - copies.clip(min=0), 0) * scale,
            put_off=sizes.put_off * scale,
            excess=np.maximum(sizes.excess, 0) * scale + travelling * sizes.largest,
            crossing=sizes.crossing * scale,
            shared=round(sizes.shared * scale),
        )
