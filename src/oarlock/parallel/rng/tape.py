"""A tape records what is computed from a draw until a use shows whom the draw is for.

If the draw then turns out to have come from the wrong generator, it is made again and the tape is
replayed, in place. The script goes on with the same tensors, and has seen none of the old values.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock.parallel._torch import base_of, is_transformed
from oarlock.parallel.rng.functions import VALUE_READS, target_of, tensors_among, undecidable

#: The tape keeps its tensors alive, so it gives up beyond these limits.
_MOST_CALLS, _MOST_BYTES = 2000, 2**30


@dataclass(eq=False)
class Draw:
    line: str
    shape: torch.Size
    #: This is false once the script has used the values in a way that cannot be replayed.
    can_be_redone: bool = True


class _Call(NamedTuple):
    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    sources: set[Draw]
    #: For a call that works in place, these are its target and the target's earlier values.
    undo: tuple[Tensor, Tensor] | None


class Tape:
    def __init__(self) -> None:
        #: These draws are not decided yet. They are in the order in which they were made.
        self.open: list[Draw] = []
        self._calls: list[_Call] = []
        self._bytes = 0
        self._sources = WeakIdKeyDictionary()
        #: For the id of each operand's base, these draws need its values to be replayed.
        self._readers: dict[int, set[Draw]] = {}

    def sources_of(self, tensors: Iterable[Tensor]) -> set[Draw]:
        """Return the open draws that any of the tensors was computed from."""
        found = (self._sources.get(x, ()) for each in tensors for x in (each, base_of(each)))
        return set[Draw]().union(*found).intersection(self.open) if self.open else set()

    def computed_from(self, draw: Draw) -> list[Tensor]:
        return [tensor for tensor, sources in self._sources.items() if draw in sources]

    def spoilt_by(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> set[Draw]:
        """Return the open draws that could not be redone after this call."""
        operands = tensors_among([*args, *kwargs.values()])
        sources = self.sources_of(operands)
        is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        is_full = len(self._calls) >= _MOST_CALLS or self._bytes >= _MOST_BYTES
        spoilt = sources if func in VALUE_READS or is_differentiated or is_full else set()
        if (target := target_of(func, args, kwargs)) is not None:
            spoilt = spoilt | (self._readers.get(id(base_of(target)), set()) - sources)
        return spoilt.intersection(self.open)

    def run(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], draw: Draw | None = None
    ) -> Any:
        """Make a call, and record it if it is a new draw or has operands from open ones."""
        operands = tensors_among([*args, *kwargs.values()])
        if draw:
            self.open.append(draw)
            draw.can_be_redone &= not is_transformed()
        if not (sources := self.sources_of(operands) | ({draw} if draw else set())):
            return func(*args, **kwargs)
        is_kept = any(each.can_be_redone for each in sources)
        target = target_of(func, args, kwargs)
        undo = (target, target.detach().clone()) if is_kept and target is not None else None
        result = func(*args, **kwargs)
        made = tensors_among([result]) if target is None else [target, base_of(target)]
        for each in (x for x in made if not isinstance(x, torch.nn.Parameter)):
            self._sources[each] = self._sources.get(each, set()) | sources
        if is_kept and made:
            self._calls.append(_Call(func, args, kwargs, result, sources, undo))
            self._bytes += sum(x.nbytes for x in made if base_of(x) is x and not x.is_sparse)
            for each in operands:
                self._readers.setdefault(id(base_of(each)), set()).update(sources)
        return result

    def redo(self, draws: Collection[Draw]) -> None:
        """Make the draws again from the generators now in force, and update what they led to."""
        for each in (x for x in draws if not x.can_be_redone):
            raise undecidable(each.line, "has one value for each sample, but was used too early")
        calls = [each for each in self._calls if not each.sources.isdisjoint(draws)]
        with torch.inference_mode():  # Only this mode may write to any tensor.
            for target, before in (each.undo for each in reversed(calls) if each.undo):
                target.copy_(before)
            for call in calls:
                result = call.func(*call.args, **call.kwargs)
                for old, new in zip(*map(tensors_among, ([call.result], [result])), strict=False):
                    if old.shape != new.shape:
                        raise undecidable(next(iter(draws)).line, "has decided a tensor's shape")
                    if old.data_ptr() != new.data_ptr():  # Otherwise it is a view, or the target.
                        old.copy_(new)

    def close(self, draws: Collection[Draw]) -> None:
        self.open = [each for each in self.open if each not in draws]
        if not self.open:
            self._calls, self._bytes, self._readers = [], 0, {}
            self._sources.clear()
