"""This worker trains on batches of changing shapes."""

import functools
import random
import warnings

import torch
import transformers as hf
from torch.nn.parallel import DistributedDataParallel

import oarlock.distributed as dist
from benchmarks.harness.worker import serve
from benchmarks.workloads.models import loss_of, text

LENGTHS, SEQUENCES = range(37, 91), 4


def build(name):
    torch.manual_seed(0)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if name == "SmolLM2-135M":
        return hf.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, use_cache=False
        ).train()
    if name == "8-layer Qwen2":
        sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
        config = hf.Qwen2Config(**sizes, **heads, vocab_size=6000, use_cache=False)
        return hf.Qwen2ForCausalLM(config)
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, vocab_size=32000, use_cache=False))


def padded(vocabulary, sequences, longest, draws):
    lengths = torch.tensor(
        [longest, *(draws.randint(longest // 2, longest) for _ in range(1, sequences))]
    )
    ids = torch.randint(vocabulary, (sequences, longest))
    mask = torch.arange(longest) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def batches_for(model):
    """No two batches have the same length, and every contestant gets the same ones."""
    draws = random.Random(0)
    lengths = draws.sample(LENGTHS, len(LENGTHS))
    return iter([padded(model.config.vocab_size, SEQUENCES, each, draws) for each in lengths])


def our_step(model, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    strategy = dist.Strategy({"auto_mode": "full", "use_cache": False} | settings)
    return dist.to_static(model, None, loss_of, optimizer, strategy)


def ddp_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    options = {"gradient_as_bucket_view": True, "static_graph": True, "broadcast_buffers": False}
    group = torch.distributed.new_group(backend="gloo")
    wrapped = DistributedDataParallel(model, process_group=group, **options)

    def step(**batch):
        own = {name: each.chunk(2)[dist.get_rank()] for name, each in batch.items()}
        loss_of(wrapped(**own)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@functools.cache
def started(name, is_ours):
    """Return a run that has taken its first two steps, the batches to come, and the latest one."""
    model = build(name)
    batches, step = batches_for(model), our_step(model) if is_ours else ddp_step(model)
    for _ in range(2):
        step(**next(batches))
    return step, batches, {}


def make_call(name, method, steps):
    if method in ("eager", "captured"):
        step = our_step(build(name), full_graph=method == "captured")
        return functools.partial(step, **text(32000, 4, 256))
    step, batches, latest = started(name, method != "DDP")

    def call():
        for _ in range(steps):
            latest.update({} if method == "again" else next(batches))
            step(**latest)

    call.warm_ups = 0
    return call


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peer's advice, at every start
    dist.init_parallel_env()
    serve(make_call, dist.barrier)
