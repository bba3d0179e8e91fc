"""`Plan`: what the planner chose and predicts, as a table and as JSON."""

import dataclasses
import json
import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

from oarlock.base import durable
from oarlock.base.errors import PlanError, in_ranges
from oarlock.base.sizes import format_size
from oarlock.program.program import Role, type_of
from oarlock.spmd.flow import Flow
from oarlock.spmd.placement import Cut, Placement, parse_placement
from oarlock.spmd.rules.rule import Option
from oarlock.spmd.schedules import ScheduleName
from oarlock.spmd.sharding import Residence, Sharding

VERSION = 2
#: A plan must fit with this much to spare, for the scratch memory of kernels.
HEADROOM = 1.05
Recompute: TypeAlias = Literal["none", "selective", "full"]
_FORMAT = "oarlock-plan"
_MOST_ROWS = 40

_ONE = r"(R|P|S\d+/[1-9]\d*x[1-9]\d*)"
_PlacementText = Annotated[str, Field(pattern=f"^{_ONE}$")]
_OptionText = Annotated[str, Field(pattern=f"^({_ONE} )*->( {_ONE})*$")]


@dataclass(frozen=True)
class TensorPlan:
    shape: list[int]
    #: For each axis of the mesh.
    stored: list[_PlacementText]
    updated: list[_PlacementText]
    #: The stage of the pipeline that holds it.
    stage: NonNegativeInt = 0

    @property
    def residence(self) -> Residence:
        return Residence(*(tuple(map(parse_placement, x)) for x in (self.stored, self.updated)))


@dataclass(frozen=True)
class Traffic:
    collective: str
    axis: int
    count: int
    nbytes: int


@dataclass(frozen=True)
class Pipeline:
    """How a step runs in micro-batches. The plan's first axis is then that of the stages."""

    schedule: ScheduleName
    virtual_stages: PositiveInt
    micro_batches: PositiveInt
    #: The rows of one, over all ranks. Another batch is cut into no larger ones.
    rows: NonNegativeInt
    #: Among a stage's axes, the one along which the batch is cut, and its ZeRO level.
    data_axis: NonNegativeInt | None
    zero: Literal[0, 1, 2, 3]
    recompute: Recompute
    #: Whether its other axes cut all matrices, and never gather them.
    is_tensor_parallel: bool


@dataclass(frozen=True, repr=False)
class Plan:
    """How a step is sharded, and what that is predicted to cost. Print it for a summary.

    `Strategy({"plan": plan})` runs it again, and takes a saved plan's path too.
    """

    #: The length of each axis, and the ranks row by row.
    mesh: Annotated[list[PositiveInt], Field(min_length=1)]
    ranks: list[int]
    #: How it was found, in a few words.
    origin: str
    parameters: dict[str, TensorPlan]
    #: Predicted for one step; None for one that runs eagerly.
    step_seconds: float | None
    #: Predicted for the fullest rank at its peak, by kind, in bytes.
    memory: dict[str, int]
    memory_limit: int
    collectives: list[Traffic] = field(default_factory=list)
    #: The operators that have no sharding rule, and so run whole on every rank.
    replicated_operators: list[str] = field(default_factory=list)
    #: The program that `operators` are for, and each one's option on each axis.
    fingerprint: str = ""
    operators: dict[str, list[_OptionText]] = field(default_factory=dict)
    bucket_bytes: PositiveInt = 1
    regather: bool = False
    overlaps: bool = False
    keeps_buffers: bool = False
    pipeline: Pipeline | None = None
    #: What its matrix products were predicted in.
    dtype: str | None = None

    @property
    def stages(self) -> int:
        """Those of its pipeline; 1 if it has none."""
        return self.mesh[0] if self.pipeline else 1

    @property
    def stage_mesh(self) -> list[int]:
        """The axes within a stage, to which placements refer."""
        return self.mesh[1:] if self.pipeline else self.mesh

    @property
    def fits(self) -> bool:
        """Whether the peak is under the limit, with 5% to spare."""
        return math.ceil(self.peak_bytes * HEADROOM) <= self.memory_limit

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of the fullest rank's tensors."""
        return sum(self.memory.values())

    def to_json(self) -> str:
        """One line for each parameter and operator."""
        content = {"format": _FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        lines = []
        for name, value in content.items():
            text = json.dumps(value)
            if name in ("parameters", "operators"):
                rows = (f"\n    {json.dumps(key)}: {json.dumps(x)}" for key, x in value.items())
                text = f"{{{','.join(rows)}\n  }}"
            lines.append(f'  "{name}": {text}')
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @staticmethod
    def from_json(text: str | bytes) -> "Plan":
        """The reverse of `to_json`."""
        try:
            content = json.loads(text)
            if not isinstance(content, dict) or content.pop("format", None) != _FORMAT:
                raise ValueError(f'it lacks "format": "{_FORMAT}"')
            if (version := content.pop("version", None)) not in range(1, VERSION + 1):
                raise ValueError(
                    f"it has version {version}, and this release reads up to {VERSION}"
                )
            return _SCHEMA.validate_python(content)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            raise PlanError(f"This is not a valid plan: {where}: {fault['msg']}.") from None
        except ValueError as error:
            raise PlanError(f"This is not a valid plan: {error}.") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON. Any number of ranks may do so at once."""
        with durable.replacing(durable.checked_path(path)) as file:
            file.write(self.to_json().encode())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Reads what `save` wrote."""
        try:
            return Plan.from_json(Path(path).read_bytes())
        except (OSError, PlanError) as error:
            raise PlanError(f"Cannot read {path}. {error}") from None

    def __repr__(self) -> str:
        mesh = "x".join(map(str, self.mesh))
        lines = [f"Mesh {mesh}: {self.origin}.", "", *_aligned(self._rows()), ""]
        lines += self._stages()
        for each in self.collectives:
            axis = f" on axis {each.axis}" * (len(self.mesh) > 1)
            lines.append(
                f"{each.count} x {each.collective}{axis}, {format_size(each.nbytes)} in all"
            )
        if self.replicated_operators:
            lines.append(f"Replicated for want of a rule: {', '.join(self.replicated_operators)}")
        if self.step_seconds is not None:
            lines.append(f"Predicted step: {self.step_seconds * 1e3:,.1f} ms")
        kinds = ", ".join(f"{kind} {format_size(x)}" for kind, x in self.memory.items() if x)
        peak, limit = format_size(self.peak_bytes), format_size(self.memory_limit)
        return "\n".join([*lines, f"Predicted memory: {peak} of {limit} a rank ({kinds})"])

    def _rows(self) -> list[tuple[str, ...]]:
        """Layers that differ only in their number, and are placed alike, share a row."""
        alike = defaultdict(list)
        for key, each in self.parameters.items():
            stored, updated = (", ".join(map(_in_words, x)) for x in each.residence)
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", key)
            alike[pattern, str(each.shape), stored, updated].append(key)
        rows = [(_joint_name(keys), *rest) for (_, *rest), keys in alike.items()]
        more = [(f"and {len(rows) - _MOST_ROWS} more", "", "", "")] * (len(rows) > _MOST_ROWS)
        return [("Parameter", "Shape", "Stored", "Updated"), *rows[:_MOST_ROWS], *more]

    def _stages(self) -> list[str]:
        held = defaultdict(list)
        for key, each in self.parameters.items():
            held[each.stage].append(re.sub(r"((?<![^.])\d+)\..*|\.[^.]*$", r"\1", key))
        lines = [f"Stage {x}: {_in_short(held[x])}" for x in range(self.stages) if self.stages > 1]
        return [*lines[:_MOST_ROWS], ""] if lines else []


_SCHEMA = pydantic.TypeAdapter(Plan)


def parameters_under(flow: Flow, sharding: Sharding) -> dict[str, TensorPlan]:
    return {
        node.meta["key"]: TensorPlan(
            [*type_of(node).shape],
            *([*map(str, each)] for each in sharding.residence(node)),  # type: ignore[arg-type]
        )
        for node in flow.inputs
        if node.meta["role"] is Role.PARAMETER
    }


def operators_under(flow: Flow, sharding: Sharding) -> dict[str, list[str]]:
    return {node.name: [str(axis[node.name]) for axis in sharding.axes] for node in flow.nodes}


def sharding_of(plan: Plan) -> Sharding:
    texts = {text for options in plan.operators.values() for text in options}
    parsed = {
        text: Option(*(tuple(map(parse_placement, side.split())) for side in text.split("->")))
        for text in texts
    }
    axes = [
        {name: parsed[each[axis]] for name, each in plan.operators.items() if each[axis:]}
        for axis in range(len(plan.stage_mesh))
    ]
    keeps_weights = plan.pipeline is not None and plan.pipeline.zero < 3
    return Sharding(tuple(plan.stage_mesh), axes, plan.bucket_bytes, plan.regather, keeps_weights)


def _in_short(layers: list[str]) -> str:
    """
    >>> _in_short(["wte", "h.0", "h.0", "h.1", "h.4"])
    'wte, h.{0,1,4}'
    """
    alike = defaultdict(list)
    for each in dict.fromkeys(layers):
        alike[re.sub(r"(?<![^.])\d+$", "*", each)].append(each)
    return ", ".join(map(_joint_name, alike.values()))


def _joint_name(keys: list[str]) -> str:
    """
    >>> _joint_name(["h.0.w", "h.1.w", "h.2.w", "h.5.w"])
    'h.{0-2,5}.w'
    """
    parts = (set(column) for column in zip(*(key.split(".") for key in keys), strict=True))
    return ".".join(
        f"{{{in_ranges(map(int, x)).replace(' ', '')}}}" if len(x) > 1 else x.pop() for x in parts
    )


def _in_words(placement: Placement) -> str:
    if not isinstance(placement, Cut):
        return "Replicate"
    return f"Shard({placement.dim})" + f" in {placement.groups} groups" * (placement.groups > 1)


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
