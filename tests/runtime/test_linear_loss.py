"""A job that never holds the whole logits computes what one process does, under any plan."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from twins import ZERO, Twins

import oarlock.distributed as dist
from oarlock.graph.kernels.linear_loss import linear_cross_entropy

CLASSES = 1030
PIPELINE = {"enable": True, "accumulate_steps": 3}


class Language(nn.Module):
    def __init__(self, classes=CLASSES, is_tied=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(classes, 12), nn.Linear(12, classes)
        self.layers = nn.Sequential(*(nn.Linear(12, 12) for _ in range(3)))
        if is_tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)).tanh())


def next_token(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.1)


def focal(logits, labels):
    return F.cross_entropy(logits.mT, labels, reduction="none").square().mean()


def batch(length=9, samples=7):
    ids = torch.randint(CLASSES, (samples, length))
    return ids, ids.masked_fill(
        torch.rand(ids.shape) < torch.linspace(0, 1, samples)[:, None], -100
    )


def shard_classes(model):
    mesh = dist.ProcessMesh(range(dist.get_world_size()))
    model.head.weight = dist.shard_tensor(model.head.weight, mesh, [dist.Shard(0)])


def fused_calls(step):
    return [x for x in step.dist_main_program().calls() if x.target is linear_cross_entropy]


@pytest.mark.parametrize(
    ("settings", "is_tied", "loss"),
    [
        ({}, False, next_token),
        *(
            pytest.param(*each, marks=pytest.mark.thorough)
            for each in [
                (ZERO[3], True, next_token),
                (ZERO[2], False, focal),
                ({"recompute": {"enable": True, "layers": ["head", "layers"]}}, False, next_token),
                ({"pipeline": PIPELINE}, True, next_token),
                ({"pipeline": PIPELINE | {"pp_degree": 3}}, True, next_token),
                (
                    {"pipeline": PIPELINE | {"pp_degree": 3, "schedule_mode": "FThenB"}},
                    False,
                    focal,
                ),
                ({"auto_mode": "full"}, True, next_token),
            ]
        ),
    ],
)
def test_any_plan_trains_as_one_process(ranks, settings, is_tied, loss):
    def on_each_rank():
        twins = Twins(lambda: (Language(is_tied=is_tied), loss), full_graph=True, **settings)
        for length in (9, 9, 6, 11):
            twins.train(*batch(length))
        twins.assert_same_state()
        return len(fused_calls(twins.step))

    assert any(ranks(3).run(on_each_rank))


def test_ranks_share_the_classes_and_predict_still_gives_logits(ranks):
    def on_each_rank():
        twins = Twins(lambda: (Language(), next_token), shard_classes, auto_mode="full")
        for _ in range(2):
            twins.train(*batch(64))
        twins.assert_same_state()
        (call,) = fused_calls(twins.step)
        assert call.kwargs["first_class"] == 344 * dist.get_rank()
        ids, labels = batch()
        twins.step.eval()
        assert_close(twins.step(ids, labels), next_token(twins.plain(ids), labels))
        twins.step.predict()
        assert_close(twins.step(ids), twins.plain(ids))

    ranks(3).run(on_each_rank)


@pytest.mark.thorough
def test_a_large_vocabulary_raises_the_peak_by_less_than_half_of_the_logits(ranks):
    def on_each_rank():
        ids, peaks = torch.randint(100, (2, 1024)), []
        for classes in (100, 100_000):
            model = Language(classes)
            step = dist.to_static(model, None, next_token, torch.optim.SGD(model.parameters()))
            step(ids, ids)
            peaks.append(step.plan.peak_bytes)
        assert "out" in fused_calls(step)[0].kwargs
        assert peaks[1] - peaks[0] < 0.5 * (1024 * 100_000 * 4)

    ranks(2).run(on_each_rank)
