"""Under `full_graph=True`, a step that cannot be captured is an error."""

import random

import pytest
import torch
import zoo
from torch import nn

import oarlock
import oarlock.distributed as dist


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


def test_the_check_for_nans_lets_a_step_be_captured_and_names_its_operator(ranks):
    def on_each_rank():
        model, x = Branching(3, 3), torch.ones(4, 3)
        nn.init.ones_(model.weight)
        model.then, optimizer = torch.sqrt, torch.optim.SGD(model.parameters())
        strategy = dist.Strategy({"full_graph": True})
        step = dist.to_static(model, None, torch.sum, optimizer, strategy)
        oarlock.set_flags({"FLAGS_check_nan_inf": True})
        try:
            step(x)
            x[-1] = -1
            with pytest.raises(oarlock.NotFiniteError, match=r"aten.sqrt.* produced a NaN"):
                step(x)
        finally:
            oarlock.set_flags({"FLAGS_check_nan_inf": False})

    ranks(2).run(on_each_rank)
