"""Recomputation in an eager step repeats a layer's operators, and not its Python.

So a counter, a draw from NumPy or BatchNorm's statistics move once, as without recomputation.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock.base._torch import version_of
from oarlock.base.errors import UsageError
from oarlock.base.random import forked
from oarlock.graph import _torch
from oarlock.graph._torch import pytree
from oarlock.spmd.passes.recompute import is_costly

aten = torch.ops.aten


@contextlib.contextmanager
def recomputing(
    layers: Sequence[nn.Module], is_selective: bool, device: torch.device
) -> Iterator[None]:
    """Inside this block, these layers keep only their inputs for backward."""
    recording, depth = contextlib.ExitStack(), 0

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1
        if depth == 1 and torch.is_grad_enabled():
            recording.enter_context(_LayerTape(is_selective, device).recording())

    def leave(*_: Any) -> None:
        nonlocal depth
        depth -= 1
        if not depth:
            recording.close()

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave, prepend=True, always_call=True))
        yield


class _Made(NamedTuple):
    """This stands for a tensor that a call on the tape has returned."""

    call: int
    result: int


class _Saved:
    """Autograd holds this in place of a tensor."""

    def __init__(self, tensor: Tensor, made: _Made | None) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.made, self.version = made, version_of(tensor)


class _LayerTape(_torch.TorchDispatchMode):
    def __init__(self, is_selective: bool, device: torch.device) -> None:
        super().__init__()
        self._is_selective, self._device = is_selective, device
        self._calls: list[tuple[Any, Any]] = []
        #: These results, by call, are kept and not computed again.
        self._kept: dict[int, list[Any]] = {}
        #: By id, each result is listed with the call whose memory it lies in, or None for an input.
        self._made: dict[int, tuple[Tensor, _Made, int | None]] = {}
        self._given: list[tuple[Tensor, int]] = []
        self._saved: list[_Saved] = []
        self._can_repeat = True
        self._generators = (
            torch.get_rng_state(),
            device.type == "cuda" and torch.cuda.get_rng_state(device),
        )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack), self:
            yield
        self._made.clear()
        self._saved = [each for each in self._saved if each.made and self._can_repeat]
        for each in self._saved:
            each.tensor = None
        if not self._saved:
            self._forget()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, named = _torch.signature_of(func), _torch.by_name(func, args, kwargs or {})
        result, number = func(*args, **(kwargs or {})), len(self._calls)
        targets = pytree.tree_leaves([named[name] for name in signature.written])
        memories = [self._memory_of(each) for each in targets if isinstance(each, Tensor)]
        self._can_repeat &= None not in memories and named.get("generator") is None
        for each in memories:
            self._kept.pop(each, None)  # type: ignore[arg-type]
        if func is aten.native_batch_norm.default and named["training"]:
            args = *args[:3], None, None, *args[5:]  # it writes to them, and does not say so
        self._calls.append(
            (func, pytree.tree_map_only(Tensor, self._stand_in, (args, kwargs or {})))
        )
        results = pytree.tree_leaves(result)
        memory = self._memory_of(args[0]) if signature.is_view else number
        for index, each in enumerate(results):
            if isinstance(each, Tensor) and not signature.written:
                self._made[id(each)] = each, _Made(number, index), memory
        if self._is_selective and is_costly(func):
            self._kept[number] = [x.detach() if isinstance(x, Tensor) else x for x in results]
        return result

    def _memory_of(self, tensor: Tensor) -> int | None:
        return self._made[id(tensor)][2] if id(tensor) in self._made else None

    def _stand_in(self, tensor: Tensor) -> Any:
        if id(tensor) in self._made:
            return self._made[id(tensor)][1]
        self._given.append((tensor, version_of(tensor)))
        return tensor

    def _pack(self, tensor: Tensor) -> _Saved:
        made = self._made[id(tensor)][1] if id(tensor) in self._made else None
        self._saved.append(saved := _Saved(tensor, made))
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.tensor is None:
            self._repeat()
        assert saved.tensor is not None
        _check_unchanged(saved.tensor, saved.version)
        return saved.tensor

    def _repeat(self) -> None:
        for each in self._given:
            _check_unchanged(*each)
        results: list[list[Any]] = []

        def real(value: Any) -> Any:
            return results[value.call][value.result] if isinstance(value, _Made) else value

        with (
            forked([self._device]),
            torch.no_grad(),
            torch.autocast(self._device.type, enabled=False),
        ):
            torch.set_rng_state(self._generators[0])
            if isinstance(self._generators[1], Tensor):
                torch.cuda.set_rng_state(self._generators[1], self._device)
            for number, (func, arguments) in enumerate(self._calls):
                args, kwargs = pytree.tree_map(
                    real, arguments, is_leaf=lambda x: isinstance(x, _Made)
                )
                results.append(self._kept.get(number) or pytree.tree_leaves(func(*args, **kwargs)))
        for saved in self._saved:
            saved.tensor = tensor = real(saved.made)
            saved.version = version_of(tensor)
        self._forget()

    def _forget(self) -> None:
        self._calls, self._kept, self._given, self._saved = [], {}, [], []


def _check_unchanged(tensor: Tensor, version: int) -> None:
    if version_of(tensor) != version:
        raise UsageError(
            f"A tensor of shape {list(tensor.shape)} that a recomputed layer needs for backward "
            "has been modified by an in-place operator."
        )
