"""A background thread exchanges small values through the store, outside any group's call order."""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as c10d

from oarlock.base.errors import CollectiveTimeoutError, RankLostError
from oarlock.base.words import name_ranks
from oarlock.comm._torch import default_store
from oarlock.comm.rendezvous import await_readers, has_exited, store_all_gather


class StoreGroup:
    """This group communicates through the job's store, so it outlives `destroy_process_group`."""

    def __init__(self, name: str, position: int, ranks: Sequence[int], timeout: timedelta) -> None:
        self._store = c10d.PrefixStore(f"store_group/{name}", default_store())
        self._position = position
        self._ranks = ranks
        self._timeout = timeout
        self._rounds = itertools.count()

    def all_gather_object(self, answer: Any) -> list[Any]:
        """Return every member's `answer`, which must be JSON-serializable."""
        store = c10d.PrefixStore(str(next(self._rounds)), self._store)
        keys = [f"answer/{position}" for position in range(len(self._ranks))]
        try:
            answers = store_all_gather(
                store, self._position, self._ranks, answer, self._timeout, may_take_long=True
            )
        except (RankLostError, CollectiveTimeoutError) as error:
            late = [r for r, key in zip(self._ranks, keys, strict=True) if not store.check([key])]
            gone = list(filter(has_exited, late))
            what = "ended" if gone else f"did not answer within {self._timeout}"
            raise type(error)(f"{name_ranks(gone or late).capitalize()} {what}.") from None
        if await_readers(store, self._position, len(keys)):
            for key in (*keys, "read"):
                store.delete_key(key)
        return answers
