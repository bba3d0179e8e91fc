"""These functions make distributed tensors, change their layout, and make them whole again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Placement
from torch.nn import Parameter
from torch.overrides import handle_torch_function, has_torch_function_unary

from oarlock.base import environment
from oarlock.base.dtypes import DTypeLike
from oarlock.base.eager import to_variable
from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.base.places import Place, to_device
from oarlock.comm.describe import describe_tensor
from oarlock.lazy.guard import unguarded
from oarlock.lazy.tensor import for_one_use
from oarlock.tensor import _torch, aliases, dtensors
from oarlock.tensor.crossings import note_crossing
from oarlock.tensor.first_rank import check_same_as_first_rank, from_first_rank
from oarlock.tensor.gather import can_read, is_staged, on_every_rank, readers_of, whole_value
from oarlock.tensor.global_value import GlobalValue
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh, checked_mesh
from oarlock.tensor.operators import register_dtensor_rules
from oarlock.tensor.placements import checked_placements

_annotate: ContextVar[Callable[[Tensor, Layout], Tensor] | None] = ContextVar(
    "annotate", default=None
)
_is_state = ContextVar("is_state", default=False)


@contextlib.contextmanager
def annotations_go_to(annotate: Callable[[Tensor, Layout], Tensor]) -> Iterator[None]:
    """Inside this block tensors stay plain, and `annotate` is told of each requested layout."""
    token = _annotate.set(annotate)
    try:
        yield
    finally:
        _annotate.reset(token)


@contextlib.contextmanager
def laying_out_state() -> Iterator[None]:
    """Inside this block any tensor takes the first rank's values, as a parameter does."""
    token = _is_state.set(True)
    try:
        yield
    finally:
        _is_state.reset(token)


@unguarded()
def shard_tensor(
    data: Any,
    mesh: ProcessMesh,
    placements: Sequence[Placement],
    dtype: DTypeLike | None = None,
    place: Place | torch.device | str | None = None,
    stop_gradient: bool | None = None,
) -> DTensor:
    """Return a distributed tensor with the value `data`. Each rank keeps a copy of its shard.

    A parameter gives a new parameter, with the values of the mesh's first rank. Other data must be
    the same on every rank, which is checked, and a gradient flows back to it. A `.grad` is laid out
    as its tensor is.

    Args:
        data: A tensor, array, list or number.
        placements: One for each axis of the mesh.
        place: The device; by default a tensor's own, and for other data this rank's.
        stop_gradient: The opposite of `requires_grad`; by default, as `data` has it.
    """
    tensor = to_variable(for_one_use(data), dtype=dtype)
    if place is not None or not isinstance(data, Tensor):
        tensor = tensor.to(environment.ParallelEnv().device if place is None else to_device(place))
    layout = checked_layout(tensor, mesh, placements)
    trainable = tensor.requires_grad if stop_gradient is None else not stop_gradient
    if annotate := _annotate.get():
        return annotate(tensor if trainable else tensor.detach(), layout)  # type: ignore[return-value]
    if isinstance(data, Parameter) or (_is_state.get() and not tensor.requires_grad):
        return _new_leaf(from_first_rank(tensor, layout), isinstance(data, Parameter), trainable)
    check_same_as_first_rank(tensor, layout)
    if not (trainable and tensor.requires_grad and torch.is_grad_enabled()):
        return _new_leaf(dtensors.laid_out(tensor, layout), False, trainable)
    result = resharded(tensor, layout)
    if data.is_leaf:
        result.retain_grad()
    return result


def _new_leaf(value: DTensor, is_parameter: bool, trainable: bool) -> DTensor:
    leaf: Any = Parameter(value, requires_grad=False) if is_parameter else value
    keep_gradient_layout(leaf)
    return leaf.requires_grad_(trainable)  # type: ignore[no-any-return]


def keep_gradient_layout(leaf: DTensor) -> None:
    """Give the leaf's gradient its layout. DTensor would leave it in the cheapest, even partial."""
    if not (leaf.is_floating_point() or leaf.is_complex()):
        return
    layout, trainable = dtensors.layout_of(leaf).reduced(), leaf.requires_grad

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def reshard_gradient(gradient: Tensor | None) -> Tensor | None:
        in_place = isinstance(gradient, DTensor) and gradient.placements == layout.placements
        return gradient if gradient is None or in_place else resharded(gradient, layout)

    reshard_gradient.keeps_layout = True
    _torch.drop_layout_hooks(leaf)
    leaf.requires_grad_(True).register_hook(reshard_gradient)
    leaf.requires_grad_(trainable)


def dtensor_from_fn(
    fn: Callable[..., Any],
    mesh: ProcessMesh,
    placements: Sequence[Placement],
    *args: Any,
    **kwargs: Any,
) -> DTensor:
    """Shard the result of `fn(*args, **kwargs)`. Each rank calls `fn`; the first's value counts."""
    made = fn(*args, **kwargs)
    with laying_out_state():
        if isinstance(made, Tensor) and made.is_leaf and not isinstance(made, Parameter):
            return shard_tensor(
                made.detach(), mesh, placements, stop_gradient=not made.requires_grad
            )
        return shard_tensor(made, mesh, placements)


def reshard(dist_tensor: DTensor, mesh: ProcessMesh, placements: Sequence[Placement]) -> DTensor:
    """Return a new tensor with the same value, laid out as given. Gradients flow back through it.

    `mesh` may be any mesh: the tensor's own, or one that shares some of its ranks or none. Every
    rank of both must make the call, and later the `backward()`.
    """
    if not isinstance(dist_tensor, Tensor if _annotate.get() else DTensor):
        raise ArgumentTypeError(
            f"reshard takes a distributed tensor, not a {type(dist_tensor).__name__}. "
            "Make one with shard_tensor."
        )
    return resharded(dist_tensor, checked_layout(dist_tensor, mesh, placements))


def unshard_dtensor(dist_tensor: Tensor) -> Tensor:
    """Return the whole value as a plain tensor. Gradients flow back through it.

    A rank outside the mesh gets a distributed tensor, with the shape and no value: it can call
    `backward()`, and reading it is an error. A plain tensor is returned as it is.
    """
    if not isinstance(dist_tensor, Tensor):
        raise ArgumentTypeError(f"Expected a tensor, not a {type(dist_tensor).__name__}.")
    if isinstance(dist_tensor, GlobalValue) and not _annotate.get():
        return dist_tensor.unsharded()
    if not isinstance(dist_tensor, DTensor) or _annotate.get():
        return dist_tensor
    if has_torch_function_unary(dist_tensor):
        return handle_torch_function(unshard_dtensor, [dist_tensor], dist_tensor)
    aliases.before_read([dist_tensor])
    outside = None if can_read(dist_tensor) else Layout.replicated(readers_of(dist_tensor))
    return _Convert.apply(dtensors.simplified(dist_tensor), outside)  # type: ignore[no-any-return]


def checked_layout(tensor: Tensor, mesh: object, placements: Sequence[Placement]) -> Layout:
    name = f"the tensor {describe_tensor(tensor.dtype, tensor.shape)}"
    if tensor.layout is not torch.strided:
        raise ArgumentError(f"Only a dense tensor can be distributed, and {name} is sparse.")
    mesh = dtensors.process_mesh(mesh) if isinstance(mesh, DeviceMesh) else checked_mesh(mesh)
    layout = Layout(mesh, checked_placements(placements, mesh, tensor.dim(), name))
    dtensors.check_in_job(mesh, name)
    register_dtensor_rules()
    return layout


def resharded(tensor: Tensor, layout: Layout) -> DTensor:
    if annotate := _annotate.get():
        return annotate(tensor, layout)  # type: ignore[return-value]
    source = dtensors.simplified(tensor) if isinstance(tensor, DTensor) else tensor
    return _Convert.apply(source, layout)  # type: ignore[no-any-return]


class _Convert(torch.autograd.Function):
    """This function changes a value's layout, and in backward changes its gradient's back.

    A target of None stands for a plain tensor.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, target: Layout | None) -> Tensor:
        if target is None:
            result = on_every_rank(tensor) if is_staged(tensor) else whole_value(tensor)
        else:
            result = dtensors.laid_out(tensor, target)
        # It is read only now, since a rank outside the mesh has just been told the true layout.
        ctx.source = dtensors.layout_of(tensor).reduced() if isinstance(tensor, DTensor) else None
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        source = ctx.source
        if source is not None and isinstance(gradient, DTensor):
            note_crossing(dtensors.layout_of(gradient).mesh, source.mesh)
        return unshard_dtensor(gradient) if source is None else resharded(gradient, source), None
