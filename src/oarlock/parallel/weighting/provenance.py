"""A batch is followed from the loader to the loss, so that backward knows its size.

A loop may read ahead, skip batches, evaluate in between or add up several batches' losses, so the
batch that was yielded last says nothing. Its tensors carry its `Origin` instead, and pass it on to
what is computed from them. A wrapper takes it off its inputs and puts it on its outputs, so the
model itself runs on plain tensors.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.base._torch import ignoring_subclasses, in_backward, uncompiled
from oarlock.comm import world
from oarlock.parallel import _torch
from oarlock.parallel.rng.functions import TENSOR_DRAWS
from oarlock.parallel.rng.streams import NOW, RankStream
from oarlock.parallel.trees import leaves, map_leaves
from oarlock.parallel.weighting import origins, uneven
from oarlock.parallel.weighting.origins import Origin, UnevenBatches

_BACKWARDS = {Tensor.backward, torch.autograd.backward}
# These look at the class, or would store it.
_AS_PLAIN = {Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__}


class LocalBatchTensor(Tensor):
    """This tensor was computed from the rank's local batch. It acts like any other."""

    _origin: Origin

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return uncompiled(_call)(func, types, args, kwargs or {})


def as_local_batch(batch: Any, origin: Origin, epoch: UnevenBatches) -> Any:
    """Return the batch with tensors that carry `origin`."""

    def marked(leaf: Any) -> Any:
        if type(leaf) not in (Tensor, LocalBatchTensor):
            return leaf
        with ignoring_subclasses():
            # The leaf may be the dataset's own.
            alias = leaf if leaf.requires_grad else leaf.detach()
        _mark([alias], origin)
        return alias

    batch = map_leaves(marked, batch)
    if threading.current_thread() is not threading.main_thread():
        # The ranks' threads are not equally far ahead, so nothing may depend on how far.
        epoch.add(origin if origin.sizes is not None else Origin(0), outlives_epoch=True)
    elif origin.sizes is not None and torch.is_grad_enabled():
        has_tensors = any(isinstance(each, LocalBatchTensor) for each in leaves(batch))
        epoch.add(origin, outlives_epoch=not has_tensors)
    return batch


def run_model(model: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Origin | None]:
    """Return the model's outputs, and the origin that `pass_on` must give them."""
    inputs = list(leaves((args, kwargs)))
    marked_inputs = [each for each in inputs if isinstance(each, LocalBatchTensor)]
    origin = _origin_of(marked_inputs)
    if origin is None and origins.untraced().sizes is not None:
        origin = Origin(hash((len(inputs), *map(_length, inputs))), is_traced=False)
    with as_plain(marked_inputs):
        return model(*args, **kwargs), origin


def pass_on(origin: Origin, outputs: Any) -> None:
    _mark(leaves(outputs), origin)


@contextlib.contextmanager
def as_plain(tensors: Iterable[Any]) -> Iterator[None]:
    """Inside this context, the very same objects have the class `Tensor`."""
    before = {each: each._origin for each in tensors if isinstance(each, LocalBatchTensor)}
    for each in before:
        each.__class__ = Tensor  # type: ignore[assignment]
        del each._origin
    try:
        yield
    finally:
        for each, origin in before.items():
            each._origin, each.__class__ = origin, LocalBatchTensor


def _call(func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    marked_inputs = _marked_in((*args, *kwargs.values()))
    origin = _origin_of(marked_inputs)
    if func in _BACKWARDS:
        with as_plain(marked_inputs), contextlib.ExitStack() as stack:
            if origin is not None and not in_backward():
                stack.enter_context(uneven.weighting(_roots(args[0], kwargs), origin))
            return func(*args, **kwargs)
    # Other subclasses must get their turn, which they take only among classes that they know.
    is_with_others = any(each not in (LocalBatchTensor, Tensor) for each in types)
    has_plain_turn = marked_inputs and (is_with_others or func in _AS_PLAIN)
    with as_plain(marked_inputs) if has_plain_turn else ignoring_subclasses():
        if func in TENSOR_DRAWS and NOW.told is None and world.get_world_size() > 1:
            with RankStream(world.get_rank()):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
    if origin is not None and not _is_kept_by_script(result, args):
        _mark(result if isinstance(result, tuple | list) else [result], origin)
    return result


def _is_kept_by_script(result: Any, args: Sequence[Any]) -> bool:
    """`mask.to(x)` and `total.add_(x)` return a tensor that outlives the batch."""
    return bool(args) and result is args[0] and type(result) is Tensor and result.grad_fn is None


def _marked_in(arguments: Iterable[Any]) -> list[LocalBatchTensor]:
    found = []
    for each in arguments:
        if isinstance(each, LocalBatchTensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _marked_in(each)
    return found


def _mark(values: Iterable[Any], origin: Origin) -> None:
    with ignoring_subclasses():
        for each in values:
            # A count or a logged loss outlives its batch, and says nothing of the next.
            if type(each) in (Tensor, LocalBatchTensor) and (
                each.ndim or each.requires_grad or _torch.is_in_custom_function()
            ):
                each._origin, each.__class__ = origin, LocalBatchTensor


def _origin_of(marked_inputs: Sequence[LocalBatchTensor]) -> Origin | None:
    if all(each._origin is marked_inputs[0]._origin for each in marked_inputs):
        return marked_inputs[0]._origin if marked_inputs else None
    return origins.combined(each._origin for each in marked_inputs)


def _length(value: Any) -> int:
    has_length = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if has_length else 0


def _roots(losses: Any, kwargs: dict[str, Any]) -> list[tuple[Any, float]]:
    """Return the nodes that a call of `backward` starts from, each with its gradient."""
    losses = losses if isinstance(losses, list | tuple) else [losses]
    given = kwargs.get("gradient", kwargs.get("grad_tensors"))
    gradients = given if isinstance(given, list | tuple) else [given] * len(losses)
    return [
        (loss.grad_fn, x.item() if isinstance(x, Tensor) and x.numel() == 1 else 1.0)
        for loss, x in zip(losses, gradients, strict=False)
        if getattr(loss, "grad_fn", None) is not None
    ]
