"""A model that makes random draws. It is in a module that `torch.compile` can import."""

import torch
import torch.nn.functional as F
from torch import nn


class Drawing(nn.Module):
    def __init__(self, draw, batch_size, first_call=0):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        self.odds, self.batch_size = torch.full([12], 0.5), batch_size
        self.draw, self.first_call, self.calls = draw, first_call, 0

    def forward(self, x):
        self.calls += 1
        late = torch.rand(2) if 0 < self.first_call <= self.calls else None
        return self.layers[0](x), self.draw(self, x), late


def drop_path(model, x):
    return torch.rand(x.shape[0], 1)


def five_draws(model, x):
    """The first three are for the whole batch."""
    noise = F.dropout(model.layers[0].weight.exp()) + torch.randn(model.layers[0].weight.shape)
    noise = noise + torch.randn_like(model.layers[1].weight)
    return torch.rand(()), torch.rand(2), noise, drop_path(model, x), F.dropout(x.exp())
