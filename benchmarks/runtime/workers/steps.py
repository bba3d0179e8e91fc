"""This worker takes training steps under `to_static`, DDP, FSDP2 or tensor parallelism."""

import warnings
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers.pytorch_utils import Conv1D

import oarlock.distributed as dist
from benchmarks.harness.worker import serve
from benchmarks.workloads import models

warnings.simplefilter("ignore")  # the peers' advice, at every start
GROUPS = {"shm": dist.init_parallel_env().process_group}
GROUPS["gloo"] = torch.distributed.new_group(backend="gloo")
ADAMW = {"lr": 1e-5, "fused": True}
STRATEGIES = {
    "chosen": {"auto_mode": "full", "use_cache": False},
    "data parallel": {},
    "ZeRO 2": {"sharding": {"enable": True, "stage": 2}},
    "ZeRO 3": {"sharding": {"enable": True, "stage": 3}},
    "tensor parallel": {"use_cache": False},
}


def own_rows(batch):
    return {name: each.chunk(2)[dist.get_rank()] for name, each in batch.items()}


def styles(work):
    for name, layer in work.model.named_modules():
        if isinstance(layer, nn.Linear | Conv1D) and name.endswith(work.columns + work.rows):
            yield name, layer, name.endswith(work.columns)


def alone(work, _):
    return work.model, own_rows(work.batch)


def ddp(work, group):
    options = {"gradient_as_bucket_view": True, "static_graph": True, "broadcast_buffers": False}
    return DistributedDataParallel(work.model, process_group=group, **options), own_rows(work.batch)


def fsdp(work, group):
    for module in (*work.blocks, work.model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"), reshard_after_forward=False)
    return work.model, own_rows(work.batch)


def tensor_parallel(work, group):
    """GPT-2 needs some surgery first. Its QKV is not reordered, which no timing can tell."""
    plan = {}
    for name, layer, by_columns in list(styles(work)):
        if isinstance(layer, Conv1D):
            work.model.set_submodule(name, nn.Linear(*layer.weight.shape))
        if name.endswith("c_attn"):
            work.model.get_submodule(name.removesuffix(".c_attn")).split_size //= 2
        plan[name] = ColwiseParallel() if by_columns else RowwiseParallel()
    return parallelize_module(work.model, DeviceMesh.from_group(group, "cpu"), plan), work.batch


def peer_step(work, wrap, group):
    model, batch = wrap(work, group)
    kinds = {}  # fused AdamW refuses plain and distributed tensors in one group
    for each in model.parameters():
        kinds.setdefault(type(each), []).append(each)
    optimizer = torch.optim.AdamW([{"params": each} for each in kinds.values()], **ADAMW)

    def step():
        models.loss_of(model(**batch)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def our_step(work, method):
    for name, layer, by_columns in styles(work) if method == "tensor parallel" else ():
        if not name.endswith(
            "c_attn"
        ):  # no annotation has its three groups, so the planner decides
            placement = dist.Shard(int(by_columns == isinstance(layer, Conv1D)))
            layer.weight = dist.shard_tensor(layer.weight, dist.ProcessMesh([0, 1]), [placement])
    optimizer = torch.optim.AdamW(work.model.parameters(), **ADAMW)
    step = dist.to_static(
        work.model, None, models.loss_of, optimizer, dist.Strategy(STRATEGIES[method])
    )
    return partial(step, **work.batch)


def make_step(name, method, backend):
    work = models.build(name)
    peers = {"DDP": ddp, "FSDP2": fsdp, "TP": tensor_parallel, "no communication": alone}
    step = peer_step(work, peers[method], GROUPS[backend]) if backend else our_step(work, method)
    for _ in range(2):  # DDP lays its buckets out anew after the first
        step()
    step.warm_ups = 0
    return step


if __name__ == "__main__":
    serve(make_step, dist.barrier)
