"""These classes clip gradients. Clipping comes before weight decay is added."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.compat.graph.building import CURRENT
from oarlock.compat.graph.program import StaticProgram
from oarlock.compat.graph.record import apply
from oarlock.compat.graph.state import type_of
from oarlock.compat.graph.variable import Value
from oarlock.graph.program import TensorType

__all__ = ["ErrorClipByValue", "GradientClipByGlobalNorm", "GradientClipByNorm"]
__all__ += ["GradientClipByValue", "set_gradient_clip"]


def squared_norms(gradients: list[Tensor], names: list[str]) -> Tensor:
    """Return each gradient's squared norm.

    A partitioned run uses `names` to tell which are only shards.
    """
    values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    return torch.stack([each.double() for each in torch._foreach_norm(values)]).square()


def clip_by_norms(gradients: list[Tensor], squares: Tensor, most: float, jointly: bool) -> Any:
    norms = (squares.sum().expand_as(squares) if jointly else squares).sqrt()
    return [x * factor for x, factor in zip(gradients, most / norms.clamp(min=most), strict=True)]


def clip_by_value(gradients: list[Tensor], min: float, max: float) -> list[Tensor]:
    def clamped(x: Tensor) -> Tensor:
        if x.is_sparse:
            (x := x.coalesce().clone()).values().clamp_(min, max)
        return x if x.is_sparse else x.clamp(min, max)

    return [*map(clamped, gradients)]


class GradientClip(ABC):
    @abstractmethod
    def clipped(self, gradients: list[Value], names: list[str]) -> list[Value]:
        """Return the gradients after clipping. `names` are those of their parameters."""


@dataclass(eq=False)
class GradientClipByNorm(GradientClip):
    """This clip scales each gradient by `clip_norm / max(clip_norm, its norm)`."""

    clip_norm: float
    _jointly = False

    def __post_init__(self) -> None:
        if not self.clip_norm > 0:
            raise ArgumentError(f"clip_norm must be positive, not {self.clip_norm}.")

    def clipped(self, gradients: list[Value], names: list[str]) -> list[Value]:
        type = TensorType((len(gradients),), torch.float64)
        squares = apply(squared_norms, type, gradients=gradients, names=names)
        settings = {"squares": squares, "most": float(self.clip_norm), "jointly": self._jointly}
        return apply(clip_by_norms, [*map(type_of, gradients)], gradients=gradients, **settings)  # type: ignore[no-any-return]


@dataclass(eq=False)
class GradientClipByGlobalNorm(GradientClipByNorm):
    """This clip scales all gradients by `clip_norm / max(clip_norm, their joint norm)`."""

    group_name: str = "default_group"
    _jointly = True


class ErrorClipByValue:
    """As a variable's `error_clip`, this bounds the gradient that flows back through the
    variable.
    """

    def __init__(self, max: float, min: float | None = None) -> None:
        self.max, self.min = float(max), float(-max if min is None else min)
        if self.min > self.max:
            raise ArgumentError(f"min, {self.min}, is more than max, {self.max}.")


class GradientClipByValue(ErrorClipByValue, GradientClip):
    """This clip brings each element between `min`, by default `-max`, and `max`."""

    def clipped(self, gradients: list[Value], names: list[str]) -> list[Value]:
        types: Any = [*map(type_of, gradients)]
        return apply(clip_by_value, types, gradients=gradients, min=self.min, max=self.max)  # type: ignore[no-any-return]


def set_gradient_clip(
    clip: GradientClip,
    param_list: Iterable[Any] | None = None,
    program: StaticProgram | None = None,
) -> None:
    """Set the clip of those parameters, or of all that exist.

    Call this before `minimize`. An optimizer's `grad_clip` takes precedence.
    """
    block, clip = (program or CURRENT.main).global_block(), checked_clip(clip)
    for each in block.all_parameters() if param_list is None else param_list:
        block.var(each if isinstance(each, str) else each.name).gradient_clip_attr = clip  # type: ignore[attr-defined]


def checked_clip(clip: Any) -> Any:
    if not isinstance(clip, GradientClip | None):
        raise ArgumentTypeError(f"Expected one of fluid.clip's GradientClipBy..., not {clip!r}.")
    return clip
