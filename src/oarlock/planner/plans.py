"""`Plan`: what the planner chose and predicts, and its JSON."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, TypeAlias, TypeVar

import pydantic
from pydantic import FailFast, Field

from oarlock.base import durable, limited
from oarlock.base.errors import PlanError
from oarlock.base.words import excerpt
from oarlock.graph.program import InputRole, meta_of, type_of
from oarlock.planner.report import text as plan_text
from oarlock.spmd.pipeline.schedules import ScheduleName
from oarlock.spmd.placement import parse_placement
from oarlock.spmd.rules.rule import OperatorStrategy
from oarlock.spmd.sharding import ParameterSharding, ProgramSharding
from oarlock.spmd.use_def import UseDefGraph

VERSION = 2
#: A plan must fit with this much to spare, for the scratch memory of kernels.
HEADROOM = 1.05
Recompute: TypeAlias = Literal["none", "selective", "full"]
_FORMAT = "oarlock-plan"
_MOST_BYTES, _MOST_OBJECTS = 2**27, 2**21

_T = TypeVar("_T")
_List = Annotated[list[_T], FailFast()]
_Index = Annotated[int, Field(ge=0, le=2**24)]
_Count = Annotated[int, Field(ge=1, le=2**24)]
_Size = Annotated[int, Field(ge=0, le=2**128)]
_ONE = r"(R|P|S[0-9]{1,2}/[1-9][0-9]{0,18}x[1-9][0-9]{0,18})"
_PlacementText = Annotated[str, Field(pattern=f"^{_ONE}$")]
_OptionText = Annotated[str, Field(pattern=f"^({_ONE} )*->( {_ONE})*$")]


@dataclass(frozen=True)
class TensorPlan:
    shape: _List[_Size]
    #: For each axis of the mesh.
    stored: _List[_PlacementText]
    updated: _List[_PlacementText]
    #: The stage of the pipeline that holds it.
    stage: _Index = 0

    @property
    def parameter_sharding(self) -> ParameterSharding:
        return ParameterSharding(
            *(tuple(map(parse_placement, x)) for x in (self.stored, self.updated))
        )


@dataclass(frozen=True)
class Traffic:
    collective: str
    axis: int
    count: _Size
    nbytes: _Size


@dataclass(frozen=True)
class Pipeline:
    """How a step runs in micro-batches. The plan's first axis is then that of the stages."""

    schedule: ScheduleName
    virtual_stages: Annotated[int, Field(ge=1, le=2**12)]
    micro_batches: _Count
    #: The rows of one, over all ranks. Another batch is cut into no larger ones.
    rows: _Size
    #: Among a stage's axes, the one along which the batch is cut, and its ZeRO level.
    data_axis: _Index | None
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
    mesh: Annotated[list[_Count], Field(min_length=1, max_length=64)]
    ranks: _List[_Index]
    #: How it was found, in a few words.
    origin: str
    parameters: dict[str, TensorPlan]
    #: Predicted for one step; None for one that runs eagerly.
    step_seconds: float | None
    #: Predicted for the fullest rank at its peak, by kind, in bytes.
    memory: dict[str, _Size]
    memory_limit: _Size
    collectives: _List[Traffic] = field(default_factory=list)
    #: The operators that have no sharding rule, and so run whole on every rank.
    replicated_operators: _List[str] = field(default_factory=list)
    #: The program that `operators` are for, and each one's option on each axis.
    fingerprint: str = ""
    operators: dict[str, _List[_OptionText]] = field(default_factory=dict)
    bucket_bytes: Annotated[_Size, Field(ge=1)] = 1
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
    def parameter_shardings(self) -> dict[str, ParameterSharding]:
        """Where each parameter is stored and updated."""
        return {key: each.parameter_sharding for key, each in self.parameters.items()}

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
            content = limited.parse_json(text, _MOST_OBJECTS)
            if not isinstance(content, dict) or content.pop("format", None) != _FORMAT:
                raise ValueError(f'it lacks "format": "{_FORMAT}"')
            if (version := content.pop("version", None)) not in range(1, VERSION + 1):
                raise ValueError(
                    f"it has version {version!r:.40}, and this release reads up to {VERSION}"
                )
            plan = _SCHEMA.validate_python(content)
            if len(plan.ranks) != math.prod(plan.mesh):
                raise ValueError(f"it has {len(plan.ranks)} rank(s) for a mesh of {plan.mesh}")
            return plan
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            where = excerpt(".".join(map(str, fault["loc"])))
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
            return Plan.from_json(limited.read_bytes(Path(path), _MOST_BYTES))
        except (OSError, PlanError) as error:
            raise PlanError(f"Cannot read {path}. {error}") from None
        except ValueError as error:
            raise PlanError(f"Cannot read {path}: {error}.") from None

    def __repr__(self) -> str:
        return plan_text.text_of(self)


_SCHEMA = pydantic.TypeAdapter(Plan)


def parameters_under(use_def: UseDefGraph, sharding: ProgramSharding) -> dict[str, TensorPlan]:
    return {
        meta_of(node).key: TensorPlan(
            [*type_of(node).shape],
            *([*map(str, each)] for each in sharding.parameter_sharding(node)),  # type: ignore[arg-type]
        )
        for node in use_def.inputs
        if meta_of(node).role is InputRole.PARAMETER
    }


def operators_under(use_def: UseDefGraph, sharding: ProgramSharding) -> dict[str, list[str]]:
    return {node.name: [str(axis[node.name]) for axis in sharding.axes] for node in use_def.nodes}


def sharding_of(plan: Plan) -> ProgramSharding:
    texts = {text for options in plan.operators.values() for text in options}
    parsed = {
        text: OperatorStrategy(
            *(tuple(map(parse_placement, side.split())) for side in text.split("->"))
        )
        for text in texts
    }
    axes = [
        {name: parsed[each[axis]] for name, each in plan.operators.items() if each[axis:]}
        for axis in range(len(plan.stage_mesh))
    ]
    keeps_weights = plan.pipeline is not None and plan.pipeline.zero < 3
    return ProgramSharding(
        tuple(plan.stage_mesh), axes, plan.bucket_bytes, plan.regather, keeps_weights
    )
