"""The shapes of operators' results are cached, since a model's layers ask for the same ones.

PyTorch's own cache makes each result from its sizes again, which takes long if they are symbolic.
Here results are copies of the first and share its storage, so only `Aliases` knows what is a view.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from oarlock.graph import _torch
from oarlock.graph.capture.builder import Arguments
from oarlock.graph.codegen import call

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class ShapeCache:
    def __init__(self, is_symbolic: bool) -> None:
        self._is_symbolic = is_symbolic
        self._results: dict[Hashable, Any] = {}

    def result_of(self, func: Any, arguments: Arguments) -> Any:
        """Return what the operator gives for these fake tensors."""
        modes = torch.get_default_dtype(), torch.is_inference_mode_enabled()
        key = func, modes, *arguments, *map(_key, arguments.values())
        if key not in self._results:
            with _torch.symbolic_shape_functions(self._is_symbolic):
                self._results[key] = _copy(call(func, arguments))  # It may be an argument.
        return _copy(self._results[key])


def _key(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        geometry = _key((value.shape, value.stride(), value.storage_offset()))
        flags = value.is_conj(), value.is_neg(), value.is_inference()
        return geometry, value.dtype, value.device, flags
    if isinstance(value, list | tuple):
        return tuple([each if type(each) is int else _key(each) for each in value])
    return type(value), _torch.expression_of(value) if isinstance(value, _SYMBOLIC) else value


def _copy(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)([*map(_copy, result)])
    return _torch.shallow_copy(result) if isinstance(result, _torch.FakeTensor) else result
