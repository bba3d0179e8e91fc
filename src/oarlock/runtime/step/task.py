"""A task is what one process would run: the model and the loss, as the strategy has them."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from oarlock.base.errors import UnfitCallError, unknown_name
from oarlock.planner.lowering.workload import recomputable_layers, repeated_layers
from oarlock.planner.strategy import Strategy
from oarlock.runtime.step.call import Mode, StepCall
from oarlock.runtime.step.substitution import Arguments

NO_COLLECTIVES = (
    "A step is written for one device, and its tensors are the whole batch's, so it cannot call a "
    "collective itself. Remove the call; use BatchNorm in place of SyncBatchNorm."
)


@dataclass(frozen=True)
class StepTask:
    """A task runs the forward pass and the loss. Both runners and `verify` go through it."""

    #: Messages name this function.
    front: ClassVar[str] = "to_static"
    model: nn.Module
    loss: Callable[..., Any] | None
    strategy: Strategy
    device: torch.device

    @property
    def accumulates(self) -> bool:
        return self.strategy.gradient_merge.enable and self.strategy.gradient_merge.k_steps > 1

    @property
    def modules(self) -> list[nn.Module]:
        return [self.model, self.loss] if isinstance(self.loss, nn.Module) else [self.model]

    def own_memory(self, limit: int) -> int:
        """Return how much of a rank's memory limit is this model's."""
        return limit

    def check(self, call: StepCall) -> None:
        given = Arguments(call, call.tensors, may_share=True)
        args, kwargs, label = given.inputs, given.keywords, given.label
        if call.mode == "predict":
            _check_arguments("model", self.model, args, kwargs, "All go to the model")
            return
        how = "Of two or more positional arguments, the last goes to the loss"
        _check_arguments("model", self.model, args, kwargs, how)
        _check_arguments("loss", self.loss, [None, *label], {}, how)

    def run(self, mode: Mode, given: Arguments) -> tuple[Tensor | None, Any]:
        """Return the loss, and what the step returns to its caller."""
        with self.autocast():
            return self._finish(mode, self._forward(given.inputs, given.keywords), given.label)

    def _forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        amp = self.strategy.amp
        if not (amp.enable and amp.level == "o2"):
            return self.model(*args, **kwargs)
        weights = ((name, x) for name, x in self.model.named_parameters() if x.dim() > 1)
        cast = {
            name: x.to(getattr(torch, amp.dtype)) for name, x in weights if x.is_floating_point()
        }
        return torch.func.functional_call(self.model, cast, tuple(args), kwargs)

    def _finish(self, mode: Mode, outputs: Any, label: Sequence[Any]) -> tuple[Tensor | None, Any]:
        if mode == "predict" or self.loss is None:
            return None, outputs
        returned = self.loss(outputs, *label)
        has_metrics = (
            isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
        )
        loss = returned[0] if has_metrics else returned
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            found = (
                f"{loss.dtype} of shape {list(loss.shape)}"
                if isinstance(loss, Tensor)
                else repr(type(loss))
            )
            raise UnfitCallError(
                f"loss must return one floating-point number, or that and a dict of metrics, "
                f"not {found}."
            )
        loss = loss.reshape(())
        return loss, (loss, dict(returned[1])) if has_metrics else loss

    def recomputed_layers(self) -> list[str]:
        """Return the named layers, or else the outermost repeated ones, or else the children."""
        section, modules = self.strategy.recompute, dict(self.model.named_modules())
        if not section.enable:
            return []
        if unknown := [name for name in section.layers if name not in modules]:
            raise unknown_name("layer in recompute.layers:", unknown[0], modules)
        return section.layers or recomputable_layers(self.model)

    def layers_kept_together(self) -> list[str]:
        """Return the layers that no stage boundary splits: the named class's, or the repeated."""
        pipeline = self.strategy.pipeline
        if not (pipeline.enable and (kind := pipeline.vpp_seg_method)):
            return repeated_layers(self.model)
        kinds = {name: type(module).__name__ for name, module in self.model.named_modules()}
        if kind not in kinds.values():
            raise unknown_name("class in pipeline.vpp_seg_method:", kind, set(kinds.values()))
        return [name for name in kinds if kinds[name] == kind]

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        amp = self.strategy.amp
        if not amp.enable:
            return contextlib.nullcontext()  # so that an autocast around the step holds
        return torch.autocast(self.device.type, getattr(torch, amp.dtype))


def _check_arguments(name: str, function: Any, args: Sequence[Any], kwargs: Any, how: str) -> None:
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
    except ValueError:  # a built-in
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UnfitCallError(f"The {name} cannot take these arguments: {error}. {how}.") from None
