"""This module holds the gradients since the last update, whichever way each step ran."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from oarlock.base.dtypes import HALVES
from oarlock.comm import world
from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.reduce_op import ReduceOp
from oarlock.parallel.clip import joint_norm, room_for_norm, scale_
from oarlock.parallel.update.optimizers import parameters_of
from oarlock.runtime import _torch, layouts
from oarlock.runtime.optimizer.combined import CombinedOptimizer
from oarlock.runtime.optimizer.combined_update import CombinedUpdate
from oarlock.runtime.optimizer.deferred_check import handing_over
from oarlock.runtime.optimizer.planned_update import PlannedUpdate
from oarlock.runtime.state.gradient_placeholder import GradientPlaceholder, gradient_of
from oarlock.runtime.state.model_state import ModelState
from oarlock.spmd.placement import REPLICATED
from oarlock.tensor.gather import on_every_rank
from oarlock.tensor.replaced import current

#: The replicas of a gradient of this many elements each read a part of it for the norm.
_SPLIT_FROM = 2**16


class _Replicas(NamedTuple):
    """This counts the ranks that hold the same gradient shard, and gives this rank's index."""

    ranks: int
    own: int
    #: It is true on the one replica that reads a shard which is too small to split.
    reads_whole: bool


class Gradients:
    """Each gradient is kept as this rank's shard, in the placements of its parameter's update.

    The gradients lie in the parameters' `.grad` whenever a hook may run. Between merged steps they
    do not, since a loop's `zero_grad()` must not clear them.
    """

    def __init__(self, state: ModelState) -> None:
        self.shards: dict[str, Tensor] = {}
        #: Between merged steps, these are the sums so far.
        self.merged: dict[str, Tensor] = {}
        self._merged_for: Mapping[str, Tensor] = {}
        self._state = state
        self._update: PlannedUpdate | CombinedUpdate | None = None
        #: The replicas are cached with the parameter shardings that they were computed for.
        self._replicas: tuple[object, dict[str, _Replicas]] = None, {}
        self._bucket_bytes = 1
        #: If there is one, the optimizer's step is to divide the shards by this.
        self._divisor: Tensor | None = None

    @property
    def update(self) -> PlannedUpdate | CombinedUpdate:
        state = self._state
        assert state.optimizer and state.mesh  # noqa: PT018
        if (
            self._update is None
            or self._update.parameter_shardings is not state.parameter_shardings
            or self._update.device is not state.policy.host
        ):
            where = state.mesh, self._bucket_bytes
            if isinstance(state.optimizer, CombinedOptimizer):
                self._update = CombinedUpdate(state, state.optimizer, *where)
            else:
                self._update = PlannedUpdate(state, state.optimizer, *where)
        return self._update

    def set(self, shards: Mapping[str, Tensor], bucket_bytes: int) -> None:
        """Take over the shards' memory. `bucket_bytes` comes from the plan that produced them."""
        self._bucket_bytes, self._divisor = bucket_bytes, None
        # They will be written to, but the gradient of a plain sum is one number, expanded.
        self.shards = {key: x if x.is_sparse else x.contiguous() for key, x in shards.items()}
        if narrow := [key for key, each in shards.items() if each.dtype in HALVES]:
            tensors, dtype_of = self._state.tensors(), self._state.policy.dtype_of_update
            self.shards |= {key: self.shards[key].to(dtype_of(tensors[key])) for key in narrow}

    def add_earlier(self) -> None:
        """Add the gradients of the steps that are merged with this one."""
        tensors, sums = self._state.tensors(), self._take_merged()
        while sums:
            key = next(iter(sums))
            earlier, new = sums.pop(key), self.shards.get(key)
            # If a hook had to see the sum, backward has added the earlier gradient already.
            if new is not None and _torch.has_post_accumulate_hooks(tensors[key]):
                continue
            old = self.update.shard_of(tensors[key], earlier)
            old = old if new is None else old.to(new.dtype)
            self.shards[key] = old if new is None else new + old if old.is_sparse else old.add_(new)

    def show(self) -> None:
        """Move the shards into `.grad`, as their parameters are stored."""
        tensors = self._state.tensors()
        self.clear()
        for key in [*self.shards]:
            parameter = tensors[key]
            gradient = self.distributed(key, self.shards.pop(key).to(parameter.dtype), tensors)
            parameter.grad = gradient if isinstance(parameter, DTensor) else on_every_rank(gradient)

    def merge(self) -> None:
        """Keep the shards as the sums of the merged steps so far."""
        tensors = self._merged_for = self._state.tensors()
        keys = [*self.shards]
        self.merged = {key: self.distributed(key, self.shards.pop(key), tensors) for key in keys}

    def show_merged(self) -> None:
        """Move the merged sums into `.grad`, but for those that a 16-bit one would round.

        The script may since have moved or cast a parameter.
        """
        self._merged_for = tensors = {**self._merged_for, **self._state.tensors()}
        self.clear()
        for key in [*self.merged]:
            each = tensors[key]
            if each.dtype not in HALVES or _torch.has_post_accumulate_hooks(each):
                each.grad = self.merged.pop(key).to(each.dtype)

    def hide_merged(self) -> None:
        self.merged, self._merged_for = self._take_merged(), self._state.tensors()

    def _take_merged(self) -> dict[str, Tensor]:
        """Take the merged sums, by their parameters' present keys, from wherever they lie."""
        tensors, merged, self.merged = self._state.tensors(), self.merged, {}
        aside = {id(current(self._merged_for[key])): each for key, each in merged.items()}
        keys = self._state.optimized(tensors)
        found = {key: aside.get(id(tensors[key]), gradient_of(tensors[key])) for key in keys}
        self.clear()
        return {key: each for key, each in found.items() if each is not None}

    def clear(self, keeps_placeholders: bool = False) -> None:
        """Empty the `.grad` of the optimizer's parameters."""
        for each in parameters_of(self._state.optimizer) if self._state.optimizer else ():
            if not (keeps_placeholders and type(each.grad) is GradientPlaceholder):
                each.grad = None

    def leave_placeholders(self) -> None:
        """Put a placeholder in each empty `.grad`."""
        for key, each in self._state.tensors().items():
            if each.is_leaf and each.grad is None and each.requires_grad:
                each.grad = GradientPlaceholder.like(each, key)

    def norm(self, shards: Mapping[str, Tensor]) -> Tensor:
        like = room_for_norm(shards.values(), self._state.device)
        return joint_norm(self._own_parts(shards), 2, world.member_transport(None), like)

    def checksum(self, shards: Mapping[str, Tensor]) -> Tensor:
        """Return a number that is not finite if any element on any rank is not.

        It reads each sum on the host. On a CPU that is much faster than `norm`.
        """
        own = sum(map(Tensor.item, map(Tensor.sum, self._own_parts(shards))))
        total = torch.scalar_tensor(abs(own), dtype=torch.float64, device="cpu")
        world.member_transport(None).all_reduce(total, ReduceOp.SUM, sync=True)
        return total

    def _own_parts(self, shards: Mapping[str, Tensor]) -> list[Tensor]:
        """Replicas divide the reading among them, so each element is on exactly one rank's list."""
        if self._replicas[0] is not (state := self._state).parameter_shardings:
            self._replicas = state.parameter_shardings, _replicas_in(state)
        own = []
        for key, shard in shards.items():
            count, index, reads_whole = self._replicas[1][key]
            if count > 1 and shard.numel() >= _SPLIT_FROM and not shard.is_sparse:
                own.append(shard.reshape(-1).tensor_split(count)[index])
            elif reads_whole:
                own.append(shard)
        return own

    def first_not_finite(self, shards: Mapping[str, Tensor]) -> str | None:
        """Return the first key that is not finite on some rank.

        It is slow: check the norm first.
        """
        values = {key: x.coalesce().values() if x.is_sparse else x for key, x in shards.items()}
        own = [key for key, each in values.items() if not each.isfinite().all()]
        found = {
            key for each in all_gather_objects(world.member_transport(None), own) for key in each
        }
        return next((key for key in self._state.parameter_shardings if key in found), None)

    def scale(self, factor: Tensor | float) -> None:
        """Scale the shards, or leave that to a step that reads them anyway."""
        is_deferred = isinstance(factor, Tensor) and factor.dtype is torch.float32
        if is_deferred and self.update.is_fused_adam:
            self._divisor = None if factor.is_cpu and factor == 1 else 1 / factor  # type: ignore[union-attr, assignment]
        else:
            scale_([*self.shards.values()], factor)

    def apply(self) -> None:
        """Step an optimizer that has no hooks to observe it, and drop the gradients."""
        tensors, (shards, self.shards) = self._state.tensors(), (self.shards, {})
        with (
            torch.autocast(self._state.device.type, enabled=False),
            handing_over(self.update.optimizer, "grad_scale", self._divisor),
        ):
            self.update.step_on({id(tensors[key]): each for key, each in shards.items()})

    def take(self) -> dict[str, Tensor]:
        """Hand the gradients to an outside update, sharded as their parameters are stored."""
        state, (shards, self.shards) = self._state, (self.shards, {})
        tensors = state.tensors()
        for key, shard in sorted(shards.items()):  # all stages must gather in one order
            if (
                parameter_sharding := state.parameter_shardings[key]
            ).stored != parameter_sharding.updated:
                assert state.mesh is not None
                mesh = state.stage_meshes.get(key, state.mesh)
                shards[key] = layouts.piece(
                    self.distributed(key, shard, tensors), mesh, parameter_sharding.stored
                )
        return {key: each.to(tensors[key].dtype) for key, each in shards.items()}

    def distributed(self, key: str, shard: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return the gradient of which this rank has that shard. `tensors` are the state's."""
        state = self._state
        assert state.mesh is not None
        if not shard.is_sparse or key in state.stage_meshes:
            shard = shard.to_dense().contiguous()
        updated = state.parameter_shardings[key].updated
        return state.assembled(key, shard, updated, tensors[key].shape, state.mesh)


def _replicas_in(state: ModelState) -> dict[str, _Replicas]:
    assert state.mesh is not None
    coordinate, found = layouts.coordinate_in(state.mesh), {}
    firsts = all_gather_objects(world.member_transport(None), state.mesh.process_ids[0])
    stages = sorted(set(firsts))
    for number, (key, parameter_sharding) in enumerate(state.parameter_shardings.items()):
        count, index = len(stages), stages.index(state.mesh.process_ids[0])
        if key in state.stage_meshes:
            count, index = 1, 0
        for size, place, placement in zip(
            coordinate.mesh, coordinate.indices, parameter_sharding.updated, strict=True
        ):
            if placement is REPLICATED:
                count, index = count * size, index * size + place
        found[key] = _Replicas(count, index, reads_whole=index == number % count)
    return found
