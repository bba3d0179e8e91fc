"""A tensor loader copies a checkpoint's tensors into existing ones, whatever their layouts."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.casts import check_cast, may_overflow
from oarlock.base.errors import CheckpointError
from oarlock.checkpoint.manifest import TensorEntry
from oarlock.checkpoint.readers.reader import CheckpointReader, ReadRequest
from oarlock.checkpoint.state.live import memory_of
from oarlock.tensor.dtensors import layout_of, neutral_term
from oarlock.tensor.layout import overlap, part
from oarlock.tensor.patches import Patch, patches_of


@dataclass
class _Target:
    request: ReadRequest
    patches: list[Patch]
    #: This rank's term of a partial tensor is set to this, if another rank's gets the value.
    neutral: int | None
    #: That key is loaded into the same memory, so this one must agree with it.
    tied_to: str | None


class TensorLoader:
    def __init__(self, reader: CheckpointReader) -> None:
        self._reader = reader
        self._targets: list[_Target] = []
        self._first: dict[Hashable, ReadRequest] = {}
        self._narrowed: list[tuple[ReadRequest, torch.dtype]] = []

    def add(
        self, key: str, entry: TensorEntry, tensor: Tensor, cast_to: torch.dtype | None = None
    ) -> None:
        """Schedule a copy into `tensor`, which its owner will afterwards cast to `cast_to`."""
        patches = patches_of(tensor, key)
        neutral = neutral_term(layout_of(tensor)) if isinstance(tensor, DTensor) else None
        request = ReadRequest(key, entry, [each.box for each in patches if neutral is None])
        first = self._first.setdefault(memory_of(tensor), request)
        if first is request or first.entry.pieces != entry.pieces:
            tied_to = None if first is request else first.key
            self._targets.append(_Target(request, patches, neutral, tied_to))
        dtype = cast_to or tensor.dtype
        if entry.dtype is None or may_overflow(entry.torch_dtype, dtype):
            self._narrowed.append((request, dtype))

    def has(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in self._first

    def check(self) -> None:
        """Raise for damage or overflow before anything changes. Narrowed tensors are read twice."""
        self._reader.check([each.request for each in self._targets])
        dtypes = {id(request): dtype for request, dtype in self._narrowed}
        for request, _, block in self._reader.read([request for request, _ in self._narrowed]):
            check_cast(request.key, block, dtypes[id(request)])

    def fill(self) -> None:
        self._copy([each for each in self._targets if each.tied_to is None])
        self._copy([each for each in self._targets if each.tied_to is not None])
        for target in self._targets:
            if target.neutral is not None:
                for patch in target.patches:
                    patch.view.fill_(target.neutral)

    def _copy(self, targets: list[_Target]) -> None:
        by_request = {id(each.request): each for each in targets}
        for request, box, block in self._reader.read([each.request for each in targets]):
            target = by_request[id(request)]
            for patch in target.patches:
                if (both := overlap(box, patch.box)) is None:
                    continue
                own, stored = part(patch.view, both, patch.box), part(block, both, box)
                if target.tied_to is None:
                    own.copy_(stored)
                elif not torch.allclose(own, stored.to(own), rtol=0, atol=0, equal_nan=True):
                    raise CheckpointError(
                        f"{request.key} and {target.tied_to} are tied here, but differ in the "
                        "checkpoint. Untie them, or leave one out."
                    )
