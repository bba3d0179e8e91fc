"""These handlers run attention, embeddings and convolutions on distributed tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from oarlock.base.errors import ArgumentError
from oarlock.comm import world
from oarlock.tensor import _torch, dtensors
from oarlock.tensor.layout import Layout
from oarlock.tensor.operators.sharded_dims import (
    mesh_among,
    meta_like,
    sharded_dims,
    sharded_layout,
)

aten = torch.ops.aten


def _attention_pieces(
    query: Tensor, key: Tensor, tensors: Sequence[Tensor], kwargs: dict[str, Any]
) -> tuple[Layout, list[Tensor], dict[str, Any]]:
    """Attention is independent for each sample and head, so only those dims stay sharded."""
    mesh = mesh_among([*tensors, kwargs.get("attn_mask")])
    dims = [dim if dim in (0, 1) else None for dim in sharded_dims(query, mesh)]
    ways = math.prod(length for length, dim in zip(mesh.shape, dims, strict=True) if dim == 1)
    if key.shape[1] != query.shape[1] and key.shape[1] % ways:  # a group of heads would be split
        dims = [None if dim == 1 else dim for dim in dims]
    layout = sharded_layout(mesh, dims)
    if (mask := kwargs.get("attn_mask")) is not None:
        mask = mask.view(*[1] * (4 - mask.dim()), *mask.shape) if mask.dim() < 4 else mask
        kept = [
            dim if dim is not None and mask.shape[dim] == query.shape[dim] else None for dim in dims
        ]
        kwargs = kwargs | {"attn_mask": dtensors.piece_of(mask, sharded_layout(mesh, kept))}
    pieces = [dtensors.piece_of(each, layout) for each in tensors]
    # The kernel takes the last dim to be contiguous.
    return layout, [p if p.stride(-1) == 1 else p.contiguous() for p in pieces], kwargs


def _attention(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    query, key = args[:2]
    layout, pieces, kwargs = _attention_pieces(query, key, args[:3], kwargs)
    if pieces[0].numel():
        output, logsumexp = operator(*pieces, *args[3:], **kwargs)
    else:  # the kernel divides by zero
        output = torch.empty_like(pieces[0])
        wide = torch.promote_types(output.dtype, torch.float32)
        logsumexp = output.new_empty(output.shape[:3], dtype=wide)
    return (
        dtensors.wrap(output.contiguous(), layout, query.shape),
        dtensors.wrap(logsumexp.contiguous(), layout, query.shape[:3]),
    )


def _attention_backward(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    _, query, key, value = args[:4]
    layout, pieces, kwargs = _attention_pieces(query, key, args[:6], kwargs)
    if pieces[1].numel():
        gradients = operator(*pieces, *args[6:], **kwargs)
    else:
        gradients = [torch.zeros_like(each) for each in pieces[1:4]]
    return tuple(
        dtensors.wrap(gradient.contiguous(), layout, tensor.shape)
        for gradient, tensor in zip(gradients, (query, key, value), strict=True)
    )


def _embedding(operator: Any, args: Sequence[Any], _: dict[str, Any]) -> Tensor:
    """Look up ids. With sharded rows, DTensor defers the sum in a way that few operators accept."""
    table, ids, mesh = args[0], args[1], mesh_among(args)
    table_dims = sharded_dims(table, mesh)
    id_dims = [
        dim if of_table is None else None
        for dim, of_table in zip(sharded_dims(ids, mesh), table_dims, strict=True)
    ]
    kept = [
        ids.dim() if of_table == 1 else dim
        for dim, of_table in zip(id_dims, table_dims, strict=True)
    ]
    layout, shape = sharded_layout(mesh, kept), (*ids.shape, table.shape[1])
    own_table = dtensors.piece_of(table, table_layout := sharded_layout(mesh, table_dims))
    own_ids = dtensors.piece_of(ids, sharded_layout(mesh, id_dims))
    if (box := table_layout.box(table.shape, world.get_rank())) is None:
        return dtensors.wrap(own_table.new_empty(0), layout, shape)
    if 0 not in table_dims:
        return dtensors.wrap(operator(own_table, own_ids), layout, shape)
    if _torch.is_traced(table):
        raise _torch.untraceable(operator)
    if ((own_ids < 0) | (own_ids >= len(table))).any():
        raise ArgumentError(f"An id is out of range for a table of {len(table)} rows on {mesh!r}.")
    held = (own_ids >= box[0].start) & (own_ids < box[0].stop)
    term = own_table.new_zeros(*own_ids.shape, own_table.shape[1])
    term[held] = own_table[own_ids[held] - box[0].start]
    terms = tuple(
        Partial() if of_table == 0 else p
        for of_table, p in zip(table_dims, layout.placements, strict=True)
    )
    return dtensors.wrap(dtensors.moved(term, shape, Layout(mesh, terms), layout), layout, shape)


def _convolution(operator: Any, args: Sequence[Any], _: dict[str, Any]) -> Tensor:
    """Keep only the samples sharded. DTensor accepts other dims too, and returns wrong values."""
    images, weight, bias = args[:3]
    layout, mesh = _by_samples(images, args), mesh_among(args)
    shape = operator(meta_like(images), meta_like(weight), None, *args[3:]).shape
    whole = [
        None if each is None else dtensors.piece_of(each, Layout.replicated(mesh))
        for each in (weight, bias)
    ]
    local = dtensors.piece_of(images, layout)
    if world.get_rank() in mesh:
        local = operator(local, *whole, *args[3:]).contiguous()
    return dtensors.wrap(local, layout, shape)


def _convolution_backward(operator: Any, args: Sequence[Any], _: dict[str, Any]) -> Any:
    (images, weight, bias_shape), wanted = args[1:4], args[-1]
    layout, mesh = _by_samples(images, args), mesh_among(args)
    terms = Layout(mesh, tuple(Partial() if p.is_shard() else p for p in layout.placements))
    pieces = [dtensors.piece_of(each, layout) for each in args[:2]]
    whole = dtensors.piece_of(weight, Layout.replicated(mesh))
    results = operator(*pieces, whole, *args[3:]) if world.get_rank() in mesh else [whole] * 3
    forms = ((layout, images.shape), (terms, weight.shape), (terms, bias_shape))
    return tuple(
        dtensors.wrap(result.contiguous(), *form) if is_wanted else None
        for result, form, is_wanted in zip(results, forms, wanted, strict=True)
    )


def _by_samples(images: Tensor, args: Sequence[Any]) -> Layout:
    mesh = mesh_among(args)
    return sharded_layout(mesh, [0 if dim == 0 else None for dim in sharded_dims(images, mesh)])


HANDLERS = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
    aten.embedding.default: _embedding,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
