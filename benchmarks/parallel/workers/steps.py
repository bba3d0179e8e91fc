"""This worker takes training steps under our wrappers and under PyTorch's."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import oarlock.distributed as dist
from benchmarks.harness.worker import serve
from examples.gpt import GPT

dist.init_parallel_env()
gloo = torch.distributed.new_group(backend="gloo")
ADAMW = {"lr": 1e-5, "fused": True}


def mlp():
    layers = [nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(4096, 1024))
    inputs, targets = torch.randn(2, 32, 1024)
    return model, model[::2], lambda model: F.mse_loss(model(inputs), targets)


def gpt():
    model, tokens = GPT(vocabulary=128), torch.randint(128, (8, 65))

    def loss(model):
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return model, model.blocks, loss


def wrapped(wrap, model, _blocks):
    return wrap(model), torch.optim.AdamW(model.parameters(), **ADAMW)


def zero(level, model, _blocks, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    return dist.group_sharded_parallel(model, optimizer, level, **options)[:2]


def fsdp(model, blocks, **options):
    mesh = DeviceMesh.from_group(gloo, "cpu")
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model, torch.optim.AdamW(model.parameters(), **ADAMW)


def zero_redundancy(wrap, model, _blocks, as_views):
    model = wrap(model)
    return model, ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.AdamW, gloo, parameters_as_bucket_view=as_views, **ADAMW
    )


ddp = partial(DistributedDataParallel, process_group=gloo)
ddp_with_views = partial(ddp, gradient_as_bucket_view=True, static_graph=True)
METHODS = {
    "oarlock": partial(wrapped, dist.DataParallel),
    "alone": partial(wrapped, lambda model: model),
    "ddp": partial(wrapped, ddp),
    "ddp with views": partial(wrapped, ddp_with_views),
    "ddp on shm": partial(wrapped, partial(ddp_with_views, process_group=None)),
    "os_g": partial(zero, "os_g"),
    "zero redundancy": partial(zero_redundancy, ddp_with_views, as_views=False),
    "zero redundancy with views": partial(zero_redundancy, ddp_with_views, as_views=True),
    "p_g_os": partial(zero, "p_g_os"),
    "p_g_os, all sharded": partial(zero, "p_g_os", segment_size=0),
    "fsdp": fsdp,
    "fsdp, weights kept": partial(fsdp, reshard_after_forward=False),
}


def make_step(method, architecture="mlp"):
    model, blocks, loss = {"mlp": mlp, "gpt": gpt}[architecture]()
    model, optimizer = METHODS[method](model, blocks)

    def step():
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # DDP lays its buckets out anew after the first
    return step


serve(make_step, dist.barrier)
