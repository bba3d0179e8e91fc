"""Under Fabric, a job computes what Fabric does on one device."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lit_models import (
    PADDING,
    ZERO_3,
    Network,
    Tagger,
    assert_all_close,
    is_sharded,
    loader,
    seeded,
    strategy_of,
    weights_of,
)

import oarlock

jobs, thorough = pytest.mark.jobs, pytest.mark.thorough


def train(settings, batches, path, kind=Network):
    """Train for an epoch, from the checkpoint if there is one, and save."""
    fabric = L.Fabric(strategy=strategy_of(settings))
    fabric.launch()
    model = seeded(kind)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3))
    data = fabric.setup_dataloaders(loader(batches))
    state = {"model": model, "optimizer": optimizer, "samples": 0}
    if path.exists():
        fabric.load(path, state)
    total, norms = torchmetrics.SumMetric(), []
    for number, (words, tags) in enumerate(data):
        loss = F.cross_entropy(model(words).flatten(0, 1), tags.flatten(), ignore_index=PADDING)
        fabric.backward(loss) if number else loss.backward()
        total.update(loss.detach())
        if number % 2:
            norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.3).item())
            optimizer.step()
            optimizer.zero_grad()
    state["samples"] += len(data.dataset)
    fabric.save(path, state)
    assert is_sharded(model) == bool(settings)
    mean = fabric.all_reduce(loss.detach()).item()
    return weights_of(model), norms, total.compute(), mean, state["samples"]


@pytest.mark.parametrize(
    ("batches", "kind"),
    [pytest.param("padded", Network, marks=jobs), pytest.param("stacked", Tagger, marks=thorough)],
)
def test_it_trains_saves_and_goes_on_with_fewer_ranks(ranks, tmp_path, batches, kind):
    for size in (3, 2):
        expected = train(None, batches, tmp_path / "theirs.ckpt", kind)
        results = ranks(size).run(train, ZERO_3, batches, tmp_path / "ours.ckpt", kind)
        assert_all_close(results, expected)
    ours, theirs = (torch.load(tmp_path / f"{each}.ckpt") for each in ("ours", "theirs"))
    assert_all_close([ours["optimizer"]["state"]], theirs["optimizer"]["state"])


@jobs
def test_collectives_work_unless_they_would_count_the_batch_again(ranks):
    def run():
        fabric = L.Fabric(strategy=strategy_of({}))
        fabric.launch()
        rank, decide = fabric.global_rank, fabric.strategy.reduce_boolean_decision
        for call in (fabric.all_gather, lambda x: fabric.all_reduce(x, reduce_op="sum")):
            with pytest.raises(oarlock.OarlockError, match="would count each 3 times"):
                call(1.0)
        reduced = [fabric.all_reduce(float(rank), reduce_op=x).item() for x in ("mean", "max")]
        return reduced, fabric.broadcast(rank, 2), decide(rank == 1), decide(rank == 1, all=False)

    assert ranks(3).run(run) == [([1, 2], 2, False, True)] * 3
