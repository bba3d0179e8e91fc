"""This script trains a Llama as rank 0 of a large job, and reports what its last step did.

It takes a list of cases as JSON, and prints a report for each.
"""

# ruff: noqa: E402
import emulated_cuda

emulated_cuda.install()

import gc
import itertools
import json
import sys
from unittest import mock

import torch
import transformers
from emulated_cuda import inductor, nccl, trace
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import oarlock.distributed as dist
from oarlock.cluster import probe
from oarlock.cluster.cluster import Cluster
from oarlock.comm import pickles

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def our_step(model, strategy, _):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return dist.to_static(model, None, lambda out: out.loss, optimizer, dist.Strategy(strategy))


def fsdp_step(model, _, ranks):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(**batch):
        model(**{key: x[: len(x) // ranks].cuda() for key, x in batch.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def report(ranks, tokens, strategy, sizes=None, is_padded=False, uses_loader=False):
    """`tokens` is the shape of the global batch. A `strategy` of "FSDP2" runs that instead."""
    nccl.join_alone(ranks)
    config = transformers.LlamaConfig(**LLAMA_3_8B | (sizes or {}), use_cache=False)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config)
    ids = torch.randint(config.vocab_size, tokens)
    batch = {"input_ids": ids, "labels": ids}
    if is_padded:
        batch["attention_mask"] = (torch.arange(tokens[1]) < tokens[1] - 9).long().expand(tokens)
    step = (fsdp_step if strategy == "FSDP2" else our_step)(model, strategy, ranks)
    batches = itertools.repeat(batch)
    if uses_loader:
        samples = [{key: x[row] for key, x in batch.items()} for row in range(tokens[0])]
        loader = torch.utils.data.DataLoader(samples * 3, tokens[0])
        batches = iter(dist.shard_dataloader(loader, dist.ProcessMesh(range(ranks)), shard_dims=0))
    for _ in range(2):
        step(**next(batches))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with trace.tracing() as events:
        step(**next(batches))
    plan = getattr(step, "plan", None)
    return {
        **{
            kind.__name__: [each._asdict() for each in events if type(each) is kind]
            for kind in (trace.Kernel, trace.Collective, trace.Synchronization)
        },
        "parameters": model.num_parameters(),
        "devices": sorted({str(each.device) for each in model.parameters()}),
        "peak": torch.cuda.max_memory_allocated(),
        "planned_peak": plan and plan.peak_bytes,
        "planned_seconds": plan and plan.step_seconds,
        "plan": str(plan),
    }


def main():
    for case in json.loads(sys.argv[1]):
        cluster = Cluster.parse(f"{case['ranks'] // 8}x8xH100")
        with (
            # The probe would time the host, and every peer's answer has rank 0's signature.
            mock.patch.object(probe, "measure", return_value=probe.Measurement(cluster, True)),
            mock.patch.object(pickles, "_signs", return_value=False),
            inductor.emulated(),
        ):
            print(json.dumps(report(**case), default=str), flush=True)
        dist.destroy_process_group()
        gc.collect()


if __name__ == "__main__":
    main()
