"""On a CPU, the C core runs Adam on a weight that has a 16-bit copy, and writes both in one pass.

The update is bound by memory, so a separate cast or a separate scaling would cost a pass each.
"""

import functools
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from oarlock._native import adam
from oarlock.base.dtypes import HALVES

#: Waking a thread pays only for so many elements.
_LEAST_FOR_A_THREAD = 2**16


def try_step(
    weight: Tensor, state: Mapping[str, Any], group: Mapping[str, Any], copy: Tensor, scale: float
) -> bool:
    """Step as Adam would on `scale * weight.grad`, and cast the new weight into `copy`.

    It returns False, and does nothing, where PyTorch must step: also to make the first state.
    """
    if group["amsgrad"] or "exp_avg_sq" not in state or weight.grad is None:
        return False
    wide = weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]
    tensors = *wide, copy
    if not (
        copy.dtype in HALVES
        and all(each.dtype is torch.float32 and not each.is_sparse for each in wide)
        and all(x.is_cpu and x.is_contiguous() and x.shape == weight.shape for x in tensors)
    ):
        return False
    settings, count = _settings(group, state["step"].add_(1).item(), scale), weight.numel()
    parts = max(min(torch.get_num_threads(), count // _LEAST_FOR_A_THREAD), 1)
    places = [(each.data_ptr(), each.itemsize) for each in tensors]

    def update(part: int) -> None:
        start, stop = count * part // parts, count * (part + 1) // parts
        addresses = [address + start * itemsize for address, itemsize in places]
        adam.update(addresses, stop - start, copy.dtype is torch.bfloat16, settings)

    others = [_threads().submit(update, part) for part in range(1, parts)]
    try:
        update(0)
    finally:  # the tensors must outlive the threads' work
        for each in others:
            each.result()
    torch.autograd.graph.increment_version([weight, copy])
    return True


def _settings(group: Mapping[str, Any], step: float, scale: float) -> tuple[float, ...]:
    """Return the fields of the kernel's `settings`, in their order."""
    (beta1, beta2), rate, decay = map(float, group["betas"]), group["lr"], group["weight_decay"]
    return (
        -scale if group["maximize"] else scale,
        *((0, 1 - float(rate) * decay) if group["decoupled_weight_decay"] else (decay, 1)),
        *(beta1, 1 - beta1, beta2, 1 - beta2, group["eps"]),
        *(float(rate) / (1 - beta1**step), math.sqrt(1 - beta2**step)),
    )


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads(), thread_name_prefix="oarlock-adam")
