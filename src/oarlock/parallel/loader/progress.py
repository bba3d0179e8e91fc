"""This module records a loader's position, and converts it to and from its stored form."""

import json
import numbers
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from oarlock.base import limited
from oarlock.base.errors import ArgumentError
from oarlock.parallel.loader.packing import digest
from oarlock.parallel.loader.randomness import (
    GlobalState,
    Randomness,
    generators_in,
    reading_field,
    undisturbed,
)

VERSION = 2


@dataclass
class EpochProgress:
    """This record says how far one epoch has come, and what it needs to be repeated."""

    epoch: int
    #: This is the state of the global generators at the start of the epoch.
    start: GlobalState
    #: These are the samplers' and a stream's own generators at the start, or None before it.
    generators: str | None = None
    position: int = 0
    #: This hashes the indices, or a stream's samples, so far. A resumed job must reproduce it.
    digest: str | None = ""
    #: A run that began at version 1 keeps its order: each epoch draws the workers' seed first.
    begun_at_version: int = VERSION
    #: The order is drawn from this, once the epoch has begun.
    order: Randomness | None = None
    #: `collate_fn` draws from this. It starts where the first batch's indices left `order`.
    collation: Randomness | None = None
    forked_from: GlobalState | None = None
    #: These are the generators of `collate_fn` itself, if they are yet to be restored.
    collation_generators: str = "{}"

    def following(self) -> "EpochProgress":
        state = self.order.state if self.order else self.start
        if self.collation and self.forked_from and self.begun_at_version > 1:
            # In one process there is one of each generator, and the next order is drawn from it.
            states = zip(state, self.collation.state, self.forked_from, strict=True)
            state = GlobalState(*(x if digest(y) == digest(z) else y for x, y, z in states))
        return EpochProgress(self.epoch + 1, state, begun_at_version=self.begun_at_version)

    def stored(self, generators: str, collation_generators: str) -> dict[str, Any]:
        return {
            "version": VERSION,
            "begun_at_version": self.begun_at_version,
            "epoch": self.epoch,
            "position": self.position,
            "digest": self.digest,
            "randomness": self.start.stored(),
            "generators": self.generators or generators,
            "collation": self.collation.state.stored() if self.collation else None,
            "collation_generators": collation_generators,
        }

    @staticmethod
    def from_stored(
        stored: Mapping[str, Any], loader: DataLoader[Any], roots: Mapping[str, Any]
    ) -> "EpochProgress":
        if not isinstance(stored, Mapping) or not _is_count(stored.get("version"), 1, VERSION):
            raise ArgumentError(
                f"This is not a loader's state of a version up to {VERSION}, the newest known here."
            )
        with reading_field("randomness"):
            start = _global_state(stored["randomness"])
        with reading_field("collation"):
            collation = stored.get("collation") and Randomness(_global_state(stored["collation"]))
        with reading_field("generators"):
            own = stored.get("generators")
            own = _states(own or _by_path(stored["randomness"]["torch"][1:], loader, roots))
        with reading_field("collation_generators"):
            of_collation = _states(stored.get("collation_generators", "{}"))
        plain: dict[str, Any] = {"digest": None, "begun_at_version": 1}
        for name, is_sound in _PLAIN_FIELDS.items():
            with reading_field(name):
                plain[name] = stored.get(name, plain.get(name))
                if not is_sound(plain[name]):
                    raise ValueError(reprlib.repr(plain[name]))
        return EpochProgress(
            start=start,
            generators=own,
            collation=collation,
            collation_generators=of_collation,
            **plain,
        )


def _is_count(value: object, least: int = 0, most: int = 2**40) -> bool:
    return isinstance(value, numbers.Integral) and least <= int(value) <= most


_PLAIN_FIELDS: dict[str, Callable[[Any], bool]] = {
    "epoch": _is_count,
    "position": _is_count,
    "digest": lambda value: isinstance(value, str | None),
    "begun_at_version": lambda value: _is_count(value, 1, VERSION),
}


def _global_state(stored: Mapping[str, Any]) -> GlobalState:
    with undisturbed([]):
        (state := GlobalState.from_stored(stored)).restore()
    return state


def _states(text: str) -> str:
    for kind, _ in limited.parse_json(text).values():
        if not isinstance(kind, str):
            raise ValueError("a generator has no kind")
    return text


def _by_path(states: list[torch.Tensor], loader: DataLoader[Any], roots: Mapping[str, Any]) -> str:
    """Version 1 lists the `generator` of the loader and of its samplers."""
    inner = getattr(loader.batch_sampler, "sampler", None)
    owned = (
        getattr(x, "generator", 0) for x in (loader, loader.sampler, loader.batch_sampler, inner)
    )
    listed = [
        x for x in owned if isinstance(x, torch.Generator) and x is not torch.default_generator
    ]
    saved = dict(zip(dict.fromkeys(listed), states, strict=True))
    found = generators_in(roots).items()
    return json.dumps(
        {k: ["torch", saved[x].cpu().numpy().tobytes().hex()] for k, x in found if x in saved}
    )
