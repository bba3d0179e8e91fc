"""This worker runs one loop, with clipping, under `prepare`, `to_static` or DDP on Gloo."""

import warnings

import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import oarlock.distributed as dist
from benchmarks.harness.worker import serve
from benchmarks.workloads import models
from oarlock.base import heap

warnings.simplefilter("ignore")
heap.keep_freed(2**40)  # `to_static` does this, so the others get it too.
dist.init_parallel_env()
GLOO = torch.distributed.new_group(backend="gloo")
STRATEGY = {"auto_mode": "full", "use_cache": False}


def outside_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def make_step(name, loss, way):
    work = models.build(name)
    model, batch, is_outside = work.model, work.batch, loss == "a loss outside"
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if way == "prepare":
        model, optimizer = dist.prepare(model, optimizer, strategy=dist.Strategy(STRATEGY))
    elif way == "DDP":
        model = DistributedDataParallel(model, process_group=GLOO, gradient_as_bucket_view=True)
        batch = {key: each.chunk(2)[dist.get_rank()] for key, each in batch.items()}
    labels = batch.pop("labels") if is_outside else None

    def loss_of(outputs):
        return outside_loss(outputs.logits, labels) if is_outside else outputs.loss

    def own_loop():
        outputs = model(**batch)
        found, outputs = loss_of(outputs), outputs if loss.endswith("kept") else None
        found.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def whole_step():
        static(**batch)

    if way == "to_static":
        strategy = dist.Strategy(STRATEGY | {"clip_norm": 1.0})
        static = dist.to_static(model, None, loss_of, optimizer, strategy)
    step = whole_step if way == "to_static" else own_loop
    for _ in range(5):  # A classifier changes its config in the first, and a guess may be wrong.
        step()
    step.warm_ups = 0
    return step


if __name__ == "__main__":
    serve(make_step, dist.barrier)
