"""What a rank holds of GPT-2 small with fused AdamW, in float32, at 64 tokens a rank."""

import gc
import resource

import torch
from rich import box
from rich.table import Table
from torch.distributed.tensor import DTensor

import oarlock.distributed as dist

MIB = 2**20
# Bytes for each parameter that every rank holds, and bytes that the ranks share out.
FORMULA = {"DataParallel": (16, 0), "os": (8, 8), "os_g": (4, 12), "p_g_os": (0, 16)}


def bytes_alive():
    """Of every tensor in the process, so that no buffer of ours can hide."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    local = (each.detach().to_local() if isinstance(each, DTensor) else each for each in tensors)
    storages = (each.untyped_storage() for each in local)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def measure(level):
    from transformers import GPT2Config, GPT2LMHeadModel

    dist.init_parallel_env()
    model = GPT2LMHeadModel(GPT2Config())
    model.loss_type, count = "ForCausalLM", model.num_parameters()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if level == "DataParallel":
        model = dist.DataParallel(model)
    else:
        model, optimizer, _ = dist.group_sharded_parallel(model, optimizer, level)
    for tokens in torch.randint(50257, (2, 1, 64)):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    gradients = [each.grad for each in model.parameters()]  # autograd's own are not yet objects
    held = bytes_alive()
    del gradients
    return count, held, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def table():
    columns = ("Level", "Ranks", "Held", "ZeRO's formula", "Ratio", "Target", "Peak resident")
    result = Table(*columns, box=box.MARKDOWN)
    for size in (2, 4):
        for level, (whole, shared) in FORMULA.items():
            ranks = [each.get() for each in dist.spawn(measure, (level,), size).return_queues]
            count, held, peak = map(max, zip(*ranks, strict=True))
            formula = count * (whole + shared / size)
            verdict = "1.1: met" if held <= 1.1 * formula else "1.1: MISSED"
            result.add_row(
                *(level, str(size), f"{held / MIB:.0f} MiB", f"{formula / MIB:.0f} MiB"),
                *(f"{held / formula:.3f}", verdict if shared else "", f"{peak / MIB:.0f} MiB"),
            )
    return result
