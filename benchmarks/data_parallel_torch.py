"""One rank of the training-step benchmark."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from worker import serve

import oarlock.distributed as dist

dist.init_parallel_env()
gloo = torch.distributed.new_group(backend="gloo")

WRAPPERS = {
    "oarlock": dist.DataParallel,
    "alone": lambda model: model,
    "ddp": lambda model: DistributedDataParallel(model, process_group=gloo),
    "ddp with views": lambda model: DistributedDataParallel(
        model, process_group=gloo, gradient_as_bucket_view=True, static_graph=True
    ),
    "ddp on shm": lambda model: DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True
    ),
}


def make_step(wrapper):
    layers = [nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()]
    model = WRAPPERS[wrapper](nn.Sequential(*layers, nn.Linear(4096, 1024)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    inputs, targets = torch.randn(2, 32, 1024)

    def step():
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # DDP lays its buckets out anew after the first
    return step


serve(make_step, dist.barrier)
