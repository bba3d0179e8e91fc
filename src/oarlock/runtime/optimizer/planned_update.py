"""This module steps the optimizer where a plan says that each parameter is stored and updated."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, optim

from oarlock.base.profiling import profiled
from oarlock.checkpoint.master_weights import MASTER
from oarlock.comm import world
from oarlock.graph.program import TensorType
from oarlock.parallel.update import master_weights
from oarlock.parallel.update.gathered import Gathered
from oarlock.parallel.update.optimizers import with_inner
from oarlock.parallel.update.step import StandIn, Update
from oarlock.runtime import layouts
from oarlock.runtime.optimizer import native_adam
from oarlock.runtime.optimizer.traits import is_fused
from oarlock.runtime.optimizer.update_gathers import UpdatedRows, UpdateGathers
from oarlock.runtime.state.model_state import ModelState
from oarlock.runtime.state.seals import Seal, seal
from oarlock.spmd.placement import Placements, Split
from oarlock.spmd.sharding import row_update
from oarlock.tensor._torch import local_of
from oarlock.tensor.layout import Layout
from oarlock.tensor.mesh import ProcessMesh

#: The optimizer steps in at most so many waves, each of at least so many buckets. The weights of
#: one wave are gathered while it updates the next.
_MOST_WAVES, _BUCKETS_IN_A_WAVE = 8, 8


class _Where(NamedTuple):
    key: str
    mesh: ProcessMesh
    stored: Placements
    updated: Placements
    #: If this rank updates only some of its stored rows, this is their mesh axis and split.
    rows: tuple[int, Split] | None


_StandIn: TypeAlias = StandIn[_Where]


class PlannedUpdate(Update[_Where]):
    """This update also steps other stages' parameters, as empty shards, so ranks count alike."""

    def __init__(
        self, state: ModelState, optimizer: optim.Optimizer, mesh: ProcessMesh, bucket_bytes: int
    ) -> None:
        super().__init__(optimizer)
        #: The update is valid for as long as these are the state's.
        self.parameter_shardings = state.parameter_shardings
        self._state, self._mesh, self._bucket_bytes = state, mesh, bucket_bytes
        self._coordinate = layouts.coordinate_in(mesh)
        self._axis_groups = [
            world.member_transport(mesh.get_group(name)) for name in mesh.dim_names
        ]
        self.device = state.policy.host
        self._keys: dict[Tensor, str] = {}
        #: A master weight needs no comparison with its parameter while its seal on that holds.
        self._seals: dict[str, Seal | None] = {}
        #: During a step: the masters' keys whose seals held when it began, the keys whose 16-bit
        #: copies have been written, and those that have been published.
        self._unwritten, self._cast, self._published = set[str](), set[str](), set[str]()
        self._gathers = UpdateGathers(self._axis_groups, bucket_bytes)
        for each in with_inner(optimizer):
            if isinstance(each, optim.Adagrad):
                self._start_sums(each)

    @property
    def is_observed(self) -> bool:
        return self._state.is_step_observed_on_some_rank or super().is_observed

    @property
    def is_fused_adam(self) -> bool:
        """Such a step can scale the gradients as it reads them, and skip itself on the device.

        Fused SGD would be left with a momentum that it has not set.
        """
        optimizer = self.optimizer
        is_adam = isinstance(optimizer, optim.Adam) and not (self.is_observed or self.device)
        return is_adam and all(is_fused(optimizer, each) for each in optimizer.param_groups)

    def step_on(self, shards: Mapping[int, Tensor]) -> None:
        """Step on gradient shards, given by their parameters' ids. It must not be `is_observed`."""
        with profiled("update"), self._standing_in(shards) as by_group:
            self._step_matrices(by_group)
            for wave in self._waves(by_group):
                for group, stand_ins in zip(self.optimizer.param_groups, wave, strict=True):
                    group["params"] = [x.value for x in self._step_natively(group, stand_ins)]
                self.optimizer.step()
                self._start_publishing(itertools.chain(*wave))

    def placed(self, parameter: Tensor, name: str, state: Tensor) -> Tensor:
        where, device = self._where(parameter), self.device or parameter.device
        if layouts.lies_so(state, where.mesh, where.updated) and state.device == device:
            return state
        return self._assembled(self._shard(state, where).to(device), where, parameter.shape)

    def shard_of(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        return self._shard(gradient, self._where(parameter))

    def _start_sums(self, adagrad: optim.Adagrad) -> None:
        """Give Adagrad its sums. Its constructor made them on the meta device, if the model was."""
        for group in adagrad.param_groups:
            for parameter in group["params"]:
                state = adagrad.state.get(parameter, {})
                if "sum" in state and state["sum"].is_meta:
                    first = torch.full(
                        (), group["initial_accumulator_value"], dtype=parameter.dtype
                    )
                    state["sum"] = self.placed(parameter, "sum", first.expand(parameter.shape))
                if "step" in state and state["step"].is_meta:
                    state["step"] = torch.zeros(())

    def _where(self, parameter: Tensor) -> _Where:
        state = self._state
        if parameter not in self._keys:
            self._keys = {each: key for key, each in state.tensors().items()}
        parameter_sharding, rows = self.parameter_shardings[key := self._keys[parameter]], None
        if not state.is_foreign(key):
            rows = row_update(TensorType.of(parameter), parameter_sharding, self._coordinate)
        return _Where(key, state.stage_meshes.get(key, self._mesh), *parameter_sharding, rows)

    def _layout(self, where: _Where) -> Layout:
        return layouts.to_layout(where.mesh, where.updated)

    def _shard(self, tensor: Tensor, where: _Where) -> Tensor:
        if tensor.is_sparse and layouts.is_whole(where.updated) and where.mesh == self._mesh:
            return tensor
        return layouts.piece(
            tensor.to_dense() if tensor.is_sparse else tensor, where.mesh, where.updated
        )

    def _assembled(self, shard: Tensor, where: _Where, shape: torch.Size) -> Tensor:
        return self._state.assembled(where.key, shard, where.updated, shape, self._mesh)

    def _value(self, parameter: Tensor, where: _Where) -> Tensor:
        if self._state.policy.has_master(parameter):
            return self._shard(self.optimizer.state[parameter][MASTER], where)
        self._state.working_copies.viewed.add(where.key)
        return self._own_part(parameter, where).detach()

    def _own_part(self, parameter: Tensor, where: _Where) -> Tensor:
        """Return the part of the stored parameter that this rank updates, if it can as a view."""
        if where.rows is None:
            is_stored_so = where.stored == where.updated or self._state.is_foreign(where.key)
            return local_of(parameter) if is_stored_so else self._shard(parameter, where)
        axis, split = where.rows
        return split.pieces(local_of(parameter))[self._coordinate.indices[axis]][0]

    def _kernel(self, group: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"fused": True} if is_fused(self.optimizer, group) else {}

    @contextlib.contextmanager
    def _whole_parameters(self, gathered: Gathered) -> Iterator[None]:
        with gathered.parameters(), contextlib.ExitStack() as stack:
            if self._state.policy.keeps_masters:
                stack.enter_context(master_weights.as_masters(self.optimizer))
            yield

    @contextlib.contextmanager
    def _standing_in(self, shards: Mapping[int, Tensor] | None) -> Iterator[list[list[_StandIn]]]:
        tensors, seals = self._state.tensors(), self._seals.items()
        self._unwritten = {k for k, x in seals if x and k in tensors and x.holds(tensors[k])}
        self._cast, self._published = set(), set()
        self._gathers = UpdateGathers(self._axis_groups, self._bucket_bytes)
        with super()._standing_in(shards) as by_group:
            yield by_group
        copies, has_master = self._state.working_copies, self._state.policy.has_master
        for each in itertools.chain(*by_group):
            if has_master(each.parameter):
                is_view = self._is_own_part_a_view(each.where)  # or all ranks must compare
                self._seals[each.where.key] = seal(each.parameter, 0) if is_view else None
            elif each.where.key in self._cast:
                copies.note_written(each.where.key, each.parameter)
        copies.current(tensors)

    def _with_gradients(
        self, group: Mapping[str, Any], shards: Mapping[int, Tensor] | None
    ) -> list[_StandIn]:
        found, has_master = super()._with_gradients(group, shards), self._state.policy.has_master
        for each in found:
            if has_master(each.parameter) and each.where.key not in self._unwritten:
                stored = self._own_part(each.parameter, each.where)
                master_weights.take_in_writes(each.value, stored)
        return found

    def _stand_in(self, parameter: Tensor, group: Mapping[str, Any]) -> _StandIn:
        policy, state = self._state.policy, self.optimizer.state.get(parameter, {})
        device, dtype = self.device or parameter.device, policy.dtype_of_update(parameter)
        if "step" in state and is_fused(self.optimizer, group):
            state["step"] = torch.as_tensor(state["step"]).to(device, torch.float32)
        if not policy.has_master(parameter):
            if state.pop(MASTER, None) is not None:
                master_weights.cast_state(state, parameter, dtype)
            return super()._stand_in(parameter, group)
        state, where = self.optimizer.state[parameter], self._where(parameter)
        if MASTER not in state:
            master = self._own_part(parameter, where).to(device, dtype, copy=True).contiguous()
            state[MASTER] = self._assembled(master, where, parameter.shape)
        master_weights.cast_state(state, parameter, dtype)
        self._unwritten.discard(where.key)  # the master may have been loaded
        stand_in = super()._stand_in(parameter, group)
        del stand_in.state[MASTER]  # an optimizer tells its first step by an empty state
        stand_in.entry_count -= 1
        stand_in.is_view = not any(each is None for each in stand_in.state.values())
        return stand_in

    def _waves(self, by_group: list[list[_StandIn]]) -> list[list[list[_StandIn]]]:
        """Divide each group's stand-ins among waves that have equally much to gather."""
        sizes = {
            each.where.key: local_of(each.parameter).nbytes
            for each in itertools.chain(*by_group)
            if each.where.rows and self._axis_groups[each.where.rows[0]].overlaps
        }
        total, before = sum(sizes.values()), 0
        count = min(total // (_BUCKETS_IN_A_WAVE * self._bucket_bytes), _MOST_WAVES)
        if count < 2:
            return [by_group]
        waves: list[list[list[_StandIn]]] = [[[] for _ in by_group] for _ in range(count)]
        for number, stand_ins in enumerate(by_group):
            for each in stand_ins:
                waves[min(before * count // total, count - 1)][number].append(each)
                before += sizes.get(each.where.key, 0)
        return waves

    def _step_natively(self, group: Mapping[str, Any], stand_ins: list[_StandIn]) -> list[_StandIn]:
        """Step those whose 16-bit copies the C core can write meanwhile, and return the others."""
        is_adam = isinstance(self.optimizer, optim.Adam) and group["fused"]
        if not (is_adam and self._state.device.type == "cpu"):
            return stand_ins
        scale = 1 / float(getattr(self.optimizer, "grad_scale", 1))
        for each in stand_ins:
            copy = self._narrow_copy(each)
            if copy is not None and native_adam.try_step(
                each.value, each.state, group, copy, scale
            ):
                self._cast.add(each.where.key)
        return [each for each in stand_ins if each.where.key not in self._cast]

    def _narrow_copy(self, stand_in: _StandIn) -> Tensor | None:
        """Return any memory that is to hold the stand-in's new value in 16 bits."""
        state, parameter, where = self._state, stand_in.parameter, stand_in.where
        if state.policy.has_master(parameter):
            return self._own_part(parameter, where) if self._is_own_part_a_view(where) else None
        # All stages update a weight that none owns, and must round alike with or without a copy.
        is_owned = not state.stage_meshes or where.key in state.stage_meshes
        is_direct = is_owned and where.stored == where.updated
        return state.working_copies.get(where.key) if is_direct else None

    def _is_own_part_a_view(self, where: _Where) -> bool:
        return bool(where.rows) or where.stored == where.updated

    def _start_publishing(self, stepped: Iterable[_StandIn]) -> None:
        has_master = self._state.policy.has_master
        for each in stepped:
            parameter, where, own = each.parameter, each.where, each.value
            self._published.add(where.key)
            if not self._is_own_part_a_view(where):
                if own.numel():
                    local_of(parameter).copy_(self._coordinate.take(own, where.stored))
                continue
            if has_master(parameter):
                own = self._own_part(parameter, where)
                if where.key not in self._cast:
                    own.copy_(each.value)
            if where.rows:
                self._gathers.add(UpdatedRows(own, local_of(parameter), *where.rows))

    def _publish(self, stepped: list[_StandIn]) -> None:
        self._start_publishing([x for x in stepped if x.where.key not in self._published])
        self._gathers.finish()
