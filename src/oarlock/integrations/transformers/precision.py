"""Under `bf16` or `fp16`, a model computes under autocast and returns float32.

Accelerate's own wrapper enters one autocast object at every call. That changes the object, and a
call with such a side effect cannot be captured.
"""

import functools
import types
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import nn

#: Accelerate's `unwrap_model` takes the wrapper off again if the model has this attribute.
_ORIGINAL = "_original_forward"


def add_autocast(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    if _ORIGINAL in vars(model):
        return
    original, device_type = model.forward, device.type
    function = getattr(original, "__func__", original)

    @functools.wraps(function)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, dtype):
            outputs = function(*args, **kwargs)
        return convert_to_fp32(outputs)

    # As a method, it is bound anew in a copy of the model.
    bound = forward if function is original else types.MethodType(forward, model)
    vars(model).update({_ORIGINAL: original, "forward": bound})
