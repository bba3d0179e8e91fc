"""This worker takes steps under oarlock's `Trainer`, the stock one, or `to_static`.

Each step loads a batch, clips the gradients and takes a step of fused AdamW.
"""

import queue
import tempfile
import threading
import warnings

import torch
import transformers as hf
from torch.utils.data import DataLoader

import oarlock.distributed as dist
from benchmarks.harness.worker import serve
from benchmarks.workloads import models
from oarlock.base import heap
from oarlock.integrations.transformers import Trainer

#: An epoch has so many batches, which is more than a run takes.
BATCHES = 200


class Turns(hf.TrainerCallback):
    """A trainer keeps its loop to itself, so it runs in a thread that waits after each step."""

    def __init__(self, trainer):
        self._asked, self._done = queue.SimpleQueue(), queue.SimpleQueue()
        trainer.add_callback(self)
        threading.Thread(target=self._train, args=[trainer], daemon=True).start()
        self._wait()

    def __call__(self):
        self._asked.put(None)
        self._wait()

    def on_step_end(self, *_, **__):
        self._done.put(None)
        self._asked.get()

    def _train(self, trainer):
        try:
            trainer.train()
        except Exception as error:
            self._done.put(error)

    def _wait(self):
        if error := self._done.get():
            raise error


def trainer_step(kind, model, samples):
    arguments = hf.TrainingArguments(
        FOLDER.name,
        per_device_train_batch_size=len(samples) // dist.get_world_size(),
        learning_rate=1e-5,
        num_train_epochs=1000,
        use_cpu=True,
        ddp_find_unused_parameters=False,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
    )
    return Turns(kind(model, arguments, train_dataset=samples * BATCHES))


def static_step(model, samples):
    plain = DataLoader(samples * BATCHES, len(samples), True, collate_fn=hf.default_data_collator)
    loader = dist.shard_dataloader(plain)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0, fused=True)
    step = dist.to_static(model, loader, models.loss_of, optimizer, dist.Strategy({"clip_norm": 1}))
    batches = iter(loader)
    return lambda: step(**next(batches))


def make_step(name, method):
    work = models.build(name)
    columns = zip(*work.batch.values(), strict=True)
    samples = [{k: x.clone() for k, x in zip(work.batch, row, strict=True)} for row in columns]
    if method == "to_static":
        step = static_step(work.model, samples)
    else:
        step = trainer_step({"Trainer": Trainer, "stock": hf.Trainer}[method], work.model, samples)
    for _ in range(3):  # DDP lays out its buckets, and oarlock captures the model.
        step()
    step.warm_ups = 0
    return step


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peer's advice, at every start
    heap.keep_freed(2**40)  # oarlock does this, so the peer gets it too.
    with (FOLDER := tempfile.TemporaryDirectory()):
        serve(make_step, dist.barrier)
