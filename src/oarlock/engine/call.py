"""One call of a step: which arguments go to the model, and which to the loss."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from oarlock.base.errors import UnfitCallError
from oarlock.program._torch import pytree
from oarlock.program.trees import flatten

Mode: TypeAlias = Literal["train", "eval", "predict"]


class Call:
    """The arguments, as a list of tensors and all that is not a tensor."""

    def __init__(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.mode = mode
        # A tokenizer's batch is a mapping that pytree does not know.
        args = tuple(
            dict(x) if isinstance(x, Mapping) and pytree.tree_is_leaf(x) else x for x in args
        )
        leaves, self._spec = flatten((args, dict(kwargs)))
        self.tensors = [torch.as_tensor(x) for x in leaves if isinstance(x, Tensor | np.ndarray)]
        self._others = tuple(Tensor if isinstance(x, Tensor | np.ndarray) else x for x in leaves)
        if odd := [each for each in self._others if not _is_plain(each)]:
            raise UnfitCallError(
                f"A step takes tensors and plain values, not a {type(odd[0]).__name__}."
            )

    @property
    def structure(self) -> Hashable:
        return self.mode, self._spec, self._others, tuple(map(type, self._others))

    def arguments(
        self, tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Any], dict[str, Any], Sequence[Any]]:
        """The model's positional and keyword arguments, and the loss's after the outputs."""
        given = iter(tensors)
        leaves = [next(given) if each is Tensor else each for each in self._others]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        has_label = self.mode != "predict" and len(args) > 1
        return args[: len(args) - has_label], kwargs, args[len(args) - has_label :]


def _is_plain(value: Any) -> bool:
    """Tensors inside an unknown object would be neither cut nor read again."""
    inside = () if isinstance(value, type | nn.Module) else getattr(value, "__dict__", {}).values()
    return isinstance(value, Hashable) and not any(isinstance(each, Tensor) for each in inside)
