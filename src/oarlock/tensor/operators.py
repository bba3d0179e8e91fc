"""The operators that DTensor lacks or gets wrong, done on each rank's piece."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from oarlock.base.errors import ArgumentError
from oarlock.comm import world
from oarlock.tensor import _torch, dtensors
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh, coordinates_of
from oarlock.tensor.move import move, transport_over
from oarlock.tensor.views import view

aten = torch.ops.aten
_NO_REDUCTION, _MEAN, _SUM = range(3)


def teach_dtensor(device: torch.device) -> None:
    """Called when a tensor is put on a mesh, so a program that puts none there is unaffected."""
    _torch.treat_plain_tensors_as_replicated()
    _register(on_cpu=device.type == "cpu")


@functools.cache
def _register(on_cpu: bool) -> None:
    _torch.register_handlers(
        {
            aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
            aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
            aten.cat.default: _cat,
            aten.constant_pad_nd.default: _pad,
            aten.embedding.default: _embedding,
            aten.view.default: view,
            aten._unsafe_view.default: view,
            aten.nll_loss_forward.default: _nll_loss,
            aten.nll_loss2d_forward.default: _nll_loss,
        }
    )
    losses = ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")
    names = (*losses, *(f"{each}_backward" for each in losses), "binary_cross_entropy_with_logits")
    _torch.register_handlers({getattr(aten, name).default: _elementwise_loss for name in names})
    if on_cpu:  # on a GPU, DTensor keeps the generators in step itself
        in_place = (aten.bernoulli_.float, aten.normal_.default, aten.uniform_.default)
        fresh = (aten.rand_like.default, aten.randn_like.default)
        _torch.register_handlers(dict.fromkeys((*in_place, *fresh), _random))


def _mesh_among(args: Sequence[Any]) -> ProcessMesh:
    return dtensors.layout_of(next(each for each in args if isinstance(each, DTensor))).mesh


def _cut_dims(tensor: Tensor, mesh: ProcessMesh) -> list[int | None]:
    if not isinstance(tensor, DTensor):
        return [None] * mesh.ndim
    return [each.dim if type(each) is Shard else None for each in tensor.placements]


def _layout(mesh: ProcessMesh, dims: Sequence[int | None]) -> Layout:
    return Layout(mesh, tuple(Replicate() if dim is None else Shard(dim) for dim in dims))


def _cat(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """DTensor trips over the `tensor([])` that a key-value cache starts from."""
    given, dim = _torch.arguments_by_name(operator, args, kwargs).values()
    mesh, result = _mesh_among(given), operator([_meta_like(each) for each in given], dim)
    tensors = [each for each in given if each.dim() == result.dim()]
    leader = next((each for each in tensors if isinstance(each, DTensor)), tensors[0])
    layout = _layout(
        mesh, [None if each == dim % result.dim() else each for each in _cut_dims(leader, mesh)]
    )
    pieces = [dtensors.piece_of(each, layout) for each in tensors]
    local = operator(pieces, dim) if world.get_rank() in mesh else pieces[0].new_empty(0)
    return dtensors.wrap(local.to(result.dtype).contiguous(), layout, result.shape)


def _pad(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """PyTorch 2.11 can pad on a mesh of one axis only."""
    tensor, widths, mesh = args[0], args[1], _mesh_among(args)
    untouched = range(tensor.dim() - len(widths) // 2)
    layout = _layout(mesh, [dim if dim in untouched else None for dim in _cut_dims(tensor, mesh)])
    local = dtensors.piece_of(tensor, layout)
    if world.get_rank() in mesh:
        local = operator(local, *args[1:], **kwargs).contiguous()
    return dtensors.wrap(local, layout, operator(_meta_like(tensor), widths).shape)


def _embedding(operator: Any, args: Sequence[Any], _: dict[str, Any]) -> Tensor:
    """For a table cut by rows, DTensor puts off the reduction in a way that few operators survive."""
    table, ids, mesh = args[0], args[1], _mesh_among(args)
    table_cuts = _cut_dims(table, mesh)
    id_cuts = [
        dim if cut is None else None
        for dim, cut in zip(_cut_dims(ids, mesh), table_cuts, strict=True)
    ]
    cuts = [ids.dim() if cut == 1 else dim for dim, cut in zip(id_cuts, table_cuts, strict=True)]
    layout, shape = _layout(mesh, cuts), (*ids.shape, table.shape[1])
    own_table = dtensors.piece_of(table, table_layout := _layout(mesh, table_cuts))
    own_ids = dtensors.piece_of(ids, _layout(mesh, id_cuts))
    if (box := table_layout.box(table.shape, world.get_rank())) is None:
        return dtensors.wrap(own_table.new_empty(0), layout, shape)
    if 0 not in table_cuts:
        return dtensors.wrap(operator(own_table, own_ids), layout, shape)
    if ((own_ids < 0) | (own_ids >= len(table))).any():
        raise ArgumentError(f"An id is out of range for a table of {len(table)} rows on {mesh!r}.")
    held = (own_ids >= box[0].start) & (own_ids < box[0].stop)
    term = own_table.new_zeros(*own_ids.shape, own_table.shape[1])
    term[held] = own_table[own_ids[held] - box[0].start]
    terms = tuple(
        Partial() if cut == 0 else p for cut, p in zip(table_cuts, layout.placements, strict=True)
    )
    return dtensors.wrap(move(term, shape, Layout(mesh, terms), layout), layout, shape)


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _attention_pieces(
    query: Tensor, key: Tensor, tensors: Sequence[Tensor], kwargs: dict[str, Any]
) -> tuple[Layout, list[Tensor], dict[str, Any]]:
    """Attention runs apart for each sample and each head, so those cuts stay, and no others."""
    mesh = _mesh_among([*tensors, kwargs.get("attn_mask")])
    dims = [dim if dim in (0, 1) else None for dim in _cut_dims(query, mesh)]
    ways = math.prod(length for length, dim in zip(mesh.shape, dims, strict=True) if dim == 1)
    if key.shape[1] != query.shape[1] and key.shape[1] % ways:  # a group of heads would be split
        dims = [None if dim == 1 else dim for dim in dims]
    layout = _layout(mesh, dims)
    if (mask := kwargs.get("attn_mask")) is not None:
        mask = mask.view(*[1] * (4 - mask.dim()), *mask.shape) if mask.dim() < 4 else mask
        cuts = [
            dim if dim is not None and mask.shape[dim] == query.shape[dim] else None for dim in dims
        ]
        kwargs = kwargs | {"attn_mask": dtensors.piece_of(mask, _layout(mesh, cuts))}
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


def _nll_loss(operator: Any, args: Sequence[Any], _: dict[str, Any]) -> Any:
    """DTensor averages the ranks' means, which is wrong unless they have equally many labels."""
    scores, labels, weights, reduction, ignored = args
    mesh = _mesh_among(args)
    rows = [0 if dim == 0 and scores.dim() > 1 else None for dim in _cut_dims(scores, mesh)]
    layout, everywhere = _layout(mesh, rows), Layout.replicated(mesh)
    own_scores, own_labels = (dtensors.piece_of(each, layout) for each in (scores, labels))
    weights = None if weights is None else dtensors.piece_of(weights, everywhere)
    local_reduction = _NO_REDUCTION if reduction == _NO_REDUCTION else _SUM
    if own_labels.numel():
        loss, count = operator(own_scores, own_labels, weights, local_reduction, ignored)
    else:
        loss = own_scores.new_zeros(own_labels.shape if reduction == _NO_REDUCTION else ())
        count = own_scores.new_zeros(())
    if reduction == _NO_REDUCTION:
        return dtensors.wrap(loss, layout, labels.shape), dtensors.wrap(count, everywhere, ())
    total, weight = _summed(torch.stack([loss, count]), layout)
    loss = (total / weight if reduction == _MEAN else total).to(loss.dtype)
    count = weight.to(count.dtype, copy=True)
    return dtensors.wrap(loss, everywhere, ()), dtensors.wrap(count, everywhere, ())


def _elementwise_loss(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Forward or backward. A mean is over all elements, however unevenly the ranks hold them."""
    named = _torch.arguments_by_name(operator, args, kwargs)
    prediction, reduction, mesh = named["self"], named["reduction"], _mesh_among(args)
    layout, everywhere = _layout(mesh, _cut_dims(prediction, mesh)), Layout.replicated(mesh)
    for name, value in named.items():
        if isinstance(value, Tensor) and value.dim():
            named[name] = dtensors.piece_of(value.expand(prediction.shape), layout)
        elif isinstance(value, Tensor):
            named[name] = dtensors.piece_of(value, everywhere)
    named["reduction"] = _NO_REDUCTION if reduction == _NO_REDUCTION else _SUM
    inside, count = world.get_rank() in mesh, prediction.numel() if reduction == _MEAN else 1
    if "grad_output" in named or reduction == _NO_REDUCTION:
        result = operator(*named.values()) / count if inside else named["self"]
        return dtensors.wrap(result.contiguous(), layout, prediction.shape)
    own = operator(*named.values()) if inside else named["self"].new_zeros(())
    return dtensors.wrap((_summed(own, layout) / count).to(own.dtype), everywhere, ())


def _summed(own: Tensor, layout: Layout) -> Tensor:
    """The sum, in float32 or better, of what each distinct piece under `layout` gave."""
    own, mesh = own.to(torch.promote_types(own.dtype, torch.float32)), layout.mesh
    if world.get_rank() not in mesh:
        return own.fill_(math.nan)
    terms = tuple(Partial() if each.is_shard() else each for each in layout.placements)
    return move(own, own.shape, Layout(mesh, terms), Layout.replicated(mesh))


def _random(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Random values that differ between shards and agree between replicas, whatever the seeds.

    Each rank draws one number from its generator, so generators that were in step stay so, and
    activation checkpointing, which rewinds the generator, gets the same dropout mask again.
    """
    tensor, kwargs = args[0], dict(kwargs)
    local, layout = _torch.local_of(tensor), dtensors.layout_of(tensor).reduced()
    generator = kwargs.pop("generator", None)
    seed = torch.randint(
        2**62, (), generator=generator, device=generator.device if generator else "cpu"
    )
    place = coordinates_of(layout.mesh, world.get_rank())
    if place is not None and not local.is_meta:
        transport = transport_over(layout.mesh)
        transport.broadcast(seed := seed.to(transport.home), 0, sync=True)
        shard = [
            i for i, each in zip(place, layout.placements, strict=True) if not each.is_replicate()
        ]
        with torch.random.fork_rng([local.device] if local.is_cuda else []):
            own = (
                torch.cuda.default_generators[local.get_device()]
                if local.is_cuda
                else torch.default_generator
            )
            own.manual_seed(hash((int(seed), *shard)) % 2**63)
            local = operator(local, *args[1:], **kwargs)
    if operator in (aten.rand_like.default, aten.randn_like.default):
        return dtensors.wrap(local.contiguous(), layout, tensor.shape)
    _torch.relabel(tensor, layout.placements)
    return tensor
