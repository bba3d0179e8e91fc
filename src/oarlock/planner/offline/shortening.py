"""A deep model is shortened to one layer of each kind, for as long as it is being captured."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn

from oarlock.graph import _torch
from oarlock.planner.lowering.workload import repeated_layers

_NUMBERING = re.compile("layer|block|idx|index|(^|_)id$|drop|^p$|^scaling$")
_PLAIN = (bool, str, int, float, tuple)
#: For the last captured layer of a series, this lists it and the layers after it, each with the
#: captured layer that represents it.
Represented: TypeAlias = dict[str, list[tuple[str, str]]]


def kinds_of_layers(
    model: nn.Module, run_forward: Callable[[Callable[[], None]], object]
) -> dict[str, Hashable]:
    """Layers of one kind have the same structure and settings, and are given the same shapes.

    Only the first of each kind runs. The others repeat what it returned, so depth costs little.
    `run_forward` is given a function to call when forward has ended, before its capture has.
    """
    layers = {name: model.get_submodule(name) for name in repeated_layers(model)}
    calls: dict[str, list[Hashable]] = {name: [] for name in layers}
    twins = _twins(layers)
    returned: dict[Hashable, Any] = {}

    def run_once(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        leaves = _torch.pytree.tree_leaves((args, kwargs))
        shapes = tuple((each.shape, each.dtype) for each in leaves if isinstance(each, Tensor))
        calls[name].append(call := (twins[name], shapes))
        if call not in returned:
            returned[call] = forward(*args, **kwargs)
        return returned[call]

    kinds: dict[str, Hashable] = {}

    def keep_kinds() -> None:
        """Capture will undo the changes to `calls`, because the model can reach it."""
        kinds.update({name: tuple(each) or name for name, each in calls.items()})

    with contextlib.ExitStack() as undo:
        for name, layer in layers.items():
            # Capture takes time for each module and weight, so similar layers share the first's.
            children = _torch.children_of(layer)
            undo.callback(children.update, dict(children))
            children.update(_torch.children_of(layers[twins[name]]))
            if "forward" not in vars(layer):
                vars(layer)["forward"] = functools.partial(run_once, name, layer.forward)
                undo.callback(vars(layer).pop, "forward")
        if layers:
            run_forward(keep_kinds)
    return kinds


@contextlib.contextmanager
def shortened(model: nn.Module, kinds: Mapping[str, Hashable]) -> Iterator[Represented]:
    """Each series keeps its first layer, and as many more as it takes to have one of each kind."""
    series: dict[str, list[str]] = defaultdict(list)
    for name in kinds:
        series[name.rpartition(".")[0]].append(name)
    represented: Represented = {}
    with contextlib.ExitStack() as undo:
        for path, names in series.items():
            children = _torch.children_of(model.get_submodule(path))
            representatives = _representatives(
                dict(zip(names, children.values(), strict=False)), kinds
            )
            kept = 1 + max(map(names.index, set(representatives.values())))
            if kept < len(names) == len(children):
                last = names[kept - 1]
                represented[last] = [(last, last), *((x, representatives[x]) for x in names[kept:])]
                undo.callback(children.update, dict(children))
                for name in list(children)[kept:]:
                    del children[name]
        yield represented


def _representatives(
    layers: Mapping[str, nn.Module], kinds: Mapping[str, Hashable]
) -> dict[str, str]:
    """Map each layer to the earliest of its kind.

    The very first layer represents only itself, because it computes what the others share.
    """
    earliest: dict[Hashable, str] = {}
    owners = {id(x): name for name, layer in layers.items() for x in layer.parameters()}
    is_apart = len(owners) == sum(len([*each.parameters()]) for each in layers.values())
    return {
        name: earliest.setdefault(kinds[name], name) if index and is_apart else name
        for index, name in enumerate(layers)
    }


def _twins(layers: Mapping[str, nn.Module]) -> dict[str, str]:
    """Map each layer to the first that has its structure."""
    first: dict[Hashable, str] = {}
    return {name: first.setdefault(_structure(layer), name) for name, layer in layers.items()}


def _structure(layer: nn.Module) -> Hashable:
    """Describe a layer's modules and settings, but for settings that vary with its depth."""
    parts: list[Sequence[Any]] = [(x.shape, x.dtype, x.requires_grad) for x in layer.parameters()]
    for name, module in layer.named_modules():
        plain = ((k, x) for k, x in vars(module).items() if type(x) in _PLAIN)
        settings = (
            (k, repr(x))
            for k, x in plain
            if type(x) in (bool, str, tuple) or not _NUMBERING.search(k)
        )
        parts.append((name, type(module), *settings))
    return tuple(parts)
