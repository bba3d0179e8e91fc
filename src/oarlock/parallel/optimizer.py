"""Any `torch.optim` optimizer, over distributed parameters.

The optimizer never sees a distributed tensor. For the length of a step its parameters and state are
swapped for plain ones: this rank's pieces if its update is elementwise, and otherwise whole copies.
Between steps they are the model's parameters, with distributed state.
"""

import contextlib
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from oarlock.base.errors import ArgumentError, ArgumentTypeError, UsageError
from oarlock.comm import world
from oarlock.parallel.sync import weakly
from oarlock.tensor._torch import local_of
from oarlock.tensor.api import unshard_dtensor, whole_value
from oarlock.tensor.dtensors import laid_out, layout_of, piece_of, wrap
from oarlock.tensor.layout import Layout, box_shape

ShardFn: TypeAlias = Callable[[str, Tensor, Tensor], Tensor]

_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
)


_accumulators: weakref.WeakSet["ShardedOptimizer"] = weakref.WeakSet()


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Only for certain: a subclass with a `step` of its own may do anything."""
    step = inspect.unwrap(type(optimizer).step)
    return any(step is inspect.unwrap(known.step) for known in _ELEMENTWISE)


@dataclass
class StandIn:
    """The plain tensor that an optimizer updates in a parameter's place."""

    parameter: Tensor
    layout: Layout
    value: Tensor
    #: The parameter's state between steps, and the plain tensors that it was lent as.
    state: dict[str, Any]
    lent: dict[str, Any]


class ShardedOptimizer(optim.Optimizer):
    """The optimizer that `shard_optimizer` returns. It shares the inner one's groups and state."""

    # It is an Optimizer because schedulers insist. All else is the inner one's, so no super().
    def __init__(
        self, inner: optim.Optimizer, shard_fn: ShardFn | None = None, accumulation_steps: int = 1
    ) -> None:
        self._inner = inner
        self._shard_fn = shard_fn
        self._elementwise = is_elementwise(inner)
        self._accumulation_steps = accumulation_steps
        self._steps_asked = 0
        self._backward_passes: Counter[Tensor] = Counter()
        self._in_position: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._distribute_state()
        if accumulation_steps > 1:
            _accumulators.add(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters, unless `gradient_accumulation_steps` says that it is too soon."""
        self._steps_asked += 1
        loss = None
        if closure is not None and (self._elementwise or self._is_accumulating()):
            with torch.enable_grad():
                loss, closure = closure(), None
        if self._is_accumulating():
            return loss
        with torch.no_grad(), self._standing_in() as stand_ins:
            if closure is None:
                self._inner.step()
            else:
                loss = self._inner.step(lambda: self._evaluate(closure, stand_ins))
        self._steps_asked = 0
        self._backward_passes.clear()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, unless they are still being accumulated."""
        if not self._is_accumulating():
            self._inner.zero_grad(set_to_none)
            self._backward_passes.clear()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with distributed tensors. It takes no step to make it."""
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gives, or a plain optimizer's state for the same model."""
        self._inner.load_state_dict(state_dict)
        self._distribute_state()

    def empty_state(self, parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        """Room for state of the parameter's shape, where it will lie. A checkpoint fills it."""
        if (home := self._home(parameter)) is None:
            return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        box = home.box(parameter.shape, world.get_rank())
        local = local_of(parameter).new_empty(0 if box is None else box_shape(box), dtype=dtype)
        return self._placed(name, parameter, wrap(local, home, parameter.shape))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group to the inner optimizer."""
        self._inner.add_param_group(param_group)

    def __getattr__(self, name: str) -> Any:
        # A GradScaler asks this just before it unscales. Given a yes it would leave that to a fused
        # step, and pass the scale to this wrapper instead of to that step.
        if name == "_step_supports_amp_scaling" and self._is_accumulating():
            raise UsageError(
                "A GradScaler would unscale the same gradients again at each pass. Call its step "
                f"and update only after every {self._accumulation_steps} backward passes."
            )
        if name in ("_inner", "_step_supports_amp_scaling"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._inner!r})"

    def count_backward(self, parameter: Tensor) -> None:
        self._backward_passes[parameter] += 1

    def _is_accumulating(self) -> bool:
        so_far = max([self._steps_asked, *self._backward_passes.values()])
        return 0 < so_far < self._accumulation_steps

    def _home(self, parameter: Tensor) -> Layout | None:
        """The layout of the parameter's state; None to leave the parameter to the optimizer."""
        return layout_of(parameter) if isinstance(parameter, DTensor) else None

    def _device_of_update(self, parameter: Tensor) -> torch.device:
        return parameter.device

    def _distribute_state(self) -> None:
        """For state that was made, or loaded, without this wrapper."""
        for parameter, state in self._inner.state.items():
            if (home := self._home(parameter)) is not None:
                for name, value in state.items():
                    if _is_shaped_like(value, parameter) and value not in self._in_position:
                        state[name] = self._placed(name, parameter, laid_out(value, home))

    def _placed(self, name: str, parameter: Tensor, accumulator: DTensor) -> Tensor:
        if (device := self._device_of_update(parameter)) != accumulator.device:
            local = local_of(accumulator).to(device)
            accumulator = wrap(local, layout_of(accumulator), accumulator.shape)
        placed = self._shard_fn(name, parameter, accumulator) if self._shard_fn else accumulator
        if not isinstance(placed, DTensor) or placed.shape != parameter.shape:
            raise ArgumentError(
                f"shard_fn must return {name} as a distributed tensor of shape "
                f"{list(parameter.shape)}, but returned a {type(placed).__name__}."
            )
        self._in_position[placed] = True
        return placed

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[list[StandIn]]:
        state, groups = self._inner.state, self._inner.param_groups
        originals = [list(group["params"]) for group in groups]
        stand_ins = {
            parameter: self._stand_in(parameter, home)
            for parameters in originals
            for parameter in parameters
            if (home := self._home(parameter)) is not None
        }
        for each in stand_ins.values():
            state.pop(each.parameter, None)
            state[each.value] = dict(each.lent)
        for group, parameters in zip(groups, originals, strict=True):
            # In place, because LBFGS keeps the list.
            group["params"][:] = [stand_ins[p].value if p in stand_ins else p for p in parameters]
        try:
            yield list(stand_ins.values())
        finally:
            for group, parameters in zip(groups, originals, strict=True):
                group["params"][:] = parameters
            updated = [(each, state.pop(each.value)) for each in stand_ins.values()]
            state.update({each.parameter: each.state for each in stand_ins.values() if each.state})
        for each, values in updated:
            if values:
                state[each.parameter] = self._kept_state(each, values)
        self._publish(list(stand_ins.values()))

    def _stand_in(self, parameter: Tensor, home: Layout) -> StandIn:
        state = self._inner.state.get(parameter, {})
        accumulators = (layout_of(each) for each in state.values() if isinstance(each, DTensor))
        # Updating where the state lies moves least, and is what makes a `shard_fn` into ZeRO.
        layout = (
            next(accumulators, home).reduced()
            if self._elementwise
            else Layout.replicated(home.mesh)
        )
        value = piece_of(parameter, layout).to(self._device_of_update(parameter))
        lent = {
            name: _with_strides_of(value, piece_of(each, layout))
            if isinstance(each, DTensor)
            else each
            for name, each in state.items()
        }
        stand_in = StandIn(parameter, layout, value, state, lent)
        self._fetch_gradient(stand_in)
        return stand_in

    def _fetch_gradient(self, stand_in: StandIn) -> None:
        gradient, value = stand_in.parameter.grad, stand_in.value
        if gradient is not None and not (gradient.is_sparse and not self._elementwise):
            gradient = piece_of(
                gradient.to_dense() if gradient.is_sparse else gradient, stand_in.layout
            )
            gradient = _with_strides_of(value, gradient.to(value.device))
        holds_it = self._elementwise or world.get_rank() in stand_in.layout.mesh
        value.grad = gradient if holds_it else None

    def _evaluate(self, closure: Callable[[], Any], stand_ins: list[StandIn]) -> Any:
        """Lets an optimizer such as LBFGS run the model in the middle of its step."""
        with torch.no_grad():
            self._publish(stand_ins)
        for each in stand_ins:
            each.parameter.grad = None  # the closure's `zero_grad` reaches only the stand-ins
        loss = closure()
        with torch.no_grad():
            for each in stand_ins:
                self._fetch_gradient(each)
            return whole_value(loss) if isinstance(loss, Tensor) else loss

    def _kept_state(self, stand_in: StandIn, values: dict[str, Any]) -> dict[str, Any]:
        parameter, layout, kept = stand_in.parameter, stand_in.layout, dict(values)
        for name, value in values.items():
            old = stand_in.state.get(name)
            if isinstance(old, DTensor):
                in_place = layout_of(old) == layout and value.data_ptr() == local_of(old).data_ptr()
                kept[name] = (
                    old if in_place else laid_out(wrap(value, layout, old.shape), layout_of(old))
                )
            elif parameter.dim() and _is_shaped_like(value, stand_in.value):
                new, home = wrap(value, layout, parameter.shape), self._home(parameter) or layout
                kept[name] = self._placed(
                    name, parameter, new if home == layout else laid_out(new, home)
                )
        return kept

    def _publish(self, stand_ins: list[StandIn]) -> None:
        """Brings the updated values to the parameters."""
        for each in stand_ins:
            own, value = local_of(each.parameter), each.value
            if isinstance(each.parameter, DTensor) and layout_of(each.parameter) != each.layout:
                value = wrap(value.to(own.device), each.layout, each.parameter.shape)
                value = piece_of(value, layout_of(each.parameter))
            if value.data_ptr() != own.data_ptr() and value.numel():
                own.copy_(value)


def is_accumulating(parameter: Tensor) -> bool:
    """Whether its optimizer expects more backward passes before the next update."""
    return any(
        parameter in each._backward_passes and each._is_accumulating() for each in _accumulators
    )


def _is_shaped_like(value: object, tensor: Tensor) -> bool:
    dense = isinstance(value, Tensor) and not value.is_sparse
    return dense and tensor.dim() > 0 and value.shape == tensor.shape  # type: ignore[attr-defined]


def _with_strides_of(model: Tensor, tensor: Tensor) -> Tensor:
    """Fused kernels walk a parameter, its gradient and its state in the order of memory."""
    if tensor.stride() == model.stride() or tensor.numel() == 0:
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)


def exchange_parameters(optimizer: optim.Optimizer, new: Mapping[Tensor, Tensor]) -> None:
    """Each takes over the place and the state of the one that it is given under."""
    for group in optimizer.param_groups:
        group["params"][:] = [new.get(each, each) for each in group["params"]]
    for stepped in [each for each in new if each in optimizer.state]:
        optimizer.state[new[stepped]] = optimizer.state.pop(stepped)


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, ShardedOptimizer):
        raise ArgumentError("This optimizer is sharded already.")
    if not isinstance(optimizer, optim.Optimizer):
        raise ArgumentTypeError(f"Expected a torch.optim optimizer, not {optimizer!r}.")
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    if any(hasattr(each, "_was_replaced") for each in parameters):
        raise ArgumentError(
            "shard_layer has replaced this optimizer's parameters. Make it afterwards."
        )


def shard_optimizer(
    optimizer: optim.Optimizer,
    shard_fn: ShardFn | None = None,
    gradient_accumulation_steps: int = 1,
) -> ShardedOptimizer:
    """Makes an optimizer work on distributed parameters, with or without plain ones beside them.

    State that has its parameter's shape takes the parameter's layout. PyTorch's elementwise
    optimizers update each rank's piece. Any other gets whole tensors for the length of a step.

    Args:
        shard_fn: `shard_fn(name, parameter, state)` returns that state in the layout that it
            should have instead. The update then happens in that layout.
        gradient_accumulation_steps: `step` and `zero_grad` do nothing until this many backward
            passes have added up, so a loop may call them every time or only then. Gradients are
            summed, not averaged.
    """
    check_optimizer(optimizer)
    if type(gradient_accumulation_steps) is not int or gradient_accumulation_steps < 1:
        raise ArgumentError(
            f"gradient_accumulation_steps must be 1 or more, not {gradient_accumulation_steps!r}."
        )
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    meshes = {layout_of(each).mesh for each in parameters if isinstance(each, DTensor)}
    if isinstance(optimizer, optim.LBFGS) and len({frozenset(m.process_ids) for m in meshes}) > 1:
        raise ArgumentError("LBFGS joins all parameters into one vector, so they need one mesh.")
    sharded = ShardedOptimizer(optimizer, shard_fn, gradient_accumulation_steps)
    for parameter in (each for each in parameters if each.requires_grad and each.is_leaf):
        if not isinstance(parameter, DTensor):
            # A plain parameter that was used beside distributed tensors gets such a gradient.
            parameter.register_hook(
                torch.utils.hooks.unserializable_hook(lambda g: unshard_dtensor(g))
            )
        if gradient_accumulation_steps > 1:
            parameter.register_post_accumulate_grad_hook(weakly(sharded.count_backward))
    return sharded
