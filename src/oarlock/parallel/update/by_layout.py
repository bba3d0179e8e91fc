"""This module steps an optimizer where each parameter, or its state, has its own `Layout`."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentError
from oarlock.comm import world
from oarlock.parallel.update.optimizers import is_shaped_like, with_inner
from oarlock.parallel.update.step import StandIn, Update
from oarlock.tensor._torch import local_of
from oarlock.tensor.dtensors import laid_out, layout_of, piece_of, wrap
from oarlock.tensor.gather import whole_value
from oarlock.tensor.layout import Layout, box_shape
from oarlock.tensor.mesh import ProcessMesh

ShardFn: TypeAlias = Callable[[str, Tensor, Tensor], Tensor]


class LayoutUpdate(Update[Layout | None]):
    """This update runs in each parameter's layout. One without a layout is updated whole."""

    def __init__(self, optimizer: optim.Optimizer, shard_fn: ShardFn | None = None) -> None:
        super().__init__(optimizer)
        self.shard_fn = shard_fn
        #: These are the layouts that `shard_fn` has chosen, by parameter and name.
        self._chosen: dict[tuple[Tensor, str], Layout] = {}

    def place_state(self) -> None:
        """Shard the state that was made, or loaded, outside a step."""
        for optimizer in with_inner(self.optimizer):
            for parameter, state in optimizer.state.items():
                for name, value in state.items() if isinstance(parameter, Tensor) else ():
                    if is_shaped_like(value, parameter):
                        state[name] = self.placed(parameter, name, value)

    def empty_state(self, parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        if (default := self._state_layout(parameter)) is None:
            return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        box = default.box(parameter.shape, world.get_rank())
        local = local_of(parameter).new_empty(0 if box is None else box_shape(box), dtype=dtype)
        return self.placed(parameter, name, wrap(local, default, parameter.shape))

    def placed(self, parameter: Tensor, name: str, state: Tensor) -> Tensor:
        if (default := self._state_layout(parameter)) is None:
            return whole_value(state)
        layout = self._chosen.get((parameter, name), default)
        if not isinstance(state, DTensor) or layout_of(state) != layout:
            state = laid_out(state, layout)
        if (device := self.device or parameter.device) != state.device:
            state = wrap(local_of(state).to(device), layout, state.shape)
        if self.shard_fn is None or (parameter, name) in self._chosen:
            return state
        state = self.shard_fn(name, parameter, state)
        if not isinstance(state, DTensor) or state.shape != parameter.shape:
            raise ArgumentError(
                f"shard_fn must return {name} as a distributed tensor of shape "
                f"{list(parameter.shape)}, but returned a {type(state).__name__}."
            )
        self._chosen[parameter, name] = layout_of(state)
        return state

    def _state_layout(self, parameter: Tensor) -> Layout | None:
        """Return the layout of the parameter's state, which holds unless `shard_fn` chooses one."""
        return layout_of(parameter) if isinstance(parameter, DTensor) else None

    def _where(self, parameter: Tensor) -> Layout | None:
        if (default := self._state_layout(parameter)) is None:
            return None
        # Updating where the state lies moves least, and is what makes a `shard_fn` into ZeRO.
        state = self.optimizer.state.get(parameter, {}).values()
        return next((layout_of(x) for x in state if isinstance(x, DTensor)), default).reduced()

    def _layout(self, where: Layout | None) -> Layout:
        return where or Layout.replicated(ProcessMesh([world.get_rank()]))

    def _shard(self, tensor: Tensor, where: Layout | None) -> Tensor:
        if where is None:
            return whole_value(tensor).detach()
        shard = piece_of(tensor.to_dense() if tensor.is_sparse else tensor, where)
        return shard.to(self.device) if self.device else shard

    def _assembled(self, shard: Tensor, where: Layout | None, shape: torch.Size) -> Tensor:
        return shard if where is None else wrap(shard, where, shape)

    def _publish(self, stepped: list[StandIn[Layout | None]]) -> None:
        for each in stepped:
            if each.where and each.where != (stored := layout_of(each.parameter)):
                value = wrap(each.value, each.where, each.parameter.shape)
                local_of(each.parameter).copy_(piece_of(value, stored))
