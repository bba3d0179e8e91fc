"""Where a loader stands, and its stored form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from oarlock.base.errors import ArgumentError
from oarlock.parallel.loader.packing import digest
from oarlock.parallel.loader.randomness import GlobalState, Randomness, generators_in

VERSION = 2


@dataclass
class Progress:
    """Of one epoch."""

    epoch: int
    #: The global generators at its start.
    start: GlobalState
    #: The samplers' and a stream's own generators at its start; None until then.
    generators: str | None = None
    position: int = 0
    #: Of the indices, or a stream's samples, so far. A resumed job must come to the same.
    digest: str | None = ""
    #: A run that began at version 1 keeps its order: each epoch draws the workers' seed first.
    begun_at_version: int = VERSION
    #: What the order is drawn from, once it has begun.
    order: Randomness | None = None
    #: What `collate_fn` draws from. It goes on from where the first batch's indices left `order`.
    collation: Randomness | None = None
    forked_from: GlobalState | None = None
    #: The generators of `collate_fn` itself, if they are yet to be restored.
    collation_generators: str = "{}"

    def following(self) -> "Progress":
        state = self.order.state if self.order else self.start
        if self.collation and self.forked_from and self.begun_at_version > 1:
            # In one process there is one of each generator, and the next order is drawn from it.
            states = zip(state, self.collation.state, self.forked_from, strict=True)
            state = GlobalState(*(x if digest(y) == digest(z) else y for x, y, z in states))
        return Progress(self.epoch + 1, state, begun_at_version=self.begun_at_version)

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
    ) -> "Progress":
        if stored.get("version") not in range(1, VERSION + 1):
            raise ArgumentError(
                f"This is not a loader's state of a version up to {VERSION}, the newest known here."
            )
        collation = stored.get("collation")
        return Progress(
            stored["epoch"],
            GlobalState.from_stored(stored["randomness"]),
            stored.get("generators") or _by_path(stored["randomness"]["torch"][1:], loader, roots),
            stored["position"],
            stored.get("digest"),
            stored.get("begun_at_version", 1),
            collation=collation and Randomness(GlobalState.from_stored(collation)),
            collation_generators=stored.get("collation_generators", "{}"),
        )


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
