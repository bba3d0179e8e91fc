"""These classes turn a reader's samples into feeds."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch

from oarlock.base.errors import ArgumentError, UsageError
from oarlock.base.places import Place, to_device
from oarlock.compat import readers
from oarlock.compat.graph.building import CURRENT
from oarlock.compat.graph.free_size import FREE, declared
from oarlock.compat.graph.program import StaticProgram
from oarlock.compat.graph.variable import Variable
from oarlock.compat.readers import Reader
from oarlock.sparse.lod import LoDTensor

Feed = dict[str, Any]


class DataFeeder:
    """A feeder turns a list of samples, each with a field for each variable, into a feed."""

    def __init__(
        self,
        feed_list: Sequence[Variable | str],
        place: Place | str,
        program: StaticProgram | None = None,
    ) -> None:
        block = (program or CURRENT.main).global_block()
        self._variables = [block.var(x) if isinstance(x, str) else x for x in feed_list]
        self._device = to_device(place)

    def feed(self, iterable: Iterable[Sequence[Any]]) -> dict[str, LoDTensor]:
        """Return the feed for those samples. Each field is cast and reshaped to fit its variable.

        The field of a sequence is a list of steps.
        """
        samples, names = list(iterable), [each.name for each in self._variables]
        for number, sample in enumerate(samples):
            if len(sample) != len(names):
                raise ArgumentError(
                    f"Sample {number} has {len(sample)} fields, for the variables {names}."
                )
        return {
            each.name: self._tensor(each, [sample[index] for sample in samples])
            for index, each in enumerate(self._variables)
        }

    def _tensor(self, variable: Variable, rows: list[Any]) -> LoDTensor:
        tensor, lengths, wanted = LoDTensor(), [], list(declared(variable.shape))
        try:
            for _ in range(variable.lod_level):
                lengths.append([len(each) for each in rows])
                rows = [step for each in rows for step in each]
            array = torch.from_numpy(np.array(rows)).to(variable.dtype)
            is_ambiguous = FREE in wanted[1:] and array.dim() == len(wanted)
            shape = [len(rows), *wanted[1:]] if FREE in wanted[:1] or lengths else wanted
            tensor.value = (array if is_ambiguous else array.reshape(shape)).to(self._device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ArgumentError(f"The samples do not fit {variable}: {error}") from None
        tensor.set_recursive_sequence_lengths(lengths)
        return tensor


class PyReader:
    """This loader iterates over feeds, which a thread makes up to `capacity` ahead."""

    def __init__(
        self,
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
    ) -> None:
        if not iterable:
            raise ArgumentError(
                "Only iterable=True is offered: loop over it, and feed what it gives."
            )
        self._variables, self._capacity = feed_list or [], capacity or 1
        self._as_lists, self._drops_last = return_list or not feed_list, drop_last
        self._feeds: Reader | None = None

    @classmethod
    def from_generator(cls, *args: Any, **kwargs: Any) -> Self:
        """Make a loader from the constructor's arguments. Give it a generator afterwards."""
        return cls(*args, **kwargs)

    def set_sample_generator(
        self, reader: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> Self:
        """Read from a reader that yields single samples."""
        return self.set_sample_list_generator(readers.batch(reader, batch_size, drop_last), places)

    def set_sample_list_generator(self, reader: Reader, places: Any = None) -> Self:
        """Read from a reader that yields lists of samples."""

        def fields(samples: Sequence[Any]) -> Iterable[Any]:
            if self._variables:
                return DataFeeder(self._variables, "cpu").feed(samples).values()
            return map(np.array, zip(*samples, strict=True))

        return self.set_batch_generator(lambda: map(fields, reader()), places)

    def set_batch_generator(self, reader: Reader, places: Any = None) -> Self:
        """Read from a reader that yields an array for each variable.

        With several places, a feed is a list of so many.
        """
        count = len(places) if isinstance(places, list | tuple) else 1
        feeds: Reader = lambda: map(self._feed_of, reader())  # noqa: E731
        feeds = readers.batch(feeds, count, self._drops_last) if count > 1 else feeds
        self._feeds = readers.buffered(feeds, self._capacity)
        return self

    decorate_sample_generator = set_sample_generator
    decorate_sample_list_generator = set_sample_list_generator
    decorate_batch_generator = set_batch_generator

    def __iter__(self) -> Iterator[Any]:
        if self._feeds is None:
            raise UsageError("Give it a reader first, as with set_batch_generator.")
        return iter(self._feeds())

    __call__ = __iter__

    def _feed_of(self, fields: Iterable[Any]) -> Feed | list[Any]:
        if self._as_lists:
            return [x.whole() if isinstance(x, LoDTensor) else torch.as_tensor(x) for x in fields]
        return dict(zip((each.name for each in self._variables), fields, strict=True))


DataLoader = PyReader
