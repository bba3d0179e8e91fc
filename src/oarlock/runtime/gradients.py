"""The gradients since the last update, whichever way each step ran, and the update itself."""

import torch
from torch import Tensor

from oarlock.comm import world
from oarlock.comm.reduce_op import ReduceOp
from oarlock.runtime import layouts
from oarlock.runtime.state import ModelState
from oarlock.runtime.update import Update


class Gradients:
    """Each is this rank's shard of it, where its parameter is updated."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._shards: dict[str, Tensor] = {}
        self._update: Update | None = None
        self._bucket_bytes = 1

    def __bool__(self) -> bool:
        return bool(self._shards)

    def add(self, shards: dict[str, Tensor], bucket_bytes: int) -> None:
        """It takes their memory over. `bucket_bytes` are those of the plan that gave them."""
        self._bucket_bytes = bucket_bytes
        for key, new in shards.items():
            if (old := self._shards.get(key)) is None:
                # It will be written to, and that of a plain sum is one number, expanded.
                self._shards[key] = new if new.is_sparse else new.contiguous()
            else:
                self._shards[key] = new + old if old.is_sparse else old.add_(new)

    def norm(self) -> Tensor:
        state, total = self._state, torch.zeros((), dtype=torch.float64, device=self._state.device)
        if self._shards and state.mesh:
            seat, stages = layouts.seat_in(state.mesh), world.get_world_size() // state.mesh.size
            copies = total.new_tensor(
                [
                    seat.copies(state.residences[key].updated)
                    * (1 if key in state.homes else stages)
                    for key in self._shards
                ]
            )
            dense = (x.coalesce().values() if x.is_sparse else x for x in self._shards.values())
            wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in dense]
            total = (torch.stack(torch._foreach_norm(wide)).double().square() / copies).sum()
        world.member_transport(None).all_reduce(total, ReduceOp.SUM, sync=True)
        return total.sqrt().float()

    def apply(self, factor: Tensor | float) -> None:
        """Steps the optimizer with the gradients times `factor`, and drops them."""
        state = self._state
        assert state.optimizer and state.mesh  # noqa: PT018
        if self._shards and (isinstance(factor, Tensor) or factor != 1):
            torch._foreach_mul_([*self._shards.values()], factor)
        if self._update is None or not self._update.is_current(state):
            self._update = None  # its views of the old state go first
            self._update = Update(state, state.optimizer, state.mesh, self._bucket_bytes)
        shards, self._shards = self._shards, {}
        with torch.autocast(state.device.type, enabled=False):
            self._update.step(shards)

    def drop(self) -> None:
        self._shards = {}

    def take(self) -> dict[str, Tensor]:
        """For an update that is made elsewhere: sharded as their parameters are stored."""
        state, (shards, self._shards) = self._state, (self._shards, {})
        for key, shard in shards.items():
            if (residence := state.residences[key]).stored != residence.updated:
                assert state.mesh is not None
                mesh = state.homes.get(key, state.mesh)
                shards[key] = layouts.piece(self.distributed(key, shard), mesh, residence.stored)
        return shards

    def distributed(self, key: str, shard: Tensor) -> Tensor:
        """The gradient of which this rank has that shard."""
        state = self._state
        assert state.mesh is not None
        shard = shard if shard.is_sparse else shard.contiguous()
        updated, shape = state.residences[key].updated, state.tensors()[key].shape
        return state.assembled(key, shard, updated, shape, state.mesh)
