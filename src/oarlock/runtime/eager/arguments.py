"""The tensors among an operator's arguments, which lie at most one list deep."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor


def listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return [x for each in (*args, *kwargs.values()) for x in listed(each) if isinstance(x, Tensor)]


def with_tensors(
    args: Sequence[Any], kwargs: Mapping[str, Any], others: Iterator[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with those in the places of their tensors."""

    def one(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(one, value)]
        return next(others) if isinstance(value, Tensor) else value

    return [*map(one, args)], {name: one(each) for name, each in kwargs.items()}
