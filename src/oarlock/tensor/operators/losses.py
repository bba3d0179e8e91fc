"""These handlers compute losses whose mean is over the items of all ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from oarlock.comm import world
from oarlock.tensor import _torch, dtensors
from oarlock.tensor.layout import Layout
from oarlock.tensor.operators.sharded_dims import mesh_among, sharded_dims, sharded_layout

aten = torch.ops.aten


_NO_REDUCTION, _MEAN, _SUM = range(3)


def _nll_loss(operator: Any, args: Sequence[Any], _: dict[str, Any]) -> Any:
    """DTensor averages the ranks' means, which is wrong unless they have equally many labels."""
    scores, labels, weights, reduction, ignored = args
    mesh = mesh_among(args)
    rows = [0 if dim == 0 and scores.dim() > 1 else None for dim in sharded_dims(scores, mesh)]
    layout, everywhere = sharded_layout(mesh, rows), Layout.replicated(mesh)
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
    """Run forward or backward. A mean is over all elements, however unevenly ranks hold them."""
    named = _torch.arguments_by_name(operator, args, kwargs)
    prediction, reduction, mesh = named["self"], named["reduction"], mesh_among(args)
    layout, everywhere = (
        sharded_layout(mesh, sharded_dims(prediction, mesh)),
        Layout.replicated(mesh),
    )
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
    """Return the sum, in float32 or wider, of what each distinct shard under `layout` gave."""
    own, mesh = own.to(torch.promote_types(own.dtype, torch.float32)), layout.mesh
    if world.get_rank() not in mesh:
        return own.fill_(math.nan)
    terms = tuple(Partial() if each.is_shard() else each for each in layout.placements)
    return dtensors.moved(own, own.shape, Layout(mesh, terms), Layout.replicated(mesh))


_ELEMENTWISE = (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "soft_margin_loss",
)
HANDLERS = {
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
    aten.binary_cross_entropy_with_logits.default: _elementwise_loss,
    **{
        getattr(aten, name + direction).default: _elementwise_loss
        for name in _ELEMENTWISE
        for direction in ("", "_backward")
    },
}
