"""This worker runs a pipeline whose ranks are placed on the network, or left in rank order."""

import dataclasses
from functools import partial

import torch
from torch import nn

import oarlock.distributed as dist
from benchmarks.harness.worker import serve

PIPELINE = {"enable": True, "pp_degree": 2, "accumulate_steps": 4}


def step_under(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(4)))
    batch, optimizer = tuple(torch.randn(2, 64, 1024)), torch.optim.AdamW(model.parameters())
    step = dist.to_static(model, [batch], nn.MSELoss(), optimizer, dist.Strategy(settings))
    return partial(step, *batch)


def make_step(name):
    placed = step_under(pipeline=PIPELINE)
    plan = placed.func.plan
    in_order = dataclasses.replace(plan, ranks=sorted(plan.ranks))
    return placed if name == "placed" else step_under(plan=in_order)


if __name__ == "__main__":
    dist.init_parallel_env()
    serve(make_step, dist.barrier)
