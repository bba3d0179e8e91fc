"""Captures a step without a job, and of a deep model only the layers that differ."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock.base.errors import CaptureError
from oarlock.planner.models import Example
from oarlock.planner.problem import OptimizerTraits
from oarlock.planner.workload import Workload, recomputable_layers, repeated_layers
from oarlock.program import _torch
from oarlock.program.capture import WAY_OUT, capture
from oarlock.program.causal_masks import CausalMasks, attention_arguments
from oarlock.program.program import TensorType
from oarlock.program.recompute import rederive_weights
from oarlock.program.recorder import Recorder
from oarlock.program.trees import flatten

_ADAMS_STATE = 2
_NUMBERING = re.compile("layer|block|idx|index|(^|_)id$")
StandIns = dict[str, list[tuple[str, str]]]


class _FusedAttention(TorchFunctionMode):
    """An accelerator drops attention's weights inside its kernel, which a CPU's cannot do."""

    has_dropped = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        given = attention_arguments(args, kwargs)
        self.has_dropped |= bool(given.pop("dropout_p", 0))
        return func(**given)


@dataclass(frozen=True)
class Rehearsal:
    workload: Workload
    #: What the user should know of the prediction.
    notes: list[str] = field(default_factory=list)


def rehearse(example: Example, dtype: torch.dtype, is_cpu: bool) -> Rehearsal:
    """The optimizer is taken to be Adam."""
    with contextlib.suppress(CaptureError), _shortened(example.model) as stand_ins:
        # It fails for a model that counts on its number of layers.
        found = _rehearse(example, dtype, is_cpu, stand_ins)
        if stand_ins.keys() <= set(found.workload.layers.names):
            return found
    try:
        return _rehearse(example, dtype, is_cpu, {})
    except CaptureError as error:
        raise type(error)(str(error).removesuffix(WAY_OUT).rstrip()) from error.__cause__


def _rehearse(example: Example, dtype: torch.dtype, is_cpu: bool, stand_ins: StandIns) -> Rehearsal:
    model, cpu, attention = example.model, torch.device("cpu"), _FusedAttention()
    leaves, spec = flatten((example.args, dict(example.kwargs)))

    def step(tensors: list[Tensor], recorder: Recorder) -> tuple[Tensor, Tensor]:
        given = iter(tensors)
        filled = [next(given) if isinstance(each, Tensor) else each for each in leaves]
        args, kwargs = _torch.pytree.tree_unflatten(filled, spec)
        inputs, label = (args[:-1], args[-1:]) if args[1:] else (args, ())
        with (
            torch.autocast("cpu", dtype, enabled=dtype.itemsize == 2),
            contextlib.nullcontext() if is_cpu else attention,
            CausalMasks(recorder, glances=True),
        ):
            returned = example.loss(model(*inputs, **kwargs), *label)
        loss = returned[0] if isinstance(returned, tuple) else returned
        return loss, loss

    state: dict[str, Tensor] = dict([*model.named_parameters(), *model.named_buffers()])
    trained = [key for key, each in state.items() if each.requires_grad]
    batch = [TensorType.of(each) for each in leaves if isinstance(each, Tensor)]
    program = capture(step, [model], state, trained, batch, cpu).program
    rederive_weights(program)
    workload = Workload(
        program,
        cpu if is_cpu else torch.device("cuda"),
        OptimizerTraits(dict.fromkeys(trained, _ADAMS_STATE)),
        repeated_layers(model),
        recomputable_layers(model),
        fuses=not is_cpu,
        stand_ins=stand_ins,
    )
    note = (
        "Attention's dropout is predicted as fused. to_static unfuses it, which takes more time "
        "and much more memory: set it to 0."
    )
    return Rehearsal(workload, [note] * attention.has_dropped)


@contextlib.contextmanager
def _shortened(model: nn.Module) -> Iterator[StandIns]:
    """Each series keeps its first layer, and as many more as it takes to have one of each kind."""
    series: dict[str, list[str]] = defaultdict(list)
    for name in repeated_layers(model):
        series[name.rpartition(".")[0]].append(name)
    stand_ins: StandIns = {}
    with contextlib.ExitStack() as undo:
        for path, names in series.items():
            children = _torch.call_tables(model.get_submodule(path))[0]
            likes = _likes(dict(zip(names, children.values(), strict=False)))
            kept = 1 + max(map(names.index, set(likes.values())))
            if kept < len(names) == len(children):
                stand_ins[names[kept - 1]] = [
                    (names[kept - 1],) * 2,
                    *((x, likes[x]) for x in names[kept:]),
                ]
                undo.callback(children.update, dict(children))
                for name in list(children)[kept:]:
                    del children[name]
        yield stand_ins


def _likes(layers: Mapping[str, nn.Module]) -> dict[str, str]:
    """For each, the earliest of its kind. The first is alone: it makes what the others share."""
    earliest: dict[Hashable, str] = {}
    owners = {id(x): name for name, layer in layers.items() for x in layer.parameters()}
    is_apart = len(owners) == sum(len([*each.parameters()]) for each in layers.values())
    return {
        name: earliest.setdefault(_kind_of(layer), name) if index and is_apart else name
        for index, (name, layer) in enumerate(layers.items())
    }


def _kind_of(layer: nn.Module) -> Hashable:
    """Its structure and its settings, but for those that number it."""
    parts: list[Sequence[Any]] = [(x.shape, x.dtype, x.requires_grad) for x in layer.parameters()]
    for module in layer.modules():
        plain = ((k, x) for k, x in vars(module).items() if type(x) in (bool, str, int))
        parts.append(
            (
                type(module),
                *((k, x) for k, x in plain if type(x) is not int or not _NUMBERING.search(k)),
            )
        )
    return tuple(parts)
