"""These functions find and replace the tensors among an operator's arguments.

Such tensors are never nested deeper than one list.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def distributed_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[DTensor]:
    return [each for each in tensors_in((*args, *kwargs.values())) if isinstance(each, DTensor)]


def mapped(convert: Callable[[Tensor], Any], value: Any) -> Any:
    """Return the arguments, keywords or results with each tensor converted."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {name: mapped(convert, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        is_named = hasattr(value, "n_fields")  # `max` and `sort` return named tuples
        kind = type(value) if is_named else list if isinstance(value, list) else tuple
        return kind([mapped(convert, each) for each in value])
    return value


def with_tensors(
    args: Sequence[Any], kwargs: Mapping[str, Any], others: Iterator[Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the arguments with `others` in the places of their tensors, in order."""
    return mapped(lambda _: next(others), (args, dict(kwargs)))  # type: ignore[no-any-return]
