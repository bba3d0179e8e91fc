"""Planning for a cluster that is not at hand: `plan`, and the study behind it."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch

from oarlock.base.dtypes import DTypeLike, dtype_name, to_torch_dtype
from oarlock.base.errors import ArgumentError, ClusterError, PlanError, unknown_name
from oarlock.base.garbage import without_garbage_collection
from oarlock.base.sizes import format_size, parse_size
from oarlock.base.words import counted, in_ranges
from oarlock.cluster import rates
from oarlock.cluster.cluster import Cluster
from oarlock.cluster.parts import Device
from oarlock.cluster.presets import lacks_bfloat16
from oarlock.planner import staged
from oarlock.planner.cost.hardware import Hardware
from oarlock.planner.cost.prediction import Choices, Prediction
from oarlock.planner.offline.models import Example, ModelSource, example_of
from oarlock.planner.offline.tracing import rehearse
from oarlock.planner.plans import Plan, Recompute
from oarlock.planner.search import rank_order as ordering
from oarlock.planner.survey import Pins, Survey
from oarlock.spmd.pipeline.schedules import ScheduleName

_DTYPES = ("bfloat16", "float16", "float32")
_MOST_ROWS, _MOST_TOKENS, _LONGEST = 2**20, 2**31, 2**24
_SECONDS_TO_SEARCH = 90


@dataclass(frozen=True)
class Study:
    example: Example
    #: In one step; None if the batch is not text.
    tokens: int | None
    dtype: str
    limit: int
    #: The best first.
    ranked: list[Prediction]
    #: The best with its ranks in the cluster's own order.
    unplaced: Prediction
    notes: list[str]
    survey: Survey

    @property
    def best(self) -> Prediction:
        return self.ranked[0]

    @functools.cached_property
    def plan(self) -> Plan:
        return staged.of_weights_alone(
            self.best, self.survey.sharding_of(self.best.choices), self.limit
        )


def plan(
    model: ModelSource,
    cluster: Cluster | str | os.PathLike[str],
    batch: int,
    seq: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    memory_limit: int | str | None = None,
    dp: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    micro_batch: int | None = None,
    virtual_stages: int | None = None,
    zero: int | None = None,
    recompute: Recompute | None = None,
    schedule: ScheduleName = "1F1B",
) -> Plan:
    """The fastest way to train a model with Adam on a cluster. It needs neither GPU nor weights.

    What is given of `dp` and the following is not searched. If nothing fits, it raises, unless
    all of those are given: then see the plan's `fits`.

    Args:
        model: A module, a Hugging Face name, a folder with a `config.json`, `"file.py:function"`,
            or such a function itself.
        cluster: A `Cluster`, a file, or such as `"64x8xA100-80GB"`.
        batch, seq: The rows of the global batch, and their tokens.
        dtype: That of `Strategy.amp`. By default bfloat16, if the devices have it.
        memory_limit: For a rank; by default the smallest device's.
        micro_batch: The rows that one replica takes at a time.
    """
    pins = Pins(dp, tp, pp, micro_batch, None, virtual_stages, zero, recompute, schedule)
    found = study(model, cluster, batch, seq, dtype, memory_limit, pins)
    check_fit(found, pins)
    return found.plan


@without_garbage_collection()
def study(
    model: ModelSource,
    cluster: Cluster | str | os.PathLike[str],
    batch: int,
    seq: int | None,
    dtype: DTypeLike | None,
    memory_limit: int | str | None,
    pins: Pins,
    report: Callable[[str], None] = lambda _: None,
) -> Study:
    cluster = cluster if isinstance(cluster, Cluster) else Cluster.parse(cluster)
    _check_sizes(batch, seq, pins)
    hardware = _hardware(cluster, pins)
    devices, is_cpu = [cluster.devices[each] for each in hardware.devices], hardware.kernels.is_cpu
    limit = (
        rates.memory_of(devices)
        if memory_limit is None
        else parse_size(memory_limit, "memory_limit")
    )
    dtype = dtype_name(to_torch_dtype(dtype or _usual_dtype(devices)))
    if dtype not in _DTYPES:
        raise unknown_name("dtype", dtype, _DTYPES)
    report("Building the model")
    example = example_of(model, batch, seq)
    report("Capturing a step")
    rehearsal = rehearse(example, getattr(torch, dtype), is_cpu)
    if (rows := rehearsal.workload.rows) != batch:
        raise ArgumentError(
            f"The batch is {batch}, but the inputs of {example.name} have {rows} rows."
        )
    survey = Survey(rehearsal.workload, hardware, pins)
    deadline = time.monotonic() + _SECONDS_TO_SEARCH
    best, *others = survey.run(limit, deadline, report=lambda x: report(f"Trying {x}")).ranked()
    notes = rehearsal.notes + _notes(best, limit, was_cut_short=time.monotonic() > deadline)
    report("Placing the ranks")
    placed = ordering.well_placed(best) if best.needs <= limit else best
    listed = replace(best, hardware=replace(hardware, devices=tuple(sorted(hardware.devices))))
    tokens = batch * seq if seq and "pixel_values" not in example.kwargs else None
    return Study(example, tokens, dtype, limit, [placed, *others], listed, notes, survey)


def check_fit(found: Study, pins: Pins) -> None:
    if found.best.needs > found.limit and not is_all_pinned(pins, found.best.choices):
        least = found.best
        raise PlanError(
            f"No plan fits in {format_size(found.limit)} a rank. The smallest needs "
            f"{format_size(least.needs)}: {staged.in_words(least.choices, least.workload.rows)}."
        )


def is_all_pinned(pins: Pins, choices: Choices) -> bool:
    """A choice that cannot matter need not be."""
    shape = [pins.dp, pins.tp, pins.pp].count(None) <= 1
    virtual = pins.virtual_stages or choices.stages == 1
    zero = pins.zero is not None or choices.dp == 1
    return bool(shape and pins.micro_batch and pins.recompute and virtual and zero)


def _hardware(cluster: Cluster, pins: Pins) -> Hardware:
    """All devices, unless the pinned mesh is smaller."""
    if not (devices := ordering.by_nearness(cluster)):
        raise ClusterError("The cluster has no device of type GPU, XPU, DCU or CPU.")
    if pins.dp and pins.tp and pins.pp:
        devices = ordering.best_of(cluster, devices, (pins.pp, pins.dp, pins.tp))
    overlaps = cluster.devices[devices[0]].is_accelerator or len(cluster.machines) > 1
    return Hardware(cluster, tuple(devices), overlaps)


def _usual_dtype(devices: Sequence[Device]) -> str:
    if not all(each.is_accelerator for each in devices):
        return "float32"
    return "float16" if any(lacks_bfloat16(each.model) for each in devices) else "bfloat16"


def _notes(best: Prediction, limit: int, was_cut_short: bool) -> list[str]:
    cluster, used = best.hardware.cluster, best.hardware.devices
    devices, idle = [cluster.devices[each] for each in used], best.choices.dp - best.workload.rows
    is_oversold = any(0 < each.memory * 2**30 < limit for each in devices)
    notes = {
        f"It uses only the devices {in_ranges(used)}.": len(used) < len(cluster.get_all_devices()),
        f"The batch leaves {counted(idle, 'replica')} without a row.": idle > 0,
        "The memory limit is more than the devices have.": is_oversold,
        f"The search ended after {_SECONDS_TO_SEARCH} s. Pin a choice to narrow it.": was_cut_short,
    }
    return [note for note, applies in notes.items() if applies]


def _check_sizes(batch: int, seq: int | None, pins: Pins) -> None:
    counts: dict[str, Any] = {"batch": batch, "seq": seq}
    counts |= {x: getattr(pins, x) for x in ("dp", "tp", "pp", "micro_batch", "virtual_stages")}
    for name, count in counts.items():
        if (count is not None or name == "batch") and not (isinstance(count, int) and count > 0):
            raise ArgumentError(f"{name} must be a whole number from 1 up, not {count!r}.")
    if batch > _MOST_ROWS or batch * (seq or 1) > _MOST_TOKENS:
        raise ArgumentError(f"A batch may have up to {_MOST_ROWS} rows and {_MOST_TOKENS} tokens.")
    if (seq or 1) > _LONGEST:  # capture works out the positions
        raise ArgumentError(f"seq may be up to {_LONGEST}, not {seq}.")
    known = {"zero": range(4), "recompute": get_args(Recompute), "schedule": get_args(ScheduleName)}
    for name, values in known.items():
        if (value := getattr(pins, name)) not in (None, *values):
            raise unknown_name(name, str(value), map(str, values))
    if batch % ((pins.dp or 1) * (pins.micro_batch or 1)):
        raise ArgumentError(
            f"A batch of {batch} cannot be shared out among {pins.dp or 'any number of'} "
            f"replica(s) in micro-batches of {pins.micro_batch or 'any size'}."
        )
