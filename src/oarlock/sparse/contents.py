"""A table is saved as a header and parts of a bounded size. See docs/formats.md."""

import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from oarlock.base.errors import CheckpointError
from oarlock.checkpoint.streamed import Deferred, fetched, whole
from oarlock.sparse.client import TableClient
from oarlock.sparse.rows import COUNTS, RowBatch
from oarlock.sparse.spec import TableSpec

FORMAT, VERSION = "oarlock-table", 1
_PART_BYTES = 32 * 2**20
Saved = Mapping[str, Any]


class TableContents:
    """This `Streamed` object stands for a table's rows in a `state_dict`.

    It pickles as plain data.
    """

    def __init__(self, client: TableClient) -> None:
        self._client = client

    @staticmethod
    def private(saved: Saved) -> TableClient:
        """Return a client of a copy of the saved table, which lives in this process."""
        if why := mismatch(saved):
            raise CheckpointError(f"What is loaded {why}")
        TableContents(client := TableClient(spec_in(saved), is_private=True)).load(saved)
        return client

    def ids(self) -> Tensor:
        parts = (part for _, part in self._parts(0, 1) if "values" in part)
        return torch.cat([torch.empty(0, dtype=torch.int64), *(x["ids"].fetch() for x in parts)])

    def load(self, saved: "Saved | TableContents") -> None:
        """Replace all of the table's rows by the saved ones."""
        if isinstance(saved, TableContents):
            if saved._client is self._client:
                return
            saved = whole(saved)  # first: the two may share their rows on the servers
        if why := self.mismatch(saved):
            raise CheckpointError(f"{self._client.spec.name} {why}")
        if self._client.cache:
            self._client.cache.forget(saved["header"]["lookups"])
        with self._client.store.loading() as is_mine:
            if is_mine:
                self.prepare_load(saved, 0)
                self.load_shard(saved, 0, 1)

    def flush(self) -> None:
        self._client.flush()

    def shard_to_save(self, position: int, size: int) -> Saved:
        parts: dict[str, Any] = dict(self._parts(position, size))
        if position == 0:
            lookups = max(each.lookups for each in self._client.store.shard_stats())
            header = self._client.spec.as_plain() | {"lookups": lookups}
            parts["header"] = {"format": FORMAT, "version": VERSION, **header}
        return parts

    def mismatch(self, saved: Saved) -> str | None:
        return mismatch(saved, self._client.spec.width)

    def prepare_load(self, saved: Saved, position: int) -> None:
        store, lookups = self._client.store, saved["header"]["lookups"]
        if self._client.cache:
            self._client.cache.forget(lookups)
        if position == 0 or not store.is_shared:
            store.clear(lookups)

    def load_shard(self, saved: Saved, position: int, size: int) -> None:
        store = self._client.store
        for part in parts_in(saved, *(position, size) if store.is_shared else (0, 1)):
            store.put(part)

    def _parts(self, position: int, size: int) -> Iterator[tuple[str, dict[str, Deferred]]]:
        store = self._client.store
        for shard, shard_stats in list(enumerate(store.shard_stats()))[position::size]:
            of_rows = {
                "counts": COUNTS,
                "values": store.spec.width,
                "state": shard_stats.state_width,
            }
            kinds = (
                ("rows", shard_stats.rows, of_rows),
                ("waiting", shard_stats.waiting, {"counts": COUNTS}),
            )
            for kind, count, widths in kinds:
                most = _PART_BYTES // (4 * sum(widths.values())) + 1
                for number, start in enumerate(range(0, count, most)):
                    run = range(start, min(start + most, count))
                    read = functools.partial(store.read, shard, kind == "waiting", run)
                    yield f"{kind}-{shard}-{number}", _deferred(len(run), widths, read)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A table's rows are no tensor, and have no {name!r}. To keep a copy of a state_dict, "
            "use copy.deepcopy."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(whole(self).items())


def is_table(saved: Any) -> bool:
    header = saved.get("header") if isinstance(saved, Mapping) else None
    return isinstance(header, Mapping) and header.get("format") == FORMAT


def mismatch(saved: Saved, width: int | None = None) -> str | None:
    if not is_table(saved):
        return "is a table here, but what was saved is not."
    if (version := saved["header"]["version"]) != VERSION:
        return f"was saved in version {version} of its format. Upgrade oarlock."
    if width not in (None, theirs := saved["header"]["width"]):
        return f"has rows of width {width} here, but was saved with {theirs}."
    return None


def spec_in(saved: Saved) -> TableSpec:
    return TableSpec.from_plain(saved["header"])


def parts_in(saved: Saved, position: int = 0, size: int = 1) -> Iterator[RowBatch]:
    for name in sorted(saved.keys() - {"header"})[position::size]:
        fields = {
            field: torch.as_tensor(fetched(each), device="cpu")
            for field, each in saved[name].items()
        }
        nothing = fields["counts"][:, :0]
        rows = torch.cat([fields["counts"], fields.get("values", nothing)], 1)
        yield RowBatch(fields["ids"], rows, fields.get("state", nothing))


def _deferred(count: int, widths: Mapping[str, int], read: Any) -> dict[str, Deferred]:
    types = {name: ((count, width), torch.float32) for name, width in widths.items() if width}
    return {
        name: Deferred(*type, functools.partial(read, name))
        for name, type in {"ids": ((count,), torch.int64), **types}.items()
    }
