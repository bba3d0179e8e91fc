"""Each of Paddle's places stands for a `torch.device`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from oarlock.base.errors import ArgumentError, ArgumentTypeError, UnavailableError
from oarlock.base.flags import flag


@dataclass(frozen=True, repr=False)
class Place:
    """A place says where a tensor lives. Pass `place.device` to PyTorch's functions."""

    device: torch.device

    def __repr__(self) -> str:
        return f"Place({str(self.device).replace('cuda', 'gpu')})"

    def get_device_id(self) -> int:
        """Return the device's number, which is 0 for the CPU."""
        return self.device.index or 0


class CPUPlace(Place):
    """This place is the host's memory."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))


class CUDAPlace(Place):
    """This place is the GPU with this number, counted among the visible ones."""

    def __init__(self, id: int) -> None:
        super().__init__(_present_device("cuda", id))


class CUDAPinnedPlace(Place):
    """This place is the host's memory, on a machine with a GPU. To lock a tensor's pages, call
    `pin_memory`.
    """

    def __init__(self) -> None:
        _present_device("cuda", 0)
        super().__init__(torch.device("cpu"))

    def __repr__(self) -> str:
        return "Place(gpu_pinned)"


class CustomPlace(Place):
    """This place is a device of any type that PyTorch knows, such as `mps` or a plug-in's."""

    def __init__(self, device_type: str, device_id: int = 0) -> None:
        super().__init__(_present_device(device_type, device_id))

    def get_device_type(self) -> str:
        """Return the type, as PyTorch spells it."""
        return self.device.type


class XPUPlace(Place):
    """Asking for a Kunlun accelerator is always an error: PyTorch's `xpu` is Intel's device."""

    def __init__(self, id: int = 0) -> None:
        raise UnavailableError(
            "XPUPlace means a Kunlun XPU, which PyTorch does not support. "
            f"For an Intel GPU, use CustomPlace('xpu', {id})."
        )


class IPUPlace(Place):
    """This place is Graphcore's accelerator, where a plug-in adds it to PyTorch."""

    def __init__(self) -> None:
        super().__init__(_present_device("ipu", 0))


class NPUPlace(Place):
    """This place is Huawei's accelerator, where a plug-in adds it to PyTorch."""

    def __init__(self, id: int = 0) -> None:
        super().__init__(_present_device("npu", id))


class MLUPlace(Place):
    """This place is Cambricon's accelerator, where a plug-in adds it to PyTorch."""

    def __init__(self, id: int = 0) -> None:
        super().__init__(_present_device("mlu", id))


def cpu_places(device_count: int | None = None) -> list[Place]:
    """Return `device_count` CPU places. The default is the variable `CPU_NUM`, or 1."""
    by_default = os.environ.get("CPU_NUM", "").strip() or "1"
    count = by_default if device_count is None else str(device_count)
    if not count.isdecimal() or int(count) < 1:
        raise ArgumentError(f"CPU_NUM and device_count are counts from 1 up, not {count!r}.")
    return [CPUPlace()] * int(count)


def cuda_places(device_ids: Iterable[int] | None = None) -> list[Place]:
    """Return the places of those GPUs: by default those in `FLAGS_selected_gpus`, or all."""
    selected = [*map(int, flag("FLAGS_selected_gpus").replace(",", " ").split())]
    return [*map(CUDAPlace, device_ids or selected or range(max(get_cuda_device_count(), 1)))]


def cuda_pinned_places(device_count: int | None = None) -> list[Place]:
    """Return a list of `CUDAPinnedPlace`s, as long as that of `cpu_places`."""
    return [CUDAPinnedPlace() for _ in cpu_places(device_count)]


def get_cuda_device_count() -> int:
    """Return how many GPUs are visible."""
    return torch.cuda.device_count()


def is_compiled_with_cuda() -> bool:
    """Return whether this build of PyTorch supports CUDA. It does not say that a GPU is present."""
    return bool(torch.backends.cuda.is_built())


def to_device(place: Place | torch.device | str) -> torch.device:
    """Return a place's device. Paddle's strings, such as `"gpu:1"`, work as well as PyTorch's."""
    if isinstance(place, Place):
        return place.device
    try:
        return torch.device(str(place).replace("gpu_pinned", "cpu").replace("gpu", "cuda"))
    except RuntimeError:
        raise ArgumentError(f"A place is such as CPUPlace() or 'gpu:0', not {place!r}.") from None


def uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor.to(device)`, without waiting for a GPU to finish its earlier work.

    The copy starts from pinned memory of its own, so the caller may overwrite the tensor at once.
    """
    if device.type != "cuda" or not tensor.is_cpu or tensor.requires_grad:
        return tensor.to(device)
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor) if is_dense else tensor
    return staged.to(device, non_blocking=is_dense)


def _present_device(kind: str, index: int) -> torch.device:
    if not isinstance(kind, str) or not isinstance(index, int) or isinstance(index, bool):
        raise ArgumentTypeError(f"A device is a type's name and an int, not {kind!r}, {index!r}.")
    try:
        count = torch.get_device_module(kind).device_count()
    except RuntimeError:
        count = 0
    if not 0 <= index < count:
        raise UnavailableError(
            f"There is no {kind} device {index}: PyTorch {torch.__version__} sees {count} here. "
            "CPUPlace() works everywhere."
        )
    return torch.device(kind, index)
