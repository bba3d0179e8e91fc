"""A history lists the operators that wrote to some memory. Replaying it gives the contents."""

import contextlib
import ctypes
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oarlock.base._torch import tensors_in
from oarlock.lazy._torch import tree_leaves, tree_map_only, undisturbed

_LARGE_BYTES = 2**20
_clock = itertools.count()


@dataclass(eq=False)
class Memory:
    """A memory stands for a storage, which all views of a tensor share."""

    nbytes: int
    device: torch.device
    last_write: "RecordedCall | None" = None

    def allocate(self) -> torch.UntypedStorage:
        return torch.UntypedStorage(self.nbytes, device=self.device)


@dataclass(frozen=True)
class LazyView:
    """A view stands for a tensor in a recorded call."""

    memory: Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor, memory: Memory) -> "LazyView":
        offset = int(tensor.storage_offset())
        return LazyView(memory, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class RecordedCall:
    """A recorded call has a `LazyView` for each lazy tensor among its arguments and results."""

    operator: Any
    arguments: tuple[Any, dict[str, Any]]
    #: There is one for each returned tensor. None stands for an argument that is handed back.
    results: list[LazyView | None]
    #: These are the last writes to the tensors that it reads.
    needs: list["RecordedCall"]
    #: This is the generator that it draws from, with the state that it had then.
    draws: tuple[torch.Generator, Tensor] | None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    time: int = field(default_factory=_clock.__next__)

    def memories(self) -> set[Memory]:
        views = tree_leaves((self.arguments, self.results))
        return {each.memory for each in views if isinstance(each, LazyView)}

    def run(self, storages: dict[Memory, torch.UntypedStorage]) -> None:
        def tensor_of(view: LazyView) -> Tensor:
            if view.memory not in storages:
                storages[view.memory] = view.memory.allocate()
            return view.on(storages[view.memory])

        args, kwargs = tree_map_only(LazyView, tensor_of, self.arguments)
        with self._as_it_was():
            returned = tensors_in(self.operator(*args, **kwargs))
        for view, tensor in zip(self.results, returned, strict=True):
            if view is None:
                continue
            storage = tensor.untyped_storage()
            if LazyView.of(tensor, view.memory) == view and storage.nbytes() == view.memory.nbytes:
                storages[view.memory] = storage
            else:  # the meta kernel foretold other strides
                tensor_of(view).copy_(tensor)

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            restore.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            if self.draws:
                generator, state = self.draws
                restore.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            yield


def replay(memory: Memory) -> torch.UntypedStorage:
    """Compute what the memory holds now. Only needed calls run, and nothing outlives its use."""
    if memory.nbytes >= _LARGE_BYTES and memory.device.type == "cpu":
        _trim_heap()
    calls = _calls_behind(memory)
    last_use = {each: call for call in calls for each in call.memories()}
    storages: dict[Memory, torch.UntypedStorage] = {}
    with undisturbed():
        for call in calls:
            call.run(storages)
            for unused in call.memories() - {memory}:
                if last_use[unused] is call:
                    del storages[unused]
    return storages[memory]


def _trim_heap() -> None:
    """Return freed memory to the system. glibc would keep every hole between the kept shards."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _calls_behind(memory: Memory) -> list[RecordedCall]:
    assert memory.last_write is not None
    found, unvisited = {memory.last_write}, [memory.last_write]
    while unvisited:
        earlier = set(unvisited.pop().needs) - found
        found |= earlier
        unvisited += earlier
    return sorted(found, key=lambda call: call.time)
