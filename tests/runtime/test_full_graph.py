"""Under `full_graph=True`, a step that cannot be captured is an error."""

import random

import pytest
import torch
import zoo
from torch import nn

import oarlock


class Branching(nn.Linear):
    def forward(self, x):
        return self.then(super().forward(x))


@pytest.mark.parametrize(
    ("then", "words"),
    [
        (lambda y: y if y.sum() > 0 else -y, r"test_full_graph.py:\d+:\n.*y if y.sum\(\) > 0"),
        (lambda y: y / y.max().item(), r"y.max\(\).item\(\)"),
        (lambda y: y[y > 0], "depends on data"),
        (lambda y: y * random.random(), "Random.random, whose result differs"),
    ],
)
def test_full_graph_refuses_what_cannot_be_captured_and_names_the_line(ranks, then, words):
    def on_each_rank():
        case = zoo.Case(Branching(2, 2), torch.sum, (torch.ones(3, 2),))
        case.model.then, weight = then, case.model.weight
        with pytest.raises(oarlock.CaptureError, match=f"(?s){words}"):
            case.step(loader=[case.args], full_graph=True)
        assert case.model.weight is weight

    ranks(2, "shm").run(on_each_rank)


def test_a_branch_on_what_the_shapes_decide_is_captured(ranks):
    def on_each_rank():
        case = zoo.Case(Branching(2, 2), torch.sum, (torch.ones(3, 2),))
        case.model.then = lambda y: (
            0 if torch.rand([]) < 0.0 else y * torch.arange(len(y))[-1].item()
        )
        zoo.assert_trains_alike(case, case.step)

    ranks(2, "shm").run(on_each_rank)
