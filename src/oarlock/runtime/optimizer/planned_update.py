"""This module steps the optimizer where a plan says that each parameter is stored and updated."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from oarlock.comm import world
from oarlock.graph.program import TensorType
from oarlock.parallel.update.optimizers import with_inner
from oarlock.parallel.update.step import StandIn, Update
from oarlock.runtime import layouts
from oarlock.runtime.optimizer.traits import is_fused
from oarlock.runtime.state.model_state import ModelState
from oarlock.spmd import collectives
from oarlock.spmd.placement import Placements, Split
from oarlock.spmd.sharding import row_update
from oarlock.tensor._torch import local_of
from oarlock.tensor.mesh import ProcessMesh


class _Where(NamedTuple):
    key: str
    mesh: ProcessMesh
    stored: Placements
    updated: Placements
    #: If this rank updates only some of its stored rows, this is their mesh axis and split.
    rows: tuple[int, Split] | None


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
        self._keys: dict[Tensor, str] = {}
        for each in with_inner(optimizer):
            if isinstance(each, optim.Adagrad):
                self._start_sums(each)

    @property
    def is_observed(self) -> bool:
        return self._state.is_step_observed_on_some_rank or super().is_observed

    @property
    def can_skip_on_device(self) -> bool:
        """Only fused Adam can. Fused SGD would be left with a momentum that it has not set."""
        optimizer = self.optimizer
        is_adam = isinstance(optimizer, optim.Adam) and not self.is_observed
        return is_adam and all(is_fused(optimizer, each) for each in optimizer.param_groups)

    def placed(self, parameter: Tensor, name: str, state: Tensor) -> Tensor:
        where = self._where(parameter)
        if layouts.lies_so(state, where.mesh, where.updated) and state.device == parameter.device:
            return state
        shard = self._shard(state, where).to(parameter.device)
        return self._assembled(shard, where, parameter.shape)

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

    def _shard(self, tensor: Tensor, where: _Where) -> Tensor:
        if tensor.is_sparse and layouts.is_whole(where.updated) and where.mesh == self._mesh:
            return tensor
        return layouts.piece(
            tensor.to_dense() if tensor.is_sparse else tensor, where.mesh, where.updated
        )

    def _assembled(self, shard: Tensor, where: _Where, shape: torch.Size) -> Tensor:
        return self._state.assembled(where.key, shard, where.updated, shape, self._mesh)

    def _value(self, parameter: Tensor, where: _Where) -> Tensor:
        if where.rows is None:
            is_stored_so = where.stored == where.updated or self._state.is_foreign(where.key)
            return local_of(parameter) if is_stored_so else self._shard(parameter, where)
        axis, split = where.rows
        return split.pieces(local_of(parameter))[self._coordinate.indices[axis]][0]

    def _kernel(self, group: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"fused": True} if is_fused(self.optimizer, group) else {}

    def _stand_in(self, parameter: Tensor, group: Mapping[str, Any]) -> StandIn[_Where]:
        state = self.optimizer.state.get(parameter, {})
        if "step" in state and is_fused(self.optimizer, group):
            state["step"] = torch.as_tensor(state["step"]).to(parameter.device, torch.float32)
        return super()._stand_in(parameter, group)

    def _publish(self, stepped: list[StandIn[_Where]]) -> None:
        buckets: dict[tuple[int, torch.dtype], list[StandIn[_Where]]] = defaultdict(list)
        sizes: dict[tuple[int, torch.dtype], int] = defaultdict(int)
        for each in stepped:
            if rows := each.where.rows:
                kind, nbytes = (rows[0], each.value.dtype), local_of(each.parameter).nbytes
                if nbytes >= self._bucket_bytes * collectives.UNBUCKETED_FRACTION:
                    self._gather([each], kind[0])
                    continue
                buckets[kind].append(each)
                sizes[kind] += nbytes
                if sizes[kind] >= self._bucket_bytes:
                    self._gather(buckets.pop(kind), kind[0])
                    del sizes[kind]
            elif each.where.stored != each.where.updated and each.value.numel():
                local_of(each.parameter).copy_(self._coordinate.take(each.value, each.where.stored))
        for (axis, _), bucket in buckets.items():
            self._gather(bucket, axis)

    def _gather(self, bucket: list[StandIn[_Where]], axis: int) -> None:
        collectives.all_gather(
            group=self._axis_groups[axis],
            tensors=[each.value for each in bucket],
            splits=[each.where.rows[1] for each in bucket if each.where.rows],
            into=[local_of(each.parameter) for each in bucket],
        )
