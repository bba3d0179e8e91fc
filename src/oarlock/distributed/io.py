"""These functions save and load a static program's variables, as in `paddle.distributed.io`."""

from oarlock.compat.executor.files.inference import (
    fluid_load_inference_model as load_inference_model_distributed,
)
from oarlock.compat.executor.files.variables import (
    is_persistable,
    load_persistables,
    save_persistables,
)

__all__ = [
    "is_persistable",
    "load_inference_model_distributed",
    "load_persistables",
    "save_persistables",
]
