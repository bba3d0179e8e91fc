"""This module makes an optimizer's parameters, gradients and state whole for one step.

A parameter stays the same object meanwhile, so hooks, inner optimizers and tables that are keyed
by parameter find it, and find in it a plain tensor with one process's values.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.comm import world
from oarlock.parallel.update import _torch
from oarlock.parallel.update.optimizers import is_shaped_like, parameters_of, with_inner
from oarlock.tensor import aliases
from oarlock.tensor.dtensors import layout_of, piece_of
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.scatter import store


class Gathered:
    """The tensors become whole on all ranks that hold any, as a step may take their joint norm."""

    def __init__(self, optimizer: optim.Optimizer, device: torch.device | None) -> None:
        """`device` is where the step runs, or None for each parameter's own device."""
        self._optimizers, self._device = with_inner(optimizer), device
        self._parameters = dict.fromkeys(x for o in self._optimizers for x in parameters_of(o))
        self._wholes: dict[Tensor, Tensor] = {}

    @contextlib.contextmanager
    def state(self, placed: Callable[[Tensor, str, Tensor], Tensor]) -> Iterator[None]:
        """Gather the state. Afterwards `placed(parameter, name, whole)` gives what is kept."""
        mesh = self._mesh()
        for parameter, state in self._states():
            for name, value in state.items():
                if isinstance(value, DTensor) and mesh and world.get_rank() in mesh:
                    state[name] = _whole(value, mesh).to(self._device or parameter.device)
        try:
            yield
        finally:
            for parameter, state in self._states():
                for name, value in state.items():
                    if is_shaped_like(value, parameter):
                        state[name] = placed(parameter, name, value.detach())

    @contextlib.contextmanager
    def parameters(self) -> Iterator[None]:
        """Gather parameters and gradients. It may be entered again after a closure has run."""
        with contextlib.ExitStack() as stack:
            mesh = self._mesh()
            stack.enter_context(with_aliases_in_step(self._parameters))
            for parameter in self._parameters:
                stack.enter_context(self._gradient_and_value(parameter, mesh))
            yield

    @contextlib.contextmanager
    def _gradient_and_value(self, parameter: Tensor, mesh: ProcessMesh | None) -> Iterator[None]:
        gradient, device = parameter.grad, self._device or parameter.device
        is_distributed = isinstance(parameter, DTensor)
        if is_distributed and mesh and world.get_rank() not in mesh:
            parameter.grad = None
            try:
                yield
            finally:
                parameter.grad = gradient
            return
        whole_gradient = None if gradient is None else _whole(gradient, mesh).to(device)
        with self._value(parameter, mesh, device):
            parameter.grad = whole_gradient
            try:
                yield
            finally:
                left = parameter.grad
        if left is None or not isinstance(gradient, DTensor):
            parameter.grad = None if left is None else left.to(parameter.device)
        else:
            store(gradient, left.detach().to_dense())
            parameter.grad = gradient

    @contextlib.contextmanager
    def _value(
        self, parameter: Tensor, mesh: ProcessMesh | None, device: torch.device
    ) -> Iterator[None]:
        if not isinstance(parameter, DTensor) and parameter.device == device:
            yield
            return
        value = _whole(parameter, mesh).detach().to(device)
        if (other := self._wholes.get(parameter)) is None:
            other = self._wholes[parameter] = _torch.swappable_with(parameter, value)
        else:  # the optimizer may have kept a view of it
            other.detach().copy_(value)
        _torch.swap(parameter, other)
        try:
            yield
        finally:
            _torch.swap(parameter, other)
            parameter.requires_grad_(other.requires_grad)
            store(parameter, other.detach())

    def _states(self) -> list[tuple[Tensor, dict[str, Any]]]:
        """Return each parameter with its state, in an order that all ranks share."""
        tables = {id(each.state): each.state for each in self._optimizers}.values()
        pairs = ((x, table.get(x)) for table in tables for x in self._parameters)
        return [(parameter, state) for parameter, state in pairs if isinstance(state, dict)]

    def _mesh(self) -> ProcessMesh | None:
        tensors = [x for each in self._parameters for x in (each, each.grad)]
        tensors += [x for _, state in self._states() for x in state.values()]
        meshes = {layout_of(each).mesh for each in tensors if isinstance(each, DTensor)}
        if len(meshes) < 2:
            return next(iter(meshes), None)
        return ProcessMesh(sorted({rank for mesh in meshes for rank in mesh.process_ids}))


def _whole(tensor: Tensor, mesh: ProcessMesh | None) -> Tensor:
    if mesh is None or not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return piece_of(tensor.detach(), Layout.replicated(mesh))


@contextlib.contextmanager
def with_aliases_in_step(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Keep the script's views of the parameters current, though an update writes only to shards."""
    aliases.before_step(listed := [*parameters])
    aliases.check_apart(listed)
    aliases.before_read(each.grad for each in listed if each.grad is not None)
    yield
    aliases.after_write(listed)
