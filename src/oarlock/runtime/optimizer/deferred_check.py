"""A GPU skips a non-finite update by itself, so that the host need not wait for the check."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from oarlock.runtime.host_copy import HostCopy


@contextlib.contextmanager
def handing_over(optimizer: Any, name: str, value: Tensor | None) -> Iterator[None]:
    """Give a fused optimizer its `found_inf` or its `grad_scale`, as a `GradScaler` does."""
    if value is None:
        yield
        return
    setattr(optimizer, name, value)
    try:
        yield
    finally:
        delattr(optimizer, name)


class DeferredFiniteCheck:
    def __init__(self) -> None:
        #: The flag is 1 if the gradients are not finite. `_copied` has it in pinned memory.
        self._flag: Tensor | None = None
        self._copied: HostCopy | None = None

    def expect(self, norm: Tensor) -> None:
        self._flag = norm.isfinite().logical_not().float()
        self._copied = HostCopy(self._flag)

    def skipping(self, optimizer: Any) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a fused optimizer's step heeds the flag."""
        flag, self._flag = self._flag, None
        return handing_over(optimizer, "found_inf", flag)

    def was_skipped(self) -> bool:
        """Return True once for each update that was skipped."""
        copied, self._copied = self._copied, None
        return bool(copied and copied.read())
