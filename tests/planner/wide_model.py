"""This model's weights are large and its batch small, so data parallelism is a poor plan."""

import torch
import zoo
from torch import nn


def wide(rows=4, width=512):
    torch.manual_seed(0)
    layers = [each for _ in range(4) for each in (nn.Linear(width, width), nn.GELU())]
    return zoo.Case(nn.Sequential(*layers), nn.MSELoss(), tuple(torch.randn(2, rows, width)))


def planned(case, **settings):
    return case.step(loader=[case.args], **settings).plan
