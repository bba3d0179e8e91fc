"""These protocols say what a checkpoint asks of the live objects that it is given.

Anything with `state_dict` and `load_state_dict` will do. Modules and optimizers get more care, so
that their keys depend on parameter names alone. Higher layers may implement the protocols here, or
`Streamed`.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn, optim

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.checkpoint.manifest import KeyPath, key_of
from oarlock.checkpoint.streamed import Deferred, Streamed
from oarlock.tensor._torch import local_of

# What `torch.compile` and activation checkpointing put between a module and its name.
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_TORCH_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@runtime_checkable
class PlacesState(Protocol):
    """Such an optimizer may shard its state differently from the parameter."""

    def empty_state(self, parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor: ...


@runtime_checkable
class HasParts(Protocol):
    """Such an object holds several. The part named "" takes its key, and the rest lie beside it."""

    def checkpoint_parts(self, is_saving: bool) -> dict[str, Any]: ...


@runtime_checkable
class ExposesState(Protocol):
    """Such an object, like a static program, points to state that lives elsewhere."""

    def live_state(self) -> dict[str, Any]: ...


def parts_of(whole: HasParts, path: KeyPath, state: Any, is_saving: bool) -> dict[KeyPath, Any]:
    """Return the parts by path, but for an optimizer that has a key of its own in `state`."""
    others = state.values() if isinstance(state, Mapping) else ()
    named = [each.param_groups for each in others if isinstance(each, optim.Optimizer)]
    return {
        (*path[:-1], key_of((*path[-1:], name))) if name else path: part
        for name, part in whole.checkpoint_parts(is_saving).items()
        if not any(getattr(part, "param_groups", None) is each for each in named)
    }


def module_of(value: object, is_saving: bool) -> nn.Module | None:
    """Return the value if it is a module, or its main part if that is one."""
    if isinstance(value, HasParts):
        value = value.checkpoint_parts(is_saving).get("")
    return value if isinstance(value, nn.Module) else None


def may_be_model(value: object) -> bool:
    return isinstance(value, nn.Module | HasParts) or (
        isinstance(value, Mapping) and not is_plain(value)
    )


def is_stateful(value: object) -> bool:
    methods = ("state_dict", "load_state_dict")
    return not isinstance(value, type) and all(hasattr(value, each) for each in methods)


def is_plain(value: object) -> bool:
    """Return whether the value holds no tensor, array or live object."""
    if isinstance(value, Mapping | list | tuple):
        return all(map(is_plain, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, int | float | str | None):
        return True
    kinds = Tensor, np.ndarray, torch.Generator, Deferred, Streamed, ExposesState
    return not (isinstance(value, kinds) or is_stateful(value))


def branches_of(value: Any) -> Mapping[str | int, Any] | None:
    """Return a container's items if they get keys of their own, and otherwise None."""
    if isinstance(value, list | tuple):
        return None if is_plain(value) else dict(enumerate(value))
    if not isinstance(value, Mapping) or not value or is_stateful(value):
        return None
    has_names = all(type(each) is str for each in value)
    # Plain values under numbers, such as a scheduler's milestones, are one value.
    is_indexed = all(type(each) in (str, int) for each in value) and not is_plain(value)
    return value if has_names or is_indexed else None


def checked_state(state: object) -> None:
    if not (isinstance(state, Mapping | ExposesState) or is_stateful(state)):
        raise ArgumentTypeError(
            f'The state must be a dict such as {{"model": model}}, not a {type(state).__name__}.'
        )


def unwrapped(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, _TORCH_WRAPPERS):
            module = module.module
        elif [name for name, _ in module.named_children()] == ["_orig_mod"]:
            module = module.get_submodule("_orig_mod")
        else:
            return module


def module_state(module: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Yield each item's name in a checkpoint, its key in the module, and its value."""
    for key, value in module.state_dict(keep_vars=True).items():
        yield ".".join(_without_wrappers(module, key)), key, value


def _without_wrappers(owner: object, key: str) -> Iterator[str]:
    *parents, last = key.split(".")
    for name in parents:
        if name not in _WRAPPER_NAMES and not isinstance(owner, _TORCH_WRAPPERS):
            yield name
        owner = getattr(owner, name, None)
    yield last


def memory_of(tensor: Tensor) -> Hashable:
    """Return an identity that tied tensors share, as do a parameter and its `state_dict` entry."""
    local = local_of(tensor)
    if local.layout is not torch.strided:
        return id(tensor)
    view = local.storage_offset(), local.shape, local.stride(), local.dtype, local.is_conj()
    return local.untyped_storage(), view, tensor.shape


class TensorNames:
    """This index records the keys under which each tensor appears in the state."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, list[str]] = {}

    def add(self, tensor: Tensor, path: KeyPath) -> list[str]:
        (keys := self._keys.setdefault(memory_of(tensor), [])).append(key_of(path))
        return keys

    def of_parameters(self, optimizer: optim.Optimizer, path: KeyPath) -> list[list[list[str]]]:
        """Return, for each group of the optimizer, the names of each of its parameters."""
        names = []
        for number, group in enumerate(optimizer.param_groups):
            names.append([self._keys.get(memory_of(each), []) for each in group["params"]])
            for index, parameter in enumerate(group["params"]):
                if not names[-1][index] and "param_names" in group:
                    names[-1][index] = [group["param_names"][index]]
                if not names[-1][index]:
                    raise ArgumentError(
                        f"Parameter {index} of group {number} of {key_of(path) or 'the optimizer'} "
                        f"(shape {list(parameter.shape)}) has no name. Put the model that has it "
                        'beside the optimizer: {"model": model, "optimizer": optimizer}.'
                    )
        return names
