"""These functions shard a whole module, or a function's inputs and outputs."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentError, OarlockError
from oarlock.comm.describe import describe_tensor
from oarlock.graph._torch import tensor_tables
from oarlock.lazy.guard import unguarded
from oarlock.lazy.tensor import initialize, sharing_memory
from oarlock.tensor import _torch
from oarlock.tensor.api import (
    checked_layout,
    keep_gradient_layout,
    laying_out_state,
    resharded,
    shard_tensor,
)
from oarlock.tensor.dtensors import laid_out, layout_of
from oarlock.tensor.mesh import ProcessMesh, checked_mesh, current_mesh
from oarlock.tensor.placements import DistAttr, Replicate
from oarlock.tensor.replaced import current, is_replaced, replace
from oarlock.tensor.saving import guard_state_dict

Spec: TypeAlias = list[str | None] | None


@laying_out_state()
@unguarded()
def shard_layer(
    layer: nn.Module,
    process_mesh: ProcessMesh,
    shard_fn: Callable[[str, nn.Module, ProcessMesh], None] | None = None,
    input_fn: Callable[[Any, ProcessMesh], Any] | None = None,
    output_fn: Callable[[Any, ProcessMesh], Any] | None = None,
) -> nn.Module:
    """Turn the module's parameters and buffers into distributed tensors, and return it.

    Tied weights stay tied, so laying out one of them is enough. Every rank gets the values of the
    mesh's first rank.

    Args:
        shard_fn: Called as `shard_fn(name, sublayer, process_mesh)` for each submodule, the root
            first. It assigns the results of `shard_tensor`. What it leaves plain is replicated.
        input_fn: `input_fn(inputs, process_mesh)` replaces the positional inputs of each call.
        output_fn: `output_fn(outputs, process_mesh)` replaces the outputs.
    """
    mesh = checked_mesh(process_mesh)
    tied_outside = _follow_replaced(layer)
    ties = _names_by_tensor(layer)
    for shared in sharing_memory(ties):
        initialize(shared)
    for name, sublayer in list(layer.named_modules()) if shard_fn else ():
        try:
            shard_fn(name, sublayer, mesh)  # type: ignore[misc]
        except OarlockError as error:
            error.args = (f"In layer {name or '(root)'}: {error}",)
            raise
    assigned = _tensors_by_name(layer)
    for old, names in ties.items():
        chosen = {n: each for n in names if isinstance(each := assigned.get(n), DTensor)}
        earlier = {"another layer's": old} if old in tied_outside else {}
        _check_one_layout(chosen | earlier)
        if chosen:
            _assign(
                layer, [name for name in names if name in assigned], next(iter(chosen.values()))
            )
    for tensor, names in _names_by_tensor(layer).items():
        if not isinstance(tensor, DTensor):
            _assign(layer, names, shard_tensor(tensor, mesh, [Replicate()] * mesh.ndim))
    laid_out = _tensors_by_name(layer)
    for old, names in ties.items():
        if (new := laid_out.get(names[0], old)) is not old and new.shape == old.shape:
            _assign(layer, [x for x in names if laid_out.get(x) is new], _successor(old, new))
    for sublayer in layer.modules():
        if next(sublayer.parameters(recurse=False), None) is not None:
            sublayer._gradient_layouts = _GradientLayouts(sublayer)  # type: ignore[assignment]

    for name, parameter in layer.named_parameters():
        vars(parameter)["_name_in_layer"] = name  # an optimizer's errors need the name
    guard_state_dict(layer)
    if input_fn is not None:
        layer.register_forward_pre_hook(lambda _, inputs: _as_tuple(input_fn(inputs, mesh)))
    if output_fn is not None:
        layer.register_forward_hook(lambda _, __, outputs: output_fn(outputs, mesh))
    return layer


def _follow_replaced(layer: nn.Module) -> set[Tensor]:
    """Tie the layer again to weights that were sharded with another layer, and return those."""
    held, outside = _names_by_tensor(layer), set[Tensor]()
    for tensor in filter(is_replaced, held):
        _assign(layer, held[tensor], latest := current(tensor))
        if isinstance(latest, DTensor) and latest not in held:
            outside.add(latest)
    return outside


def _check_one_layout(tied: Mapping[str, Any]) -> None:
    if len({layout_of(each) for each in tied.values()}) > 1:
        found = "; ".join(f"{name} as {_describe_layout(each)}" for name, each in tied.items())
        raise ArgumentError(
            f"Tied weights are one tensor, with one layout, but got {found}. Lay it out once, and "
            "reshard it in the forward of a layer that needs it elsewhere."
        )


def _successor(old: Tensor, new: Tensor) -> Tensor:
    """Return the one tensor for both. Another layer may hold `old`, and must stay tied to it."""
    gradient = old.grad if old.is_leaf else None
    if isinstance(old, DTensor) and isinstance(new, DTensor) and old.is_leaf:
        old.grad = None
        _torch.rebind(old, new)
        _torch.sync_wrapper(old)
        old, new = new, old.requires_grad_(new.requires_grad)
    else:
        _torch.hand_over_hooks(old, new)
    replace(old, new)
    if isinstance(new, DTensor) and new.is_leaf:
        keep_gradient_layout(new)
        if gradient is not None:
            new.grad = laid_out(
                gradient.to_dense() if gradient.is_sparse else gradient, layout_of(new).reduced()
            ).to(new.dtype)
    return new


class _GradientLayouts:
    """`deepcopy` drops a tensor's hooks. As an attribute of a layer, this object restores ours."""

    def __init__(self, layer: nn.Module) -> None:
        self._parameters = tensor_tables(layer)[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        twin._parameters = copy.deepcopy(self._parameters, memo)
        for each in twin._parameters.values():
            if isinstance(each, DTensor):
                keep_gradient_layout(each)
        return twin


def shard_op(
    op: Callable[..., Any],
    process_mesh: ProcessMesh | None = None,
    in_shard_specs: Sequence[Spec] | None = None,
    out_shard_specs: Sequence[Spec] | None = None,
    **kwargs: Any,
) -> Callable[..., Any]:
    """Wrap `op` so that its positional inputs and its outputs are laid out as the specs say.

    There is one spec for each input or output: a list with a mesh axis's name or None for each of
    its dims, or None to leave it as it is. The mesh defaults to that of the enclosing `with mesh:`.
    """
    if kwargs:
        raise ArgumentError(f"shard_op has no option {', '.join(kwargs)}.")
    if (given := current_mesh() if process_mesh is None else process_mesh) is None:
        raise ArgumentError("shard_op needs a process_mesh, or to be called inside `with mesh:`.")
    inputs, outputs = (
        None if specs is None else [None if s is None else DistAttr(given, s) for s in specs]
        for specs in (in_shard_specs, out_shard_specs)
    )

    @functools.wraps(op, updated=())
    def annotated(*args: Any, **keywords: Any) -> Any:
        result = op(*_apply(inputs, args, "input"), **keywords)
        if outputs is None:
            return result
        if not isinstance(result, tuple | list):
            return _apply(outputs, [result], "output")[0]
        values = _apply(outputs, result, "output")
        return type(result)(*values) if hasattr(result, "_fields") else type(result)(values)

    return annotated


def _apply(specs: list[DistAttr | None] | None, values: Sequence[Any], kind: str) -> list[Any]:
    results = list(values)
    if specs is not None and len(specs) != len(values):
        raise ArgumentError(f"shard_op has {len(specs)} specs for {len(values)} {kind}s.")
    for index, spec in enumerate(specs or ()):
        if spec is None:
            continue
        value = values[index]
        if not isinstance(value, Tensor) or value.dim() != len(spec.sharding_specs):
            found = (
                describe_tensor(value.dtype, value.shape) if isinstance(value, Tensor) else value
            )
            raise ArgumentError(
                f"The spec {spec.sharding_specs} on {spec.process_mesh!r} needs an entry for each "
                f"dim of a tensor, but {kind} {index} is {found}."
            )
        results[index] = resharded(value, checked_layout(value, spec.process_mesh, spec.placements))
    return results


def _names_by_tensor(layer: nn.Module) -> dict[Tensor, list[str]]:
    names = defaultdict(list)
    for listing in (layer.named_parameters, layer.named_buffers):
        for name, tensor in listing(remove_duplicate=False):
            names[tensor].append(name)
    return names


def _tensors_by_name(layer: nn.Module) -> dict[str, Tensor]:
    return {name: each for each, names in _names_by_tensor(layer).items() for name in names}


def _assign(layer: nn.Module, names: list[str], tensor: Tensor) -> None:
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(layer.get_submodule(owner), attribute, tensor)


def _describe_layout(tensor: DTensor) -> str:
    return f"{list(tensor.placements)} on {layout_of(tensor).mesh!r}"


def _as_tuple(inputs: Any) -> Any:
    return tuple(inputs) if isinstance(inputs, list) else inputs
