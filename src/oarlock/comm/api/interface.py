"""These classes offer the collectives as methods, with the signatures of Lightning Fabric."""

from abc import ABC, abstractmethod
from typing import Any, Self

from torch import Tensor

from oarlock.base.errors import UsageError
from oarlock.comm.reduce_op import ReduceOpLike


class Collective(ABC):
    """A `Collective` owns one group and communicates in it. Each method returns its result."""

    def __init__(self) -> None:
        self._group: Any = None

    @property
    def group(self) -> Any:
        """Return the group that `create_group` made."""
        if self._group is None:
            raise UsageError(f"This {type(self).__name__} has no group. Call create_group().")
        return self._group

    def setup(self, **kwargs: Any) -> Self:
        """Join the job, unless this process already has."""
        if not self.is_initialized():
            self.init_group(**kwargs)
        return self

    def create_group(self, **kwargs: Any) -> Self:
        """Create this object's group. The arguments are those of `new_group`."""
        if self._group is not None:
            raise UsageError(f"This {type(self).__name__} already has a group. Call teardown().")
        self._group = self.new_group(**kwargs)
        return self

    def teardown(self) -> Self:
        """Destroy this object's group."""
        self.destroy_group(self.group)
        self._group = None
        return self

    @property
    @abstractmethod
    def rank(self) -> int:
        """Return this process's position in the group."""

    @property
    @abstractmethod
    def world_size(self) -> int:
        """Return the size of the group."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, src: int) -> Tensor:
        """Return the tensor of `src`."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: ReduceOpLike) -> Tensor:
        """Return the reduction of every member's tensor."""

    @abstractmethod
    def reduce(self, tensor: Tensor, dst: int, op: ReduceOpLike) -> Tensor:
        """Return the reduction of every member's tensor on `dst`."""

    @abstractmethod
    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor) -> list[Tensor]:
        """Return every member's tensor."""

    @abstractmethod
    def gather(self, tensor: Tensor, gather_list: list[Tensor], dst: int = 0) -> list[Tensor]:
        """Return every member's tensor on `dst`."""

    @abstractmethod
    def scatter(self, tensor: Tensor, scatter_list: list[Tensor], src: int = 0) -> Tensor:
        """Return this member's entry in the list of `src`."""

    @abstractmethod
    def reduce_scatter(self, output: Tensor, input_list: list[Tensor], op: ReduceOpLike) -> Tensor:
        """Return the reduction of this member's entry in every member's list."""

    @abstractmethod
    def all_to_all(
        self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor]
    ) -> list[Tensor]:
        """Return this member's entry in every member's list."""

    @abstractmethod
    def send(self, tensor: Tensor, dst: int, tag: int = 0) -> None:
        """Send a tensor to `dst`, which receives it with the same tag."""

    @abstractmethod
    def recv(self, tensor: Tensor, src: int | None = None, tag: int = 0) -> Tensor:
        """Receive the next message with this tag from `src`, or from any member."""

    @abstractmethod
    def barrier(self, device_ids: list[int] | None = None) -> None:
        """Wait for all members."""

    @classmethod
    @abstractmethod
    def is_available(cls) -> bool:
        """Return whether this kind of collective can be used here."""

    @classmethod
    @abstractmethod
    def is_initialized(cls) -> bool:
        """Return whether this process has joined the job."""

    @classmethod
    @abstractmethod
    def init_group(cls, **kwargs: Any) -> None:
        """Join the job."""

    @classmethod
    @abstractmethod
    def new_group(cls, **kwargs: Any) -> Any:
        """Create a group."""

    @classmethod
    @abstractmethod
    def destroy_group(cls, group: Any) -> None:
        """Destroy a group."""

    @classmethod
    @abstractmethod
    def _convert_to_native_op(cls, op: Any) -> Any: ...


class SingleDeviceCollective(Collective):
    """This group of one rank returns its inputs. It never copies, and writes to no output."""

    @property
    def rank(self) -> int:
        return 0

    @property
    def world_size(self) -> int:
        return 1

    def broadcast(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return tensor

    def all_reduce(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return tensor

    def reduce(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return tensor

    def all_gather(self, tensor_list: list[Tensor], tensor: Tensor, **__: Any) -> list[Tensor]:
        return [tensor]

    def gather(self, tensor: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        return [tensor]

    def scatter(self, tensor: Tensor, scatter_list: list[Tensor], *_: Any, **__: Any) -> Tensor:
        return scatter_list[0]

    def reduce_scatter(
        self, output: Tensor, input_list: list[Tensor], *_: Any, **__: Any
    ) -> Tensor:
        return input_list[0]

    def all_to_all(
        self, output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], *_: Any, **__: Any
    ) -> list[Tensor]:
        return input_tensor_list

    def send(self, *_: Any, **__: Any) -> None:
        pass

    def recv(self, tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return tensor

    def all_gather_object(self, object_list: list[Any], obj: Any) -> list[Any]:
        """Return a new list of the object."""
        return [obj]

    def broadcast_object_list(self, object_list: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Return the list."""
        return object_list

    def gather_object(self, obj: Any, *_: Any, **__: Any) -> list[Any]:
        """Return a new list of the object."""
        return [obj]

    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: list[Any],
        *_: Any,
        **__: Any,
    ) -> list[Any]:
        """Return a new list of the first input."""
        return scatter_object_input_list[:1]

    def barrier(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def is_initialized(cls) -> bool:
        return True

    @classmethod
    def init_group(cls, **_: Any) -> None:
        pass

    @classmethod
    def new_group(cls, **_: Any) -> object:
        return object()

    @classmethod
    def destroy_group(cls, group: Any) -> None:
        pass

    @classmethod
    def _convert_to_native_op(cls, op: Any) -> Any:
        return op
