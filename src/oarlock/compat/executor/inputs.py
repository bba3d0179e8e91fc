"""This module gathers a run's inputs: its checked feed, and its state from the scope."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.base.dtypes import dtype_name
from oarlock.base.eager import to_variable
from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.compat.executor.selection import Selection
from oarlock.compat.graph.free_size import FREE
from oarlock.compat.graph.program import DEVICE, ROWS, fits, held_in
from oarlock.compat.graph.scope import Scope
from oarlock.compat.graph.sequences import Sequences
from oarlock.compat.graph.state import lod_key
from oarlock.compat.graph.variable import Variable
from oarlock.graph.program import InputRole, TensorType, meta_of
from oarlock.sparse.lod import LoDTensor

Inputs = dict[str, Any]


class Feeds:
    """This class checks and converts the feeds that a selection reads."""

    def __init__(self, selection: Selection) -> None:
        block, read = selection.block, {meta_of(x).key: x for x in selection.nodes}
        data = (each for each in block.vars.values() if each.is_data)
        self.variables = [x for x in data if x.name in read or lod_key(x.name) in read]
        self._needs_lod = {
            x.name
            for x in self.variables
            if (lod := read.get(lod_key(x.name)))
            and not lod.users.keys().isdisjoint(selection.nodes)
        }
        self._keys = [(x.name, lod_key(x.name), x.ndim == 1) for x in self.variables]
        self._counted = next((each for each in self.variables if is_batched(each)), None)

    def inputs(self, feed: Mapping[str, Any], device: torch.device) -> Inputs:
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(
                f"A feed is a dict by variable name, not a {type(feed).__name__}."
            )
        inputs: Inputs = {DEVICE: device, ROWS: 1}
        for variable in self.variables:
            if (value := feed.get(name := variable.name)) is None:
                if any(isinstance(each, Variable) for each in feed):
                    raise ArgumentTypeError("A feed's keys are names: write x.name, and not x.")
                raise ArgumentError(f"The feed lacks {variable}. It has {list(feed) or 'nothing'}.")
            inputs[name] = tensor = _checked_tensor(variable, value).to(device)
            if variable.lod:
                inputs[lod_key(name)] = self._sequences(variable, value, device)
            if variable is self._counted:
                lod = inputs.get(lod_key(name))
                inputs[ROWS] = len(lod.levels[0]) - 1 if lod else len(tensor)
        return inputs

    def of_batch(self, batch: Mapping[str, Any], device: torch.device) -> Inputs:
        """Return `inputs` without its checks, for a dataset whose first batch has passed them."""
        inputs: Inputs = {DEVICE: device, ROWS: 1}
        lods: dict[int, Sequences] = {}  # slots with one value for each example share theirs
        for name, key, is_flat in self._keys:
            value, lod = batch[name], None
            if isinstance(value, LoDTensor):
                if (lod := lods.get(id((levels := value.levels)[0]))) is None:
                    lod = lods[id(levels[0])] = Sequences(levels, device)
                value = value.whole()[:, 0] if is_flat else value.whole()
            inputs[name], inputs[key] = value if device.type == "cpu" else value.to(device), lod
        if self._counted is not None:
            lod = inputs[lod_key(name := self._counted.name)]
            inputs[ROWS] = lod.count if lod else len(inputs[name])
        return inputs

    def _sequences(self, variable: Variable, value: Any, device: torch.device) -> Sequences | None:
        levels = value.lod() if isinstance(value, LoDTensor) else []
        if not levels and variable.name not in self._needs_lod:
            return None
        if len(levels) != variable.lod_level:
            raise ArgumentError(
                f"{variable.name} has lod_level {variable.lod_level}, but its feed has "
                f"{len(levels)} level(s) of LoD. Make it with create_lod_tensor or a DataFeeder."
            )
        if not value.has_valid_recursive_sequence_lengths():
            raise ArgumentError(
                f"The LoD fed to {variable.name} does not fit {value.shape()}: {levels}"
            )
        return Sequences(levels, device)


def is_batched(variable: Variable) -> bool:
    return bool(variable.lod) or variable.shape[:1] == (FREE,)


def _checked_tensor(variable: Variable, value: Any) -> Tensor:
    wanted: Any = variable.tensor_type
    try:
        if isinstance(value, np.ndarray | np.generic):
            is_usable = value.flags.carray and value.dtype.isnative
            tensor = (
                torch.from_numpy(value)
                if is_usable and value.ndim
                else to_variable(np.array(value))
            )
        elif isinstance(value, LoDTensor | Tensor):
            tensor = value.detach() if isinstance(value, Tensor) else value.whole()
        else:  # Python's numbers have no width of their own
            tensor = to_variable(np.array(value))
            if torch.can_cast(tensor.dtype, wanted.dtype):
                tensor = tensor.to(wanted.dtype)
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"{variable} cannot be fed this {type(value).__name__}: {error}"
        ) from None
    if variable.lod and len(wanted.shape) == 1 and tensor.shape[1:] == (1,):
        tensor = tensor[:, 0]  # `create_lod_tensor` makes a column of any list
    if not fits(found := TensorType.of(tensor), wanted):
        message = f"{variable.name} is {wanted}, but was fed {found}."
        if found.dtype != wanted.dtype:
            message += f' Convert it with .astype("{dtype_name(wanted.dtype)}").'
        raise ArgumentError(message)
    return tensor


def state_names(selection: Selection) -> list[str]:
    return [each.name for each in selection.inputs(InputRole.PARAMETER, InputRole.BUFFER)]


def state_in(scope: Scope, names: Sequence[str], device: torch.device) -> Inputs:
    """Return those variables' values. They move to that device, and stay there."""
    inputs = {}
    for name in names:
        held = held_in(scope, name)
        if not isinstance(value := held.value, Tensor) or value.device != device:
            value = held.value = held.whole().to(device)
        inputs[name] = value
    return inputs
