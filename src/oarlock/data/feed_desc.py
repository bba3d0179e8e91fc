"""Paddle describes a dataset's slots in the text format of Protocol Buffers."""

import io
import os
from collections.abc import Iterable
from pathlib import Path

from oarlock.base import limited
from oarlock.base.eager import as_list
from oarlock.base.errors import ArgumentError, DatasetError, MissingDataError, unknown_name
from oarlock.base.words import excerpt
from oarlock.data import prototext
from oarlock.data.prototext import Message
from oarlock.data.settings import BoxSettings, DatasetSettings
from oarlock.data.slot import Slot

_MOST_BYTES = 2**22
_SLOT = {"name": str, "type": str, "is_dense": bool, "is_used": bool, "shape": [int]}
_FEED = {
    "name": str,
    "batch_size": int,
    "multi_slot_desc": {"slots": [_SLOT], "uid_slot": str},
    "pipe_command": str,
    "thread_num": int,
    "rank_offset": str,
    "pv_batch_size": int,
    "input_type": int,
    "so_parser_name": str,
}


class DataFeedDesc:
    """This description of a dataset is read from a file, can be changed, and is printed
    by `desc`.
    """

    def __init__(self, proto_file: str | os.PathLike[str]) -> None:
        self._source = os.fspath(proto_file)
        try:
            data = limited.read_bytes(Path(proto_file), _MOST_BYTES)
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        except FileNotFoundError:
            raise MissingDataError(f"There is no file {self._source!r}.") from None
        except (OSError, ValueError) as error:
            raise DatasetError(f"Cannot read {self._source} as UTF-8 text: {error}") from None
        self._feed = prototext.loads(text, _FEED, self._source)
        if not self._feed:
            raise ArgumentError(f"{self._source} is empty. Write a dataset's desc() to it.")
        for name in self._feed.keys() & {"batch_size", "thread_num"}:
            DatasetSettings().changed(**{name: self._feed[name]})
        self._feed.setdefault("pipe_command", "cat")
        self._slots: dict[str, Message] = {}
        for number, slot in enumerate(self._feed.get("multi_slot_desc", {}).get("slots", []), 1):
            if not slot.get("name") or slot.get("type") not in ("uint64", "float"):
                raise ArgumentError(
                    f'{self._source}: slot {number} needs a name, and the type "uint64" or '
                    f'"float". It has {excerpt(slot)}.'
                )
            if self._slots.setdefault(slot["name"], slot) is not slot:
                raise ArgumentError(f"{self._source} has two slots named {slot['name']!r:.200}.")

    def set_batch_size(self, batch_size: int) -> None:
        """Set how many examples a batch has."""
        self._feed["batch_size"] = DatasetSettings().changed(batch_size=batch_size).batch_size

    def set_dense_slots(self, dense_slots_name: Iterable[str]) -> None:
        """Mark the slots of those names as dense."""
        self._mark(dense_slots_name, "is_dense")

    def set_use_slots(self, use_slots_name: Iterable[str]) -> None:
        """Mark the slots of those names as used."""
        self._mark(use_slots_name, "is_used")

    def desc(self) -> str:
        """Return the description as text, in the format of the file that it was read from."""
        return prototext.dumps(self._feed, _FEED)

    def _mark(self, names: Iterable[str], flag: str) -> None:
        if not self._slots:
            raise ArgumentError(f"{self._source} has no slots: it lacks a multi_slot_desc.")
        names = as_list(names)
        if unknown := set(names) - self._slots.keys():
            raise unknown_name("slot", str(unknown.pop()), self._slots)
        for name in names:
            self._slots[name][flag] = True


def describe(feed_name: str, settings: DatasetSettings) -> str:
    fields = {"batch_size", "pipe_command", "input_type"}
    if isinstance(settings, BoxSettings):
        fields |= {"rank_offset", "pv_batch_size"}
    slots = {"slots": [_described(slot) for slot in settings.use_var]}
    feed = settings.model_dump(include=fields) | {"name": feed_name, "multi_slot_desc": slots}
    return prototext.dumps(feed, _FEED)


def _described(slot: Slot) -> Message:
    type = "float" if slot.dtype.is_floating_point else "uint64"
    dense = {} if slot.is_sparse else {"is_dense": True, "shape": slot.shape}
    return {"name": slot.name, "type": type, "is_used": True, **dense}
