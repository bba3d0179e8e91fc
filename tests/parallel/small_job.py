"""A small training job, which runs in one process or on three ranks."""

import torch
import torch.nn.functional as F
from torch import nn

import oarlock.distributed as dist

LEVELS = ["os", "os_g", "p_g_os"]


class Job:
    """The same script, as one process or on three ranks."""

    def __init__(self, way, *more_layers):
        torch.manual_seed(0)
        self.way, self.seen = way, []
        self.model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *more_layers, nn.Linear(6, 4))
        self.layers, self.optimizer = self.model, torch.optim.SGD(self.model.parameters(), 0.1)
        if way == "replicated":
            self.model = dist.DataParallel(self.model, comm_buffer_size=1e-4)
        elif way != "alone":
            self.model, self.optimizer, _ = dist.group_sharded_parallel(
                self.model, self.optimizer, way, segment_size=10
            )
        self.parameters = list(self.model.parameters())
        self._data = torch.Generator().manual_seed(1)

    def loss(self):
        x = torch.randn(6, 4, generator=self._data)
        x = x if self.way == "alone" else x.chunk(3)[dist.get_rank()]
        return F.mse_loss(self.model(x), x)

    def steps(self, count):
        for _ in range(count):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
