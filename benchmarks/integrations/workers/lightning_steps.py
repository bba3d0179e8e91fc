"""This worker steps Lightning's Trainer under `OarlockStrategy` or DDP, or steps `to_static`.

`fit` keeps control until it ends. So it runs in a thread, which takes one step at each call.
"""

import itertools
import logging
import queue
import threading
import warnings

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy

import oarlock.distributed as dist
from benchmarks.harness.worker import serve
from benchmarks.runtime.workers.steps import ADAMW, GROUPS, our_step, own_rows
from benchmarks.workloads import models
from oarlock.integrations.lightning import OarlockStrategy

warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class Stepped(L.LightningModule):
    def __init__(self, model, pause):
        super().__init__()
        self.model, self.pause = model, pause

    def training_step(self, batch):
        self.log("loss", loss := models.loss_of(self.model(**batch)))
        return loss

    def on_train_batch_end(self, *_):
        self.pause()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **ADAMW)


def trainer_step(model, batch, strategy):
    asked, done = queue.SimpleQueue(), queue.SimpleQueue()

    def pause():
        done.put(None)
        asked.get()

    def fit():
        try:
            asked.get()
            trainer.fit(Stepped(model, pause), itertools.repeat(batch))
        except BaseException as error:
            done.put(error)

    def step():
        asked.put(None)
        if error := done.get():
            raise error

    trainer = L.Trainer(strategy=strategy, devices=2, max_epochs=1, **dict.fromkeys(QUIET, False))
    threading.Thread(target=fit, daemon=True).start()
    return step


def make_step(name, method):
    work = models.build(name)
    if method == "to_static":
        step = our_step(work, "default", torch.float32)
    elif method == "ours":
        step = trainer_step(work.model, work.batch, OarlockStrategy())
    else:
        options = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
        ddp = DDPStrategy(process_group=GROUPS["gloo"], **options)
        step = trainer_step(work.model, own_rows(work.batch), ddp)
    for _ in range(3):
        step()
    return step


if __name__ == "__main__":
    serve(make_step, dist.barrier)
