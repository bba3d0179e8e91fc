"""A rank's memory is measured for GPT-2 small in float32, with fused AdamW, at 64 tokens a rank."""

import resource

import torch
from rich import box
from rich.table import Table

import oarlock.distributed as dist
from benchmarks.harness.memory import MIB, bytes_alive

# Bytes for each parameter that every rank holds, and bytes that the ranks shard.
FORMULA = {"DataParallel": (16, 0), "os": (8, 8), "os_g": (4, 12), "p_g_os": (0, 16)}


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
