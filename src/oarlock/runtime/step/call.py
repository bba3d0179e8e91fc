"""A call holds what one step was given: its tensors, and everything else."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from oarlock.graph._torch import pytree
from oarlock.graph.capture.handover import Usage
from oarlock.graph.capture.trees import flatten
from oarlock.runtime import layouts
from oarlock.runtime.values import GlobalTensor
from oarlock.tensor.layout import Layout

Mode: TypeAlias = Literal["train", "eval", "predict"]
Shapes: TypeAlias = tuple[tuple[int, ...], ...]


class StepCall:
    """A call splits the arguments into a flat list of tensors and the values that are not."""

    def __init__(
        self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any], usage: Usage | None = None
    ) -> None:
        """Only a call under `prepare` has a `usage`. It ends with the model's outputs."""
        self.mode, self.usage = mode, usage
        #: If the caller knows why no program will do, this says so.
        self.refusal: str | None = None
        #: These are the caller's own containers.
        self.given = tuple(args), dict(kwargs)
        leaves, self.containers = flatten(self.given)
        self.given_tensors = [each for each in leaves if isinstance(each, Tensor | np.ndarray)]
        self.tensors = [*map(torch.as_tensor, self.given_tensors)]
        for each in self.tensors:
            if isinstance(each, GlobalTensor):
                each.compute()
        self.others = tuple(Tensor if isinstance(x, Tensor | np.ndarray) else x for x in leaves)

    @property
    def structure(self) -> Hashable:
        """This identifies all but the tensors.

        It is hashable only if the call has no `obstacle`.
        """
        return self.mode, self.usage, self.containers, self.others, tuple(map(type, self.others))

    @property
    def shapes(self) -> Shapes:
        return tuple([tuple(each.shape) for each in self.tensors])

    @property
    def layouts(self) -> list[Layout | None]:
        return [*map(layouts.layout_of, self.tensors)]

    @property
    def obstacle(self) -> str | None:
        """This says why no program can take these arguments, or is None if one can."""
        if self.refusal:
            return self.refusal
        if odd := [each for each in self.others if not _is_plain(each, bool(self.usage))]:
            return f"It is given a {type(odd[0]).__name__}, which is not a plain container"
        if (
            self.mode == "train"
            and not self.usage
            and any(each.requires_grad for each in self.tensors)
        ):
            return "A tensor of its batch needs a gradient"
        if any(each.layout is not torch.strided or each.is_nested for each in self.tensors):
            return "A tensor of its batch is sparse or nested"
        return None

    def numbers_of_tensors(self) -> dict[int | str, int]:
        """Return each tensor's index in `tensors`, under that index and under its keyword."""
        args, kwargs = self.with_tensors([_Numbered(index) for index in range(len(self.tensors))])
        tables = (each for each in (*args, kwargs) if isinstance(each, Mapping))
        named = {
            k: x.number for each in tables for k, x in each.items() if isinstance(x, _Numbered)
        }
        return {**{index: index for index in range(len(self.tensors))}, **named}

    def with_tensors(self, tensors: Sequence[Any]) -> Any:
        """Return a copy of the positional and keyword arguments, with these tensors in them."""
        given = iter(tensors)
        leaves = [next(given) if each is Tensor else each for each in self.others]
        return pytree.tree_unflatten(leaves, self.containers)


@dataclass
class _Numbered:
    number: int


def _is_plain(value: Any, may_be_filled: bool) -> bool:
    """Return whether a program can take it. Tensors inside an unknown object would be missed.

    One that `may_be_filled`, as `generate`'s cache is, must not have a list either.
    """
    inside = () if isinstance(value, type | nn.Module) else getattr(value, "__dict__", {}).values()
    return (
        isinstance(value, Hashable)
        and not isinstance(value, Iterator)
        and not any(isinstance(each, Tensor | list if may_be_filled else Tensor) for each in inside)
    )
