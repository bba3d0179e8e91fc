"""`GroupCollective` does in oarlock's groups what Lightning's `TorchCollective` does in c10d's."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as c10d
from torch import Tensor

from oarlock.base import environment
from oarlock.base.errors import ArgumentError
from oarlock.comm import arguments, world
from oarlock.comm.api import collectives, objects
from oarlock.comm.api.interface import Collective
from oarlock.comm.group import Group
from oarlock.comm.reduce_op import ReduceOp, ReduceOpLike, parse_op
from oarlock.comm.staging import overwritten, plain


class GroupCollective(Collective):
    """This class communicates in an oarlock `Group`, which has all ranks until `create_group`.

    Results are written in place as well as returned. `src` and `dst` are global ranks.
    """

    @property
    def group(self) -> Any:
        """Return the group that `create_group` made, or else the group of all ranks."""
        if self._group is None and self.is_initialized():
            return world.default_group()
        return super().group

    def setup(
        self, main_address: str | None = None, main_port: int | str | None = None, **kwargs: Any
    ) -> Self:
        """Join the job, unless this process already has. Under a launcher it needs no arguments.

        Args:
            main_address, main_port: Where the ranks meet, unless `MASTER_ADDR` and `MASTER_PORT`
                say so.
            kwargs: Those of `init_group`.
        """
        meeting = {"MASTER_ADDR": main_address, "MASTER_PORT": main_port}
        with _variables(**{name: x for name, x in meeting.items() if name not in os.environ}):
            return super().setup(**kwargs)

    def teardown(self) -> Self:
        """Destroy this object's group. If that is the group of all ranks, leave the job."""
        return super().teardown()

    @property
    def rank(self) -> int:
        return world.get_rank(self._group)

    @property
    def world_size(self) -> int:
        return world.get_world_size(self._group)

    def broadcast(self, tensor: Tensor, src: int) -> Tensor:
        collectives.broadcast(tensor, src, self._group)
        return tensor

    def all_reduce(self, tensor: Tensor, op: ReduceOpLike = ReduceOp.SUM) -> Tensor:
        collectives.all_reduce(tensor, op, self._group)
        return tensor

    def reduce(self, tensor: Tensor, dst: int, op: ReduceOpLike = ReduceOp.SUM) -> Tensor:
        collectives.reduce(tensor, dst, op, self._group)
        return tensor

    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor) -> list[Tensor]:
        collectives.all_gather(tensor_list, tensor, self._group)
        return tensor_list

    def gather(self, tensor: Tensor, gather_list: list[Tensor], dst: int = 0) -> list[Tensor]:
        collectives.gather(tensor, gather_list, dst, self._group)
        return gather_list

    def scatter(self, tensor: Tensor, scatter_list: list[Tensor], src: int = 0) -> Tensor:
        collectives.scatter(tensor, scatter_list, src, self._group)
        return tensor

    def reduce_scatter(
        self, output: Tensor, input_list: list[Tensor], op: ReduceOpLike = ReduceOp.SUM
    ) -> Tensor:
        collectives.reduce_scatter(output, input_list, op, self._group)
        return output

    def all_to_all(
        self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor]
    ) -> list[Tensor]:
        collectives.alltoall(output_tensor_list, input_tensor_list, self._group)
        return output_tensor_list

    def send(self, tensor: Tensor, dst: int, tag: int = 0) -> None:
        if (transport := world.transport_of(self._group)) is not None:
            transport.send(plain(tensor), arguments.position_of(transport, "dst", dst), tag, True)

    def recv(self, tensor: Tensor, src: int | None = None, tag: int = 0) -> Tensor:
        if (transport := world.transport_of(self._group)) is not None:
            peer = None if src is None else arguments.position_of(transport, "src", src)
            transport.recv(overwritten(tensor), peer, tag, True)
        return tensor

    def all_gather_object(self, object_list: list[Any], obj: Any) -> list[Any]:
        """Return every member's object."""
        gathered: list[Any] = []
        objects.all_gather_object(gathered, obj, self._group)
        object_list[:] = gathered or object_list
        return object_list

    def broadcast_object_list(
        self, object_list: list[Any], src: int, device: torch.device | None = None
    ) -> list[Any]:
        """Return the objects of `src`. `device` is not needed, as the group has chosen one."""
        objects.broadcast_object_list(object_list, src, self._group)
        return object_list

    def gather_object(self, obj: Any, object_gather_list: list[Any], dst: int = 0) -> list[Any]:
        """Return every member's object on `dst`."""
        objects.gather_object(obj, object_gather_list, dst, self._group)
        return object_gather_list

    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: list[Any],
        src: int = 0,
    ) -> list[Any]:
        """Return a list of one object, which is this member's entry in the list of `src`."""
        received, sent = scatter_object_output_list, scatter_object_input_list
        objects.scatter_object_list(received, sent, src, self._group)
        return received

    def barrier(self, device_ids: list[int] | None = None) -> None:
        """Wait for all members. `device_ids` is not needed, as each rank has chosen its device."""
        collectives.barrier(self._group)

    @classmethod
    def is_available(cls) -> bool:
        return world.is_available()

    @classmethod
    def is_initialized(cls) -> bool:
        return world.is_initialized()

    @classmethod
    def init_group(
        cls,
        backend: str | None = None,
        rank: int = -1,
        world_size: int = -1,
        timeout: timedelta | None = None,
        nccl_config: None = None,
        **kwargs: Any,
    ) -> None:
        """Join the job, given the arguments of `torch.distributed.init_process_group`.

        Those that are left out come from the launcher, as for `init_parallel_env`.
        """
        launched = environment.rank(), environment.world_size()
        place = launched[0] if rank < 0 else rank, launched[1] if world_size < 0 else world_size
        if launched[1] > 1 and place != launched:
            raise ArgumentError(
                f"This process was launched as rank {launched[0]} of {launched[1]}, and cannot "
                f"join as rank {place[0]} of {place[1]}. Leave out rank and world_size."
            )
        with _variables(
            PADDLE_TRAINER_ID=None if rank < 0 else rank,
            PADDLE_TRAINERS_NUM=None if world_size < 0 else world_size,
            PADDLE_DISTRI_BACKEND=backend,
            PADDLE_PG_TIMEOUT=None if timeout is None else timeout // timedelta(milliseconds=1),
        ):
            if kwargs:  # such as a store of the caller's own, which only c10d can use
                c10d.init_process_group(
                    backend, rank=place[0], world_size=place[1], timeout=timeout, **kwargs
                )
            world.init_parallel_env(nccl_config)

    @classmethod
    def new_group(cls, **kwargs: Any) -> Group:
        return world.new_group(**kwargs)

    @classmethod
    def destroy_group(cls, group: Group) -> None:
        world.destroy_process_group(group)

    @classmethod
    def _convert_to_native_op(cls, op: ReduceOpLike) -> ReduceOp:
        return parse_op(op)


@contextlib.contextmanager
def _variables(**values: object) -> Iterator[None]:
    """Set environment variables for the length of a block, except those that are None."""
    given = {name: str(value) for name, value in values.items() if value is not None}
    earlier = {name: os.environ[name] for name in given if name in os.environ}
    os.environ.update(given)
    try:
        yield
    finally:
        for name in given:
            del os.environ[name]
        os.environ.update(earlier)
