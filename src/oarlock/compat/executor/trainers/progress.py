"""This module reports on a pass while it runs, by printing and by calling a `FetchHandler`."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.base.words import counted, printable
from oarlock.compat.executor.selection import fetches_in
from oarlock.compat.graph.variable import Variable
from oarlock.sparse.lod import to_array

_T = TypeVar("_T")
_MOST_PRINTED = 12


class FetchHandler:
    """A pass calls this object's `handler` between batches, every `period_secs`, and at its end.

    Args:
        var_dict: The variables that it is to get, under any keys.
    """

    def __init__(
        self, var_dict: Mapping[str, Variable | str] | None = None, period_secs: float = 60
    ) -> None:
        if not isinstance(var_dict, Mapping):
            raise ArgumentTypeError(f"var_dict is a dict of variables, not {var_dict!r}.")
        if not isinstance(period_secs, int | float) or not period_secs >= 0:
            raise ArgumentError(f"period_secs is a number from 0 up, not {period_secs!r}.")
        self.var_dict, self.period_secs = var_dict, period_secs

    def handler(self, res_dict: dict[str, np.ndarray]) -> None:
        """Receive the variables' values in the latest batch.

        Override this method, which prints them.
        """
        print(_listed(res_dict.items()), flush=True)


class ProgressReporter:
    """A reporter counts batches, and prints the fetches. Only one thread at a time may call it."""

    def __init__(
        self,
        fetch_list: Any,
        fetch_info: Sequence[str] | None,
        period: int,
        handler: FetchHandler | None,
        debug: bool,
    ) -> None:
        if not isinstance(period, int) or period < 0:
            raise ArgumentError(f"print_period is a number of batches, or 0, not {period!r}.")
        if not isinstance(handler, FetchHandler | None):
            raise ArgumentTypeError(f"fetch_handler is a FetchHandler, not {handler!r}.")
        printed = _names(fetch_list)
        self._labels = [fetch_info] if isinstance(fetch_info, str) else fetch_info or printed
        if len(self._labels) != len(printed):
            raise ArgumentError(
                f"fetch_list has {len(printed)} variables, but fetch_info {len(self._labels)}."
            )
        self.fetches = (*printed, *_names([*handler.var_dict.values()] if handler else None))
        self._period, self._handler, self._debug = period, handler, debug
        self._batches = self._examples = self._handled = 0
        self._latest: Sequence[Tensor] = ()
        self._began = self._last_handled = time.monotonic()
        self._waited = 0.0

    def timed(self, batches: Iterable[_T]) -> Iterator[_T]:
        asked = time.monotonic()
        for each in batches:
            self._waited += time.monotonic() - asked
            yield each
            asked = time.monotonic()

    def note(self, examples: int, results: Sequence[Tensor]) -> None:
        if not examples:  # an empty batch, run only to stay in step with other ranks
            return
        self._batches, self._examples = self._batches + 1, self._examples + examples
        self._latest = results
        if self._period and self._batches % self._period == 0:
            self._print()
        if self._handler and time.monotonic() >= self._last_handled + self._handler.period_secs:
            self._handle(self._handler)

    def finish(self) -> None:
        if self._period and (self._batches % self._period or not self._batches):
            self._print()
        if self._handler and self._handled < self._batches:
            self._handle(self._handler)

    def _print(self) -> None:
        seconds = max(time.monotonic() - self._began, 1e-9)
        line = f"batch {self._batches}: {counted(self._examples, 'example')}"
        line += f", {self._examples / seconds:,.0f} a second"
        line += f", {self._waited / seconds:.0%} of the time reading" * self._debug
        values = _listed(zip(self._labels, map(to_array, self._latest), strict=False))
        print(f"{line}; {values}" if values else line, flush=True)

    def _handle(self, handler: FetchHandler) -> None:
        values = map(to_array, self._latest[len(self._labels) :])
        handler.handler(dict(zip(handler.var_dict, values, strict=False)))
        self._handled, self._last_handled = self._batches, time.monotonic()


def _names(fetch_list: Any) -> list[str]:
    if None in (names := [*fetches_in(fetch_list)]):
        raise ArgumentTypeError("A pass fetches variables, not operators.")
    return names  # type: ignore[return-value]


def _listed(values: Iterable[tuple[str, np.ndarray]]) -> str:
    options: Any = {"max_line_width": 10**6, "precision": 5, "threshold": _MOST_PRINTED}
    texts = (f"{k} = {np.array2string(x.ravel().squeeze(), **options)}" for k, x in values)
    return printable(", ".join(texts))
