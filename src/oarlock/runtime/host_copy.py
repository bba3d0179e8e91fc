"""The host reads a GPU's tensor later, so that it is free to queue more work meanwhile."""

from typing import Any

import torch
from torch import Tensor


class HostCopy:
    """This copies a GPU's tensor in the order of its stream, and waits for no later work."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._done = tensor.to("cpu", non_blocking=True), torch.Event(tensor.device)
        self._done.record(torch.accelerator.current_stream(tensor.device))

    def read(self) -> Any:
        """Return its values as `tolist` does."""
        self._done.synchronize()
        return self._copy.tolist()
