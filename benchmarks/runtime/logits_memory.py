"""A Llama's peak on 2 ranks is measured with vocabularies of 1,000 and 100,000 tokens.

What counts is how far a step rises above the memory that is held between steps.
"""

import torch
from rich import box
from rich.table import Table

import oarlock.distributed as dist
from benchmarks.harness.memory import MIB, allocated_during
from benchmarks.workloads import models

SMALL, LARGE, TARGET = 1000, 100_000, 0.5
ROWS, LENGTH, WIDTH = 4, 1024, 64


def measure(vocabulary, settings):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 2}
    config = models.hf.LlamaConfig(**sizes, vocab_size=vocabulary, num_hidden_layers=2)
    config.use_cache = False
    model, batch = models.hf.LlamaForCausalLM(config), models.text(vocabulary, ROWS, LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step = dist.to_static(model, [batch], models.loss_of, optimizer, dist.Strategy(settings))
    step(**batch)
    return allocated_during(lambda: step(**batch))


def rise(settings):
    torch.manual_seed(0)
    return measure(LARGE, settings) - measure(SMALL, settings)


def table():
    shown = Table("Dtype", "Rise", "A rank's float32 logits", "Ratio", "Target", box=box.MARKDOWN)
    logits = ROWS // 2 * LENGTH * LARGE * 4
    for dtype, amp in {"float32": {}, "bfloat16": {"enable": True, "dtype": "bfloat16"}}.items():
        most = max(each.get() for each in dist.spawn(rise, ({"amp": amp},), 2).return_queues)
        verdict = f"{TARGET}: {'met' if most <= TARGET * logits else 'MISSED'}"
        sizes = (f"{each / MIB:.0f} MiB" for each in (most, logits))
        shown.add_row(dtype, *sizes, f"{most / logits:.2f}", verdict)
    return shown
