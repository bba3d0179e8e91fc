"""From a raw click log in Criteo's format to an AUC, with a row for every category in it.

python examples/criteo/train.py [day_0.gz]
oarlock run --server_num 2 --trainer_num 2 examples/criteo/train.py [day_0.gz]
"""

import argparse
import random
import shlex
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from generator import CATEGORIES, COUNTS
from torch import nn

import oarlock.distributed as dist
from oarlock.distributed import fleet
from oarlock.fluid.metrics import Auc

WIDTH = 8
SLOTS = [dist.Slot("label"), dist.Slot("counts", [COUNTS]), dist.Slot("ids", [CATEGORIES], "int64")]


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        # Most categories occur once, and a row for those would learn only noise.
        self.table = dist.SparseEmbedding(WIDTH, entry=dist.CountFilterEntry(5))
        features = COUNTS + CATEGORIES * WIDTH
        self.net = nn.Sequential(nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch):
        rows = self.table(batch["ids"]).flatten(1)
        return self.net(torch.cat([batch["counts"].to(rows) / 4, rows], dim=1))


def loaded(file, split, batch_size, trainer=0, trainers=1):
    generator = sys.executable, Path(__file__).with_name("generator.py"), split, trainer, trainers
    dataset = dist.InMemoryDataset()
    dataset.init(batch_size=batch_size, use_var=SLOTS, pipe_command=shlex.join(map(str, generator)))
    dataset.set_filelist([file])
    dataset.load_into_memory()
    return dataset


@torch.no_grad()
def auc_of(model, dataset):
    auc = Auc()
    for batch in dataset:
        chances = model(batch).sigmoid().cpu()
        auc.update(torch.cat([1 - chances, chances], dim=1).numpy(), batch["label"].numpy())
    return auc.eval()


def write_made_up_log(file, impressions=4000):
    """Clicks follow the first count and the first two categories."""
    draw = random.Random(0)
    with file.open("w") as text:
        for _ in range(impressions):
            counts = [int(draw.expovariate(0.1)) for _ in range(COUNTS)]
            ids = [int(draw.paretovariate(0.4)) % 2**32 for _ in range(CATEGORIES)]
            appeal = counts[0] / 10 + 2 * (ids[0] % 2) + 2 * (ids[1] % 3 == 0)
            fields = int(appeal + draw.gauss() > 3.5), *counts, *(f"{each:08x}" for each in ids)
            print(*fields, sep="\t", file=text)
    return file


def train(file, epochs, batch_size):
    torch.manual_seed(0)
    model = ClickModel().to(dist.ParallelEnv().device)
    optimizer = fleet.distributed_optimizer(torch.optim.Adam(model.parameters(), 3e-3))
    fleet.init_worker()
    own = loaded(file, "train", batch_size, fleet.worker_index(), fleet.worker_num())
    held_out = loaded(file, "test", 4096) if fleet.is_first_worker() else None
    for epoch in range(1, epochs + 1):
        own.global_shuffle(fleet)
        for batch in own:
            scores = model(batch)
            fleet.weigh_batch(len(scores))
            F.binary_cross_entropy_with_logits(scores, batch["label"].to(scores)).backward()
            optimizer.step()
            optimizer.zero_grad()
        fleet.barrier_worker()
        if fleet.is_first_worker():
            auc = auc_of(model.eval(), held_out)
            print(f"epoch {epoch}: {model.table.num_rows:,} rows, held-out AUC {auc:.3f}")
            model.train()
    fleet.stop_worker()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="by default, one is made up")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=64, help="on each trainer")
    options = parser.parse_args()
    fleet.init()
    if fleet.is_server():
        fleet.run_server()
        return
    with tempfile.TemporaryDirectory() as folder:
        file = options.file or write_made_up_log(Path(folder, "log.tsv"))
        train(file, options.epochs, options.batch)


if __name__ == "__main__":
    main()
