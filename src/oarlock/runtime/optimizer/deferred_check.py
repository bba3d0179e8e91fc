"""Lets a GPU skip an update by itself, so that the host need not wait to learn whether it must."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class DeferredFiniteCheck:
    def __init__(self) -> None:
        #: 1 if the gradients are not finite: on the device, and in pinned memory once `_copied`.
        self._flag: Tensor | None = None
        self._copied: tuple[Tensor, torch.Event] | None = None

    def expect(self, norm: Tensor) -> None:
        self._flag = norm.isfinite().logical_not().float()
        self._copied = self._flag.to("cpu", non_blocking=True), torch.Event(norm.device)
        self._copied[1].record(torch.accelerator.current_stream(norm.device))

    @contextlib.contextmanager
    def skipping(self, optimizer: Any) -> Iterator[None]:
        """A fused kernel reads `found_inf`, as it does for a `GradScaler`."""
        if self._flag is None:
            yield
            return
        optimizer.found_inf, self._flag = self._flag, None
        try:
            yield
        finally:
            del optimizer.found_inf

    def was_skipped(self) -> bool:
        """True once for each such update."""
        if self._copied is None:
            return False
        (flag, event), self._copied = self._copied, None
        event.synchronize()
        return bool(flag)
