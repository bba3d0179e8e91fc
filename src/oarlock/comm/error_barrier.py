"""An error barrier raises one rank's exception on all ranks, so a loop can skip a bad batch."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from oarlock.base.errors import CollectiveMismatchError, CollectiveTimeoutError, RankLostError
from oarlock.base.words import name_ranks
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.transport import Transport

#: These errors end the group, so they cannot be shared through it.
_FATAL = (CollectiveMismatchError, CollectiveTimeoutError, RankLostError)


class ErrorBarrier:
    """A barrier serves one step.

    A rank that fails joins the others' next `check`, and no later one.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._error: Exception | None = None

    def check(self, digest: int = 0, error: Exception | None = None) -> None:
        """Raise on all ranks if any rank has an `error`, or a different `digest` of its work."""
        if self._error is None:  # otherwise the model has caught it and gone on
            self._error = self._exchange(digest, error)
        if self._error is not None:
            raise self._error

    def first_error(self, own: Exception | None) -> Exception | None:
        """Exchange errors like `check`, but return the first one instead of raising it."""
        return self._exchange(0, own)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Share any error that the block raises.

        The block must end with a `check`, which is where the other ranks learn of the error.
        """
        try:
            yield
        except _FATAL:
            raise
        except Exception as error:
            self.check(error=error)

    def _exchange(self, digest: int, error: Exception | None) -> Exception | None:
        transport = self._transport
        if transport.size == 1:
            return error
        own = torch.tensor([error is not None, digest], device=transport.control_device)
        transport.all_gather_single(gathered := own.new_empty(transport.size, 2), own, sync=True)
        failed, digests = zip(*gathered.tolist(), strict=True)
        if any(failed):
            return self._shared(error, failed.index(1))
        if odd := [rank for rank, each in enumerate(digests) if each != digests[0]]:
            return CollectiveMismatchError(
                f"The step on {name_ranks(odd)} differs from rank 0's. Every rank must compute "
                "the same from the same Python values. Look for a value or a branch that depends "
                "on the rank, on a random generator that the ranks have not seeded alike, or on "
                "the order of a set."
            )
        return None

    def _shared(self, own: Exception | None, rank: int) -> Exception:
        """Return an error of the same class on all ranks, so that all take the same `except`."""
        first: Exception = all_gather_objects(self._transport, own and portable(own))[rank]
        if own is not None and _name_of(type(own)) == _name_of(type(first)):
            return own
        first.add_note(f"It was raised on rank {rank}.")
        first.__cause__ = own
        return first


def portable(error: Exception) -> Exception:
    """Return a picklable form of `error` that unpickles to the same class, where that exists."""
    with contextlib.suppress(Exception):
        if type(pickle.loads(pickle.dumps(error))) is type(error):
            return error
    attributes = {}
    with contextlib.suppress(Exception):
        attributes = pickle.loads(pickle.dumps(vars(error)))
    return _ByName([*map(_name_of, type(error).__mro__)], str(error), attributes)


class _ByName(Exception):  # noqa: N818
    """This pickles an error whose class is local, or cannot be rebuilt from its `args`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, self.args


def _rebuilt(names: Sequence[str], message: str, attributes: dict[str, Any]) -> Exception:
    kinds, frontier = {}, [Exception]
    for kind in frontier:  # if two classes have one name, the later definition wins
        kinds[_name_of(kind)] = kind
        frontier += type.__subclasses__(kind)
    kind = next(kinds[name] for name in names if name in kinds)
    error = kind.__new__(kind, message)
    vars(error).update(attributes)
    return error


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
