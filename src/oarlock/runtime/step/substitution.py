"""This module substitutes a call's tensors, and tracks what the step changes in its containers."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from oarlock.runtime.step.call import StepCall

#: Each removal is the number of a mapping among the arguments' containers, and a key.
Removals: TypeAlias = Sequence[tuple[int, Any]]


class Arguments:
    """These are a call's arguments with other tensors, and so in copies of its containers."""

    def __init__(self, call: StepCall, tensors: Sequence[Tensor], may_share: bool = False) -> None:
        """If it `may_share` and the tensors are the caller's own, the containers are not copied."""
        self._call, self._tensors = call, tensors
        self._is_shared = may_share and all(map(operator.is_, tensors, call.given_tensors))
        tree: Any = call.given if self._is_shared else call.with_tensors(tensors)
        args, self.keywords = tree
        count = len(args) - (call.mode != "predict" and not call.usage and len(args) > 1)
        #: The model takes the inputs, and the loss takes the label after the model's outputs.
        self.inputs, self.label = args[:count], args[count:]
        self._containers = [] if self._is_shared else [*_containers_in(tree)]
        self._before = [*map(_contents_of, self._containers)]

    def removals(self) -> Removals | None:
        """Return the keys that the step has popped, or None if it has changed anything else."""
        found: list[tuple[int, Any]] = []
        for number, before, now in self._changes():
            if not (isinstance(self._containers[number], Mapping) and _is_within(now, before)):
                return None
            found += [(number, key) for key in before if key not in now]
        return found

    def write_back(self) -> None:
        """Give the caller's containers what the step has put into the copies."""
        if not (changes := [*self._changes()]):
            return
        originals = [*_containers_in(self._call.given)]
        pairs = zip(
            (*self._containers, *self._tensors),
            (*originals, *self._call.given_tensors),
            strict=True,
        )
        callers = {id(ours): theirs for ours, theirs in pairs}
        for number, _, now in changes:
            _fill(originals[number], {key: callers.get(id(x), x) for key, x in now.items()})

    def _changes(self) -> Iterator[tuple[int, dict[Any, Any], dict[Any, Any]]]:
        for number, before in enumerate(self._before):
            now = _contents_of(self._containers[number])
            if len(now) != len(before) or not _is_within(now, before):
                yield number, before, now


def remove(call: StepCall, removals: Removals) -> None:
    containers = [*_containers_in(call.given)] if removals else []
    for number, key in removals:
        del containers[number][key]


def _containers_in(value: Any) -> Iterator[Any]:
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if is_record or isinstance(value, MutableMapping | MutableSequence | tuple):
        yield value
        for each in _contents_of(value).values():
            yield from _containers_in(each)


def _contents_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, Mapping):
        return dict(container)
    if isinstance(container, Sequence):
        return dict(enumerate(container))
    fields = {x.name: getattr(container, x.name, None) for x in dataclasses.fields(container)}
    return fields | getattr(container, "__dict__", {})


def _is_within(part: Mapping[Any, Any], whole: Mapping[Any, Any]) -> bool:
    return all(key in whole and whole[key] is each for key, each in part.items())


def _fill(container: Any, contents: Mapping[Any, Any]) -> None:
    if isinstance(container, MutableMapping):
        container.clear()
        container.update(contents)
    elif isinstance(container, MutableSequence):
        container.clear()
        container.extend(contents.values())
    else:
        for name, each in contents.items():
            object.__setattr__(container, name, each)
