"""One call of a step: which arguments go to the model and to the loss, and what comes back."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from oarlock.base.errors import UnfitCallError, unknown_name
from oarlock.planner.strategy import Strategy
from oarlock.planner.workload import recomputable_layers, repeated_layers
from oarlock.program._torch import pytree
from oarlock.program.trees import flatten

Mode: TypeAlias = Literal["train", "eval", "predict"]


class Call:
    """The arguments, as a list of tensors and all that is not a tensor."""

    def __init__(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.mode = mode
        # A tokenizer's batch is a mapping that pytree does not know.
        args = tuple(
            dict(x) if isinstance(x, Mapping) and pytree.tree_is_leaf(x) else x for x in args
        )
        leaves, self._spec = flatten((args, dict(kwargs)))
        self.tensors = [torch.as_tensor(x) for x in leaves if isinstance(x, Tensor | np.ndarray)]
        self._others = tuple(Tensor if isinstance(x, Tensor | np.ndarray) else x for x in leaves)
        if odd := [each for each in self._others if not _is_plain(each)]:
            raise UnfitCallError(
                f"A step takes tensors and plain values, not a {type(odd[0]).__name__}."
            )

    @property
    def structure(self) -> Hashable:
        return self.mode, self._spec, self._others, tuple(map(type, self._others))

    def arguments(
        self, tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Any], dict[str, Any], Sequence[Any]]:
        """The model's positional and keyword arguments, and the loss's after the outputs."""
        given = iter(tensors)
        leaves = [next(given) if each is Tensor else each for each in self._others]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        has_label = self.mode != "predict" and len(args) > 1
        return args[: len(args) - has_label], kwargs, args[len(args) - has_label :]


@dataclass(frozen=True)
class Task:
    """What one process would run."""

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

    def check(self, call: Call) -> None:
        args, kwargs, label = call.arguments(call.tensors)
        if call.mode == "predict":
            _check_arguments("model", self.model, args, kwargs, "All go to the model")
            return
        how = "Of two or more positional arguments, the last goes to the loss"
        _check_arguments("model", self.model, args, kwargs, how)
        _check_arguments("loss", self.loss, [None, *label], {}, how)

    def run(self, call: Call, tensors: Sequence[Tensor]) -> tuple[Tensor | None, Any]:
        """The loss, and what the step returns."""
        args, kwargs, label = call.arguments(tensors)
        with self.autocast():
            return self.finish(call, self.forward(args, kwargs), label)

    def forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        amp = self.strategy.amp
        if not (amp.enable and amp.level == "o2"):
            return self.model(*args, **kwargs)
        weights = ((name, x) for name, x in self.model.named_parameters() if x.dim() > 1)
        cast = {
            name: x.to(getattr(torch, amp.dtype)) for name, x in weights if x.is_floating_point()
        }
        return torch.func.functional_call(self.model, cast, tuple(args), kwargs)

    def finish(self, call: Call, outputs: Any, label: Sequence[Any]) -> tuple[Tensor | None, Any]:
        if call.mode == "predict" or self.loss is None:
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
        """Those that are named, or else the outermost that are repeated, or else the children."""
        section, modules = self.strategy.recompute, dict(self.model.named_modules())
        if not section.enable:
            return []
        if unknown := [name for name in section.layers if name not in modules]:
            raise unknown_name("layer in recompute.layers:", unknown[0], modules)
        return section.layers or recomputable_layers(self.model)

    def layers_kept_together(self) -> list[str]:
        """Those that a pipeline does not cut: of the class that is named, or else the repeated."""
        pipeline = self.strategy.pipeline
        if not (pipeline.enable and (kind := pipeline.vpp_seg_method)):
            return repeated_layers(self.model)
        kinds = {name: type(module).__name__ for name, module in self.model.named_modules()}
        if kind not in kinds.values():
            raise unknown_name("class in pipeline.vpp_seg_method:", kind, set(kinds.values()))
        return [name for name in kinds if kinds[name] == kind]

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        amp = self.strategy.amp
        return torch.autocast(self.device.type, getattr(torch, amp.dtype), enabled=amp.enable)


def _is_plain(value: Any) -> bool:
    """Tensors inside an unknown object would be neither cut nor read again."""
    inside = () if isinstance(value, type | nn.Module) else getattr(value, "__dict__", {}).values()
    return isinstance(value, Hashable) and not any(isinstance(each, Tensor) for each in inside)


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
