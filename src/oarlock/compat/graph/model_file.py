"""An inference model is one safetensors file, with its graph as JSON. See docs/formats.md.

Loading calls nothing. The graph can name only oarlock's kernels and PyTorch's tensor functions.
"""

import functools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, fx

from oarlock.base import durable, limited
from oarlock.base.dtypes import dtype_name, to_torch_dtype
from oarlock.base.errors import (
    ArgumentError,
    CheckpointError,
    DamagedCheckpointError,
    MissingCheckpointError,
)
from oarlock.base.words import excerpt
from oarlock.compat.graph.appending import KERNELS
from oarlock.compat.graph.block import Block, stopped
from oarlock.compat.graph.free_size import ROUNDINGS
from oarlock.compat.graph.metadata import (
    PLUMBING,
    Phase,
    StaticMeta,
    static_meta,
    update_static_meta,
)
from oarlock.compat.graph.program import StaticProgram
from oarlock.compat.graph.torch_calls import FACTORIES
from oarlock.compat.graph.variable import OPERATORS, Parameter, Variable
from oarlock.graph.program import InputRole, TensorType, meta_of, update_meta

FORMAT, VERSION = "oarlock-program", 1
_FIELDS = ("persistable", "is_data", "stop_gradient", "lod", "lod_level")
#: A file stores these fields of a node's `StaticMeta`, with its type and an input's key.
_META = ("op", "name", "site", "layer", "effect", "stage", "is_assumption")
_HARMLESS_DUNDERS = ("__getitem__", "T.__get__", "mT.__get__")
#: PyTorch's list of the functions that can be overridden lacks these.
_UNLISTED: list[Any] = [
    *(getattr(Tensor, each) for each in ("new_zeros", "new_ones", "new_full", "unflatten")),
    *(F.hardsigmoid, F.hardswish, torch.normal, torch.rand_like, torch.randn_like),
]
#: Functions with these words in their names reach outside their tensors.
_REFUSED = ("share_memory", "storage", "hook", "backward", "from_file", "dlpack", "sparse")


class InferenceModel(NamedTuple):
    program: StaticProgram
    feeds: Sequence[str]
    fetches: Sequence[str]
    state: Mapping[str, Tensor]


def write(model: InferenceModel, path: Path) -> None:
    tensors = {f"state/{name}": each for name, each in model.state.items()}
    blocks = [_described(block, tensors) for block in model.program.blocks]
    graph = json.dumps(
        {"feeds": model.feeds, "fetches": model.fetches, "blocks": blocks}, separators=(",", ":")
    )
    tensors = {k: x.detach().to("cpu", copy=True).contiguous() for k, x in tensors.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "graph": graph}
    with durable.replacing(path) as file:
        file.write(
            safetensors.torch.save(tensors, metadata | {"checksum": _checksum(graph, tensors)})
        )


def read(path: Path) -> InferenceModel:
    if not path.is_file():
        raise MissingCheckpointError(f"There is no inference model at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {x: file.get_tensor(x) for x in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is damaged, or is no inference model of oarlock's ({excerpt(error)}). For "
            "one of Paddle's, build the program, and load its parameters with io.load_params."
        ) from None
    if metadata.get("format") != FORMAT:
        raise CheckpointError(f"{path} holds tensors, but no inference model.")
    if metadata.get("version") != str(VERSION):
        version = excerpt(metadata.get("version"))
        raise CheckpointError(f"{path} has version {version}. Upgrade oarlock.")
    if metadata.get("checksum") != _checksum(metadata.get("graph", ""), tensors):
        raise DamagedCheckpointError(f"{path} has changed since it was saved.")
    try:
        graph, program = limited.parse_json(metadata["graph"]), StaticProgram()
        for each in graph["blocks"][1:]:
            Block(program, program.blocks[each["parent"]])
        for block, each in zip(program.blocks, graph["blocks"], strict=True):
            _restore(block, each, tensors)
        state = {k.removeprefix("state/"): x for k, x in tensors.items() if k.startswith("state/")}
        feeds, fetches = (
            [program.global_block().var(x).name for x in graph[key]] for key in ("feeds", "fetches")
        )
        return InferenceModel(program, feeds, fetches, state)
    except Exception as error:  # no part of a graph is trusted to be of its kind
        why = excerpt(error)
        raise DamagedCheckpointError(f"The graph in {path} cannot be used: {why}") from error


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    overridable = (x for each in torch.overrides.get_overridable_functions().values() for x in each)
    theirs = {
        torch.overrides.resolve_name(x) or "_": x for x in (*overridable, *FACTORIES, *_UNLISTED)
    }
    return (
        {name: function for name, function in theirs.items() if _is_harmless(name)}
        | {f"operator.{each.__name__}": each for each in (*OPERATORS, operator.getitem)}
        | {f"math.{each.__name__}": each for each in ROUNDINGS}
        | {"stop_gradient": stopped, **KERNELS}
    )


def _is_harmless(name: str) -> bool:
    last = name.rpartition(".")[2]
    is_public = not (last.startswith("_") or last.endswith("_") or any(x in name for x in _REFUSED))
    return is_public or name.removeprefix("torch.Tensor.") in _HARMLESS_DUNDERS


def _checksum(graph: str, tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(graph.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {TensorType.of(tensor)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _described(block: Block, tensors: dict[str, Tensor]) -> dict[str, Any]:
    numbers = {node: number for number, node in enumerate(block.body.graph.nodes)}
    names = {function: name for name, function in _functions().items()}

    def encoded(value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case fx.Node():
                return {"node": numbers[value]}
            case Block():
                return {"block": value.idx}
            case Tensor():
                tensors[key := f"constant/{len(tensors)}"] = value
                return {"tensor": key}
            case torch.dtype():
                return {"dtype": dtype_name(value)}
            case TensorType():
                return {"type": encoded(list(value))}
            case list():
                return [*map(encoded, value)]
            case tuple():
                return {"tuple": [*map(encoded, value)]}
            case dict():
                return {"dict": {name: encoded(each) for name, each in value.items()}}
            case slice():
                return {"slice": encoded([value.start, value.stop, value.step])}
            case _ if value is ...:
                return {"ellipsis": None}
        raise ArgumentError(f"An operator's argument {value!r} cannot be saved.")

    def node_as_json(node: fx.Node) -> dict[str, Any]:
        static = static_meta(node)
        # A model is passed around, and its author's folders are nobody's business.
        fields = static._replace(site=Path(static.site).name)._asdict()
        kept = {key: fields[key] for key in _META if fields[key] != getattr(PLUMBING, key)}
        kept |= {"key": meta_of(node).key} if node.op == "placeholder" else {}
        meta = encoded(kept | {"type": meta_of(node).type})
        if node.op == "placeholder":
            return {"input": meta_of(node).role, "meta": meta}
        if node.target not in names:
            raise ArgumentError(
                f"The operator {static_meta(node).op}, made at {static_meta(node).site}, cannot be "
                "saved: loading it would mean running code that the file names."
            )
        return {
            "call": names[node.target],
            "arguments": encoded([node.args, node.kwargs]),
            "meta": meta,
        }

    return {
        "parent": block.parent_idx,
        "variables": {
            name: {"type": encoded(each.tensor_type), "is_parameter": isinstance(each, Parameter)}
            | {field: getattr(each, field) for field in _FIELDS}
            for name, each in block.variables.items()
        },
        "nodes": [*map(node_as_json, numbers)],
        "values": {name: numbers[node] for name, node in block.values.items()},
        "arguments": block.arguments,
        "results": block.results,
    }


def _restore(block: Block, described: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    nodes: list[fx.Node] = []
    makers: dict[str, Callable[[Any], Any]] = {
        "node": nodes.__getitem__,
        "block": block.program.block,
        "tensor": tensors.__getitem__,
        "dtype": to_torch_dtype,
        "type": lambda parts: TensorType(*decoded(parts)),
        "tuple": lambda items: tuple(decoded(items)),
        "dict": lambda items: {name: decoded(each) for name, each in items.items()},
        "slice": lambda parts: slice(*decoded(parts)),
        "ellipsis": lambda _: ...,
    }

    def decoded(value: Any) -> Any:
        if isinstance(value, dict):
            ((kind, content),) = value.items()
            return makers[kind](content)
        return [*map(decoded, value)] if isinstance(value, list) else value

    for name, fields in described["variables"].items():
        variable = (Parameter if fields["is_parameter"] else Variable)(
            block, name, decoded(fields["type"])
        )
        for field in _FIELDS:
            setattr(variable, field, fields[field])
        block.declare(variable)
    for each in described["nodes"]:
        meta = decoded(each["meta"])
        if "input" in each:
            nodes.append(
                block.body.add_input(str(meta["key"]), InputRole(each["input"]), meta["type"])
            )
        else:
            nodes.append(_call(block, each["call"], *decoded(each["arguments"])))
        update_meta(nodes[-1], type=meta.get("type"))
        update_static_meta(nodes[-1], **{key: meta[key] for key in _META if key in meta})
    block.values = {name: nodes[number] for name, number in described["values"].items()}
    block.arguments, block.results = described["arguments"], described["results"]


def _call(block: Block, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> fx.Node:
    """Append a stored call, after checking its keywords and index, which become part of generated
    source.
    """
    if (function := _functions().get(name)) is None:
        raise ValueError(f"it calls {name!r}, which is no operator that this release may run")
    is_item = function is operator.getitem
    if not all(map(str.isidentifier, kwargs)) or (is_item and type(args[1]) is not int):
        raise ValueError(f"its call of {name} is malformed")
    return block.add(function, args, kwargs, meta=StaticMeta(phase=Phase.FORWARD))
