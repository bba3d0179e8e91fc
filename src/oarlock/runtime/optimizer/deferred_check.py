"""A GPU skips a non-finite update by itself, so that the host need not wait for the check."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class DeferredFiniteCheck:
    def __init__(self) -> None:
        #: The flag is 1 if the gradients are not finite. `_copied` has it in pinned memory.
        self._flag: Tensor | None = None
        self._copied: tuple[Tensor, torch.Event] | None = None

    def expect(self, norm: Tensor) -> None:
        self._flag = norm.isfinite().logical_not().float()
        self._copied = self._flag.to("cpu", non_blocking=True), torch.Event(norm.device)
        self._copied[1].record(torch.accelerator.current_stream(norm.device))

    @contextlib.contextmanager
    def skipping(self, optimizer: Any) -> Iterator[None]:
        """Hand the flag to a fused optimizer as `found_inf`, as a `GradScaler` does."""
        if self._flag is None:
            yield
            return
        optimizer.found_inf, self._flag = self._flag, None
        try:
            yield
        finally:
            del optimizer.found_inf

    def was_skipped(self) -> bool:
        """Return True once for each update that was skipped."""
        if self._copied is None:
            return False
        (flag, event), self._copied = self._copied, None
        event.synchronize()
        return bool(flag)
