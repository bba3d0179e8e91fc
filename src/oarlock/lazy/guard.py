"""This module has `LazyGuard`, and the dispatch mode through which it records a constructor."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from oarlock.base._torch import intercept_data_assignment, tensors_in
from oarlock.base.errors import UsageError
from oarlock.lazy._torch import TorchDispatchMode
from oarlock.lazy.tensor import LazyTensor, dispatch, initialize, is_guarded, lend_memory, scratch


class LazyGuard:
    """Tensors that are made inside `with LazyGuard():` take no memory until they are used.

    What a constructor does to them is recorded, and replayed for one tensor at a time. `to_static`,
    `group_sharded_parallel`, `shard_layer` and `shard_tensor` keep only this rank's shard of each.
    Any other use, or a parameter's `initialize()`, makes it whole. The values, and the state that
    the random generators are left in, are those that the same code gives without the guard.

    >>> import torch
    >>> with LazyGuard():
    ...     layer = torch.nn.Linear(2, 1)
    ...     _ = torch.nn.init.ones_(layer.weight), layer.bias.data.zero_()
    >>> layer(torch.ones(2)).item()
    2.0
    """

    def __init__(self) -> None:
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._entered.append(_guarding())
        self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


def initialize_module(model: nn.Module, but: Iterable[Tensor] = ()) -> None:
    """Give a module's tensors their values before training, even those that are mere attributes."""
    if is_guarded.get():
        raise UsageError("LazyGuard is for building a model. End its `with` block before this.")
    if any(isinstance(each, LazyTensor) for each in (*model.parameters(), *model.buffers())):
        left = set(map(id, but))
        for tensor in tensors_in([vars(each) for each in model.modules()]):
            if id(tensor) not in left:
                initialize(tensor)


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """Inside this block new tensors have memory, even if a `LazyGuard` is open."""
    token = is_guarded.set(False)
    try:
        yield
    finally:
        is_guarded.reset(token)


@contextlib.contextmanager
def _guarding() -> Iterator[None]:
    if is_guarded.get():
        yield
        return
    intercept_data_assignment(lend_memory)
    with contextlib.ExitStack() as restore, _RecordingMode():
        restore.callback(is_guarded.reset, is_guarded.set(True))
        restore.callback(scratch.clear)
        yield


class _RecordingMode(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return dispatch(func, args, kwargs or {})
