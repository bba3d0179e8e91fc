"""These helpers run one script under `to_static` and in one process, step by step."""

import torch
import zoo
from torch import nn
from torch.testing import assert_close

import oarlock.distributed as dist

ZERO = {stage: {"sharding": {"enable": True, "stage": stage}} for stage in (1, 2, 3)}


class Net(nn.Module):
    """Two layers, and whatever `forward` makes of them."""

    def __init__(self, forward=lambda self, x: self.second(self.first(x).tanh())):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(6, 9), nn.Linear(9, 6), forward

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def energy(outputs):
    return outputs.square().mean()


class Twins:
    """`build` gives a model, or one with its loss. Keywords are the strategy's."""

    def __init__(self, build=Net, annotate=lambda _: None, input_spec=None, **settings):
        (self.model, loss), (self.plain, self._loss) = (self._seeded(build) for _ in range(2))
        annotate(self.model)
        self.optimizer, self._theirs = zoo.sgd(self.model), zoo.sgd(self.plain)
        strategy = dist.Strategy(settings)
        self.step = dist.to_static(self.model, None, loss, self.optimizer, strategy, input_spec)
        #: For each step so far, whether it ran captured.
        self.ways = []

    @property
    def both(self):
        return self.model, self.plain

    def train(self, *args, **kwargs):
        inputs, label = (args[:-1], args[-1:]) if args[1:] else (args, ())
        self._theirs.zero_grad()
        (expected := self._loss(self.plain(*inputs, **kwargs), *label)).backward()
        self._theirs.step()
        assert_close(self.step(*args, **kwargs), expected, rtol=1e-4, atol=1e-5)
        self.ways.append(self.step.is_captured)

    def assert_same_state(self):
        """With momentum, the weights have every step's gradients in them."""
        zoo.assert_same_state(self.step, self.plain)

    @staticmethod
    def _seeded(build):
        torch.manual_seed(0)
        built = build()
        return built if isinstance(built, tuple) else (built, energy)


def tensor_parallel(model):
    mesh = dist.ProcessMesh(range(dist.get_world_size()))
    model.first.weight = dist.shard_tensor(model.first.weight, mesh, [dist.Shard(0)])
    model.second.weight = dist.shard_tensor(model.second.weight, mesh, [dist.Shard(1)])
