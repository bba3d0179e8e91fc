"""Capture tracks which node holds each tensor's current value, across writes through views.

A write gives the memory's base a new node. Other views of that memory are then taken anew.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from oarlock.base.errors import CaptureError
from oarlock.graph._torch import lowered
from oarlock.graph.capture.builder import Arguments, Builder, canonical
from oarlock.graph.kernels import ops
from oarlock.graph.program import TensorType, name_of, type_of

aten = torch.ops.aten

_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


class _View(NamedTuple):
    target: Any
    arguments: Arguments
    type: TensorType

    def of(self, parent: fx.Node, builder: Builder) -> fx.Node:
        name = "base" if self.target is ops.strided else "self"
        return builder.add(self.target, {name: parent, **self.arguments}, self.type)

    def written(self, parent: fx.Node, value: fx.Node, builder: Builder) -> fx.Node:
        """Return the parent's new node, once this view of it has been given the value."""
        type, target = type_of(parent), self.target
        if target is aten.reshape.default or (
            target is aten.expand.default and type.numel == self.type.numel
        ):
            return builder.add(aten.reshape.default, {"self": value, "shape": [*type.shape]}, type)
        if target is aten.permute.default:
            dims = [self.arguments["dims"].index(dim) for dim in range(len(type.shape))]
            return builder.add(target, {"self": value, "dims": dims}, type)
        if target is ops.strided:
            return builder.add(
                ops.strided_scatter, {"base": parent, "source": value, **self.arguments}, type
            )
        if target not in _SCATTERS:
            raise CaptureError(f"It writes into the result of {name_of(target)}")
        if type == self.type:
            return value
        return builder.add(
            _SCATTERS[target], {"self": parent, "src": value, **self.arguments}, type
        )


@dataclass
class _RecordedStorage:
    base: fx.Node
    stride: tuple[int, ...]
    is_contiguous: bool


@dataclass
class _RecordedView:
    #: The tensor is held so that no other can get its `id`.
    tensor: Tensor
    memory: _RecordedStorage
    views: tuple[_View, ...]
    node: fx.Node
    #: This was the memory's base when `node` was made.
    as_of: fx.Node


class Aliases:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._aliases: dict[int, _RecordedView] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._aliases

    def add(self, tensor: Tensor, node: fx.Node) -> None:
        """Add a tensor that has memory of its own."""
        self._put(
            tensor,
            _RecordedStorage(node, lowered(tensor.stride()), _is_contiguous(tensor)),
            (),
            node,
        )

    def add_view(self, view: Tensor, parent: Tensor, target: Any, arguments: Arguments) -> None:
        source, type = self.node(parent), TensorType.of(view)
        alias = self._aliases[id(parent)]
        memory, views = alias.memory, alias.views
        if target is aten.as_strided.default:
            source, views, step = memory.base, (), _strided(view, memory)
        else:
            arguments = {name: lowered(each) for name, each in arguments.items()}
            step = _View(*canonical(target, arguments, type_of(source), type), type)
        self._put(view, memory, (*views, step), step.of(source, self._builder))

    def add_parts(self, parts: list[Tensor], parent: Tensor, node: fx.Node) -> None:
        """Add the results of a `split` or an `unbind`."""
        alias, dim, start = self._aliases[id(parent)], node.kwargs["dim"], 0
        for index, part in enumerate(parts):
            if node.target is aten.unbind.int:
                step = _View(aten.select.int, {"dim": dim, "index": index}, TensorType.of(part))
            else:
                length = TensorType.of(part).shape[dim]  # type: ignore[index]
                bounds = {"dim": dim, "start": start, "end": start + length, "step": 1}
                step, start = _View(aten.slice.Tensor, bounds, TensorType.of(part)), bounds["end"]  # type: ignore[assignment]
            self._put(part, alias.memory, (*alias.views, step), self._builder.item(node, index))

    def node(self, tensor: Tensor) -> fx.Node:
        alias = self._aliases[id(tensor)]
        if alias.as_of is not alias.memory.base:
            alias.node, alias.as_of = self._chain(alias)[-1], alias.memory.base
        return alias.node

    def share_memory(self, first: Tensor, second: Tensor) -> bool:
        """The fake tensors' own storages do not tell, because of the shape cache."""
        return self._aliases[id(first)].memory is self._aliases[id(second)].memory

    def is_same_view(self, first: Tensor, second: Tensor) -> bool:
        return self.share_memory(first, second) and self.node(first) is self.node(second)

    def write(self, tensor: Tensor, value: fx.Node) -> None:
        alias = self._aliases[id(tensor)]
        alias.node = value
        for view, parent in zip(alias.views[::-1], self._chain(alias)[-2::-1], strict=True):
            value = view.written(parent, value, self._builder)
        alias.as_of = alias.memory.base = value

    def _chain(self, alias: _RecordedView) -> list[fx.Node]:
        nodes = [alias.memory.base]
        for view in alias.views:
            nodes.append(view.of(nodes[-1], self._builder))
        return nodes

    def _put(
        self, tensor: Tensor, memory: _RecordedStorage, views: tuple[_View, ...], node: fx.Node
    ) -> None:
        self._aliases[id(tensor)] = _RecordedView(tensor, memory, views, node, memory.base)


def _strided(view: Tensor, memory: _RecordedStorage) -> _View:
    """Autograd takes such views of whole tensors, which then need not be held whole."""
    type, base = TensorType.of(view), type_of(memory.base)
    stride, offset = lowered(view.stride()), lowered(view.storage_offset())
    is_same = (type.shape, stride) == (base.shape, memory.stride)
    is_flat = memory.is_contiguous and _is_contiguous(view) and type.numel == base.numel
    if (is_same or is_flat) and not offset:
        return _View(aten.reshape.default, {"shape": list(type.shape)}, type)
    geometry = {"size": type.shape, "stride": stride, "offset": offset}
    return _View(ops.strided, {"base_stride": memory.stride, **geometry}, type)


def _is_contiguous(tensor: Tensor) -> bool:
    """Tell whether it is contiguous at every size. PyTorch's answer would add a shape guard."""
    step = 1
    for size, stride in zip(
        *map(lowered, (tensor.shape[::-1], tensor.stride()[::-1])), strict=True
    ):
        if size != 1 and stride != step:
            return False
        step *= size
    return True
