"""This module fills in the functions of `torch.cuda` that a CPU build lacks."""

import contextlib
import ctypes
import time
import types

import torch

from emulated_cuda import trace

MEMORY = int(79.2 * 2**30)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, _device(device))

    def synchronize(self):
        trace.record_synchronization("Stream.synchronize")


class Event(torch.Event):
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cuda")

    def record(self, stream=None):
        self.seconds = time.perf_counter()
        super().record(stream)

    def elapsed_time(self, end):
        return 1e3 * (end.seconds - self.seconds)


def _device(device=None):
    index = torch.cuda._get_device_index(device, optional=True)
    return torch.device("cuda", index)


def _properties(device=None):
    return types.SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        total_memory=MEMORY,
        major=9,
        minor=0,
        multi_processor_count=132,
        uuid=f"emulated-{_device(device).index}",
        pci_domain_id=0,
        pci_bus_id=255,
        pci_device_id=_device(device).index,
    )


def _exchange_device(index):
    before = torch.accelerator.current_device_index()
    torch.accelerator.set_device_index(index)
    return before


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _resize(storage, nbytes):
    if not storage.is_cuda:
        return torch._C.StorageBase.resize_(storage, nbytes)
    torch.ops.emulated_cuda.resize_storage(_bytes_of(storage), nbytes)
    return storage


def patch(device, count):
    """`device` is the compiled library."""
    device.memory_allocated.restype = device.max_memory_allocated.restype = ctypes.c_int64
    functions = {
        "_lazy_init": lambda: None,
        "_initialized": True,
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: count,
        "current_device": torch.accelerator.current_device_index,
        "set_device": lambda device: _exchange_device(_device(device).index),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "get_device_properties": _properties,
        "default_generators": tuple(torch.Generator() for _ in range(count)),
        "synchronize": lambda device=None: trace.record_synchronization("synchronize"),
        "Stream": Stream,
        "Event": Event,
        "current_stream": Stream,
        "default_stream": Stream,
        "stream": contextlib.nullcontext,
        "_sleep": lambda cycles: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda _=None: (MEMORY - device.memory_allocated(), MEMORY),
        "memory_allocated": lambda _=None: device.memory_allocated(),
        "memory_reserved": lambda _=None: device.memory_allocated(),
        "max_memory_allocated": lambda _=None: device.max_memory_allocated(),
        "reset_peak_memory_stats": lambda _=None: device.reset_peak_memory_stats(),
    }
    vars(torch.cuda).update(functions)
    torch.cuda.random.current_device = torch.cuda.current_device
    torch.cuda.random.device_count = torch.cuda.device_count
    torch.cuda.random._lazy_init = torch.cuda._lazy_init
    torch._C._cuda_isInBadFork = torch.cuda._is_in_bad_fork = lambda: False
    torch.backends.cudnn.enabled = False
    torch.UntypedStorage.clone = lambda storage: _bytes_of(storage).clone().untyped_storage()
    torch.UntypedStorage.resize_ = _resize
