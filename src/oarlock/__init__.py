"""Train a PyTorch model on many devices. Most of the API is in `oarlock.distributed`."""

import importlib
from typing import TYPE_CHECKING

from oarlock.base.errors import (
    CaptureError,
    CheckpointError,
    CollectiveMismatchError,
    CollectiveTimeoutError,
    NotFiniteError,
    OarlockError,
    RankLostError,
)
from oarlock.base.left_out import left_out as _left_out

if TYPE_CHECKING:
    from oarlock.framework import (
        CPUPlace,
        CUDAPinnedPlace,
        CUDAPlace,
        CustomPlace,
        LazyGuard,
        ParamAttr,
        async_save,
        clear_async_save_task_queue,
        disable_static,
        enable_static,
        get_default_dtype,
        get_flags,
        grad,
        in_dynamic_mode,
        is_compiled_with_cuda,
        load,
        load_paddle_weights,
        no_grad,
        reader,
        save,
        seed,
        set_default_dtype,
        set_flags,
    )
    from oarlock.framework.reader import batch

__version__ = "0.1.0"

__all__ = [
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "CaptureError",
    "CheckpointError",
    "CollectiveMismatchError",
    "CollectiveTimeoutError",
    "CustomPlace",
    "LazyGuard",
    "NotFiniteError",
    "OarlockError",
    "ParamAttr",
    "RankLostError",
    "__version__",
    "async_save",
    "batch",
    "clear_async_save_task_queue",
    "disable_static",
    "enable_static",
    "get_default_dtype",
    "get_flags",
    "grad",
    "in_dynamic_mode",
    "is_compiled_with_cuda",
    "load",
    "load_paddle_weights",
    "no_grad",
    "reader",
    "save",
    "seed",
    "set_default_dtype",
    "set_flags",
]


def __getattr__(name: str) -> object:
    # Whatever needs torch loads on first use: the launcher passes through here, and has no use
    # for the seconds that importing torch takes.
    if name in ("cluster", "distributed", "fluid", "framework", "planner", "static", "testing"):
        return importlib.import_module(f"oarlock.{name}")
    if name in ("batch", "reader"):
        reader = importlib.import_module("oarlock.framework.reader")
        return reader if name == "reader" else reader.batch
    if name in __all__:
        return getattr(importlib.import_module("oarlock.framework"), name)
    raise _left_out(__name__, name, __all__, "Tensors and their functions are PyTorch's.")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
