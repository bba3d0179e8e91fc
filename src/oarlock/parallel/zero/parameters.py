"""At level `p_g_os`, parameters are sharded along dim 0 and gathered only while in use.

While the model runs, using `layer.weight` gathers that weight's block; the last few blocks stay.
Autograd saves a note of where a weight is in place of the weight, and gathers it again in backward.
So nothing depends on which module uses a weight, or in which order, and memory is only ever freed
by dropping references to it. The blocks that the last pass used next are gathered ahead.
"""

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Parameter

from oarlock.base._torch import (
    after_backward,
    ignoring_subclasses,
    in_backward,
    uncompiled,
    version_of,
)
from oarlock.base.errors import UsageError
from oarlock.parallel import _torch
from oarlock.parallel.negotiation import Milestone, negotiator_of
from oarlock.parallel.zero.block import ParameterBlock, WeightBlock
from oarlock.parallel.zero.gradients import GradientScatterer

# Two are kept, so that a module may alternate between its own weights and a child's.
_BLOCKS_KEPT = 2
# Between lie `_read`, `read`, and the `__getitem__` and `__getattr__` that find a parameter.
_FRAMES_TO_THE_READER = 5
_STALE_CAST = (
    "Forward has changed a linear layer's weight between two of its uses under autocast. One "
    "process would go on with the old values, which autocast has cached, and level p_g_os keeps no "
    "such cache. Give torch.autocast cache_enabled=False, so that the second use sees the change."
)

_gatherers: weakref.WeakSet["ParameterGatherer"] = weakref.WeakSet()


def in_use(tensor: Tensor) -> Tensor:
    """Return the whole weight for a parameter of a running model, and any other tensor as it is."""
    for gatherer in _gatherers:
        # In backward, only a recomputation has gradients enabled.
        if tensor in gatherer.places and (gatherer.depth or torch.is_grad_enabled()):
            return gatherer.read(tensor)
    return tensor


def before_using_shards() -> None:
    """The script may be about to write to shards, which weights on their way would not show."""
    for gatherer in _gatherers:
        gatherer.prefetcher.drop()


def _autocast_dtype_of_linear(parameter: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast will cast a parameter that `nn.Linear.forward` reads.

    Without its cache, autocast would sum the gradients of a weight's several uses in float32.
    """
    with ignoring_subclasses():
        device, dtype = parameter.device.type, parameter.dtype
    if not (torch.is_autocast_enabled(device) and torch.is_autocast_cache_enabled()):
        return None
    reader = sys._getframe(_FRAMES_TO_THE_READER)
    is_linear = reader.f_code is nn.Linear.forward.__code__
    if is_linear and type(reader.f_locals["input"]) is Tensor and dtype is torch.float32:
        return torch.get_autocast_dtype(device)
    return None


class ParameterGatherer:
    """A gatherer keeps a model's most recently used blocks whole."""

    def __init__(
        self,
        groups: Sequence[Sequence[Parameter]],
        scatterer: GradientScatterer,
        linear: Collection[Parameter],
    ) -> None:
        """`linear` holds the parameters of `nn.Linear` layers."""
        self._groups, self._scatterer, self._linear = groups, scatterer, linear
        self.prefetcher = scatterer.prefetcher
        self._negotiator = negotiator_of(scatterer.sharding.transport)
        self._negotiator.losses_over.add(scatterer.ranks)
        self.places: dict[Tensor, tuple[ParameterBlock, int]] = {}
        self._recent: list[WeightBlock] = []
        self._in_forward = False
        #: If autocast is on around this forward, these weights' casts are cached, at these writes.
        self._cached: dict[tuple[ParameterBlock, int], int] | None = None
        #: For each running module, this holds the saved-tensor hooks that it has set up, if any.
        self._savers: list[saved_tensors_hooks | None] = []
        self._blocks = [
            ParameterBlock(group, scatterer, all(each in linear for each in group))
            for group in groups
        ]
        for block, group in zip(self._blocks, groups, strict=True):
            self.places.update({each: (block, index) for index, each in enumerate(group)})
        _gatherers.add(self)

    @property
    def depth(self) -> int:
        return len(self._savers)

    def attach(self, module: nn.Module) -> None:
        # Any module may be the first to be called: `generate` runs an encoder by itself.
        for each in module.modules():
            if any(parameter in self.places for parameter in each.parameters()):
                _torch.intercept_parameter_reads(each, self.read)
                each.register_forward_pre_hook(self._before_module, prepend=True)
                each.register_forward_hook(self._after_module, always_call=True)

    def detach(self, module: nn.Module) -> None:
        for each in module.modules():
            _torch.stop_intercepting(each, self)

    def serving(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method, so that a rank that is done serves those that still run the model."""

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            self._negotiator.reach(Milestone.LOSS)
            return result

        return call

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterGatherer":
        """A copy of the model takes the hooks along, and they are then this one's."""
        return ParameterGatherer(
            *copy.deepcopy((self._groups, self._scatterer, self._linear), memo)
        )

    def __reduce__(self) -> Any:
        raise UsageError("A sharded model cannot be pickled. Pickle what its gather_model() gives.")

    def read(self, parameter: Tensor) -> Tensor:
        return uncompiled(self._read)(parameter)  # type: ignore[no-any-return]

    def fetch(self, block: ParameterBlock, position: int) -> Tensor:
        """Return a whole weight for backward."""
        block.scatterer.begin()
        return self._using(block).wholes()[position].detach()

    def _read(self, parameter: Tensor) -> Tensor:
        running = self._savers or (self._scatterer.in_progress and in_backward())
        if not running or parameter not in self.places:
            return parameter
        block, index = self.places[parameter]
        if dtype := _autocast_dtype_of_linear(parameter):
            if self._in_forward and self._cached is not None and parameter.requires_grad:
                writes = block.writes_to(index)
                if self._cached.setdefault((block, index), writes) != writes:
                    raise UsageError(_STALE_CAST)
            if not block.is_gathered:
                return self._using(block.casts.get(dtype, block)).weights()[index]
        return self._using(block).weights()[index]

    def _using(self, block: WeightBlock) -> WeightBlock:
        if self._recent and self._recent[-1] is block:
            return block
        if not self._recent and in_backward():
            after_backward(self._release_all)
            self.prefetcher.begin_pass(is_backward=True)
        if block in self._recent:
            self._recent.remove(block)
        self._recent.append(block)
        for old in self._recent[:-_BLOCKS_KEPT]:
            if not (self._in_forward and old.is_held()):
                self._release(old)
        return block

    def _release_all(self) -> None:
        self.prefetcher.end_pass()
        while self._recent:
            self._release(self._recent[-1])

    def _release(self, block: WeightBlock) -> None:
        self._recent.remove(block)
        try:
            if self._in_forward:
                block.keep_changes()
        finally:
            block.release()

    def _before_module(self, *_: Any) -> None:
        uncompiled(self._enter)()

    def _after_module(self, _module: nn.Module, _inputs: Any, outputs: Any) -> None:
        uncompiled(self._leave)(outputs)

    def _enter(self) -> None:
        # Checkpointing must be handed the same tensors in forward and in its recomputation, whether
        # it lies around the model or inside. So from any module on, our hooks come first.
        outer, saver = _torch.current_saved_tensors_hooks(), None
        if not (outer and isinstance(outer[0], _Saver) and outer[0].gatherer is self):
            pack = _Saver(self, outer)
            (saver := saved_tensors_hooks(pack, pack.unpack)).__enter__()
        self._savers.append(saver)
        if self.depth == 1 and not in_backward():
            # A backward that raised may have left blocks from before the last step.
            self._release_all()
            self._in_forward = True
            self._cached = {} if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))) else None
            self._scatterer.before_forward()
            for block in self._blocks:
                block.refresh_views()
            self.prefetcher.begin_pass(is_backward=False)

    def _leave(self, outputs: Any) -> None:
        if not self._savers:  # A hook before ours has raised.
            return
        if saver := self._savers.pop():
            saver.__exit__()
        if self._savers or in_backward():
            return
        try:
            self._release_all()
        finally:
            self._in_forward = False
        self._scatterer.after_forward(outputs)
        if sys.exception() is None or outputs is not None:  # Otherwise the forward has raised.
            self._negotiator.reach(Milestone.FORWARD)


class _SavedWeight(NamedTuple):
    block: ParameterBlock
    position: int
    view: tuple[Any, Any, Any]


class _SavedTensor(NamedTuple):
    tensor: Tensor
    version: int


@dataclass
class _Saver:
    """This hook saves a reference for a weight, and leaves other tensors to the script's hooks."""

    gatherer: ParameterGatherer
    outer: tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None

    def __call__(self, tensor: Tensor) -> Any:
        base = _torch.base_of(tensor)
        if (place := getattr(base, "_gathered_as", None)) and tensor.dtype is base.dtype:
            return _SavedWeight(*place, (tensor.shape, tensor.stride(), tensor.storage_offset()))  # type: ignore[call-arg]
        if self.outer:
            return [self.outer[0](tensor)]
        return _SavedTensor(tensor.detach(), version_of(tensor))

    def unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, _SavedWeight):
            return self.gatherer.fetch(saved.block, saved.position).as_strided(*saved.view)
        if self.outer:
            return self.outer[1](*saved)
        # Autograd makes this check itself only for what it saves itself.
        if version_of(saved.tensor) != saved.version:
            raise UsageError(
                "A tensor that backward needs has been modified by an inplace operation."
            )
        return saved.tensor  # type: ignore[no-any-return]
