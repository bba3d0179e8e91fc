"""With an input spec, the user states the largest sizes that a step's tensors will have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oarlock.base.dtypes import DTypeLike
from oarlock.base.errors import ArgumentError, ArgumentTypeError, unknown_name
from oarlock.runtime.step.call import Shapes, StepCall

_Shape = Sequence[int | None]


@dataclass(frozen=True)
class InputSpec:
    """An `InputSpec` describes one tensor of a step's batch, for `to_static`'s `input_spec`.

    Args:
        shape: The largest size of each dim. None or -1 is one that varies, with no stated bound.
        dtype: It has no effect: the batch has its own.
        name: The keyword under which the step gets the tensor. Without one, it goes by position.
    """

    shape: _Shape
    dtype: DTypeLike | None = "float32"
    name: str | None = None
    stop_gradient: bool = False


class StatedSizes:
    def __init__(self, input_spec: Sequence[Any] | Mapping[str, Any]) -> None:
        if not isinstance(input_spec, Mapping | list | tuple):
            raise ArgumentTypeError(
                f"input_spec must be a list or a dict of shapes, not a {type(input_spec).__name__}."
            )
        pairs = input_spec.items() if isinstance(input_spec, Mapping) else enumerate(input_spec)
        self._shapes = {
            (each.name or key) if isinstance(each, InputSpec) else key: _shape_of(each, key)
            for key, each in pairs
            if each is not None
        }
        self._has_checked_keys = False

    def shapes_like(self, call: StepCall) -> tuple[Shapes, Shapes]:
        """Return the largest batch like this one, and one that differs in each dim that may vary.

        A tensor that has no spec follows those whose dims it shares, as a mask or labels do.
        """
        numbers, own = call.numbers_of_tensors(), dict[int, _Shape]()
        for key, shape in self._shapes.items():
            if key in numbers:
                own[numbers[key]] = shape
                if len(shape) != len(actual := call.shapes[numbers[key]]):
                    raise ArgumentError(
                        f"input_spec[{key!r}] is {[*shape]}, but the tensor is {[*actual]}."
                    )
            elif not self._has_checked_keys:  # later calls may do without labels
                raise unknown_name("tensor in input_spec:", str(key), [*map(str, numbers)])
        self._has_checked_keys = True
        shared = {
            (dim, size): stated
            for index, shape in own.items()
            for dim, (size, stated) in enumerate(zip(call.shapes[index], shape, strict=True))
        }
        largest, other = [], []
        for index, actual in enumerate(call.shapes):
            stated = own.get(index) or [shared.get(each, each[1]) for each in enumerate(actual)]
            pairs = [*zip(actual, stated, strict=True)]
            largest.append(tuple(max(size, bound or 0) for size, bound in pairs))
            other.append(tuple(size + (bound is None) for size, bound in pairs))
        return tuple(largest), tuple(other)


def _shape_of(spec: Any, key: int | str) -> _Shape:
    shape = getattr(spec, "shape", spec)
    if isinstance(shape, list | tuple) and all(
        each in (None, -1) or (isinstance(each, int) and each > 0) for each in shape
    ):
        return [None if each == -1 else each for each in shape]
    raise ArgumentError(
        f"input_spec[{key!r}] must be a shape such as [8, 512], an InputSpec or a tensor, "
        f"not {spec!r}."
    )
