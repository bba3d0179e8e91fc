"""These helpers capture a small model in one process, and run its program."""

import copy
import dataclasses
import itertools

import architectures
import torch
from torch import nn
from torch.testing import assert_close

from oarlock.graph.capture.step import LOSS_WEIGHT, batch_key, capture
from oarlock.graph.codegen import SIZES, to_function
from oarlock.graph.program import TensorType, name_of
from oarlock.graph.sizes import Size

SYMBOLS = ("samples", "length")


@dataclasses.dataclass
class Options:
    scale: float = 2.0
    unread: int = 0


class Net(nn.Module):
    """Its loss is the mean square of `function(self, x)`."""

    def __init__(self, function=lambda self, x: self.layer(x), **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.function = nn.Linear(4, 4), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x).square().mean()


class Language(nn.Module):
    def __init__(self, name, **settings):
        super().__init__()
        self.model = architectures.build(name, **settings)

    def forward(self, ids, mask=None):
        return self.model(input_ids=ids, attention_mask=mask, labels=ids).loss


def after(action, **attributes):
    """A model that does something else first."""

    def function(self, x):
        action(self, x)
        return self.layer(x)

    return Net(function, **attributes)


def sample(samples=3, length=5):
    return torch.rand(samples, length, 4) + 0.1


def tokens(samples, length):
    batch = architectures.batch("gpt2", samples, length)
    return batch["input_ids"], batch["attention_mask"]


def state_of(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def sizes_of(tensor):
    return dict(zip(SYMBOLS, tensor.shape, strict=False))


def captured(model, *batch, symbolic=False):
    def type_of(x):
        leading = itertools.starmap(Size.opaque, sizes_of(x).items()) if symbolic else x.shape[:2]
        return TensorType((*leading, *x.shape[2:]), x.dtype)

    def step(tensors, _):
        return (loss := model(*tensors)), loss

    trained = [key for key, each in model.named_parameters() if each.requires_grad]
    types = [*map(type_of, batch or [sample()])]
    return capture(step, [model], state_of(model), trained, types, torch.device("cpu"))


@torch.no_grad()
def run(result, model, *batch):
    inputs = state_of(model) | result.constants | {batch_key(i): x for i, x in enumerate(batch)}
    inputs |= {LOSS_WEIGHT: torch.ones(()), SIZES: sizes_of(batch[0])}
    return to_function(result.program)(inputs)


def assert_computes_the_same(result, model, *batch):
    assert result.side_effect is None
    assert result.holds_at(sizes_of(batch[0]))
    results, gradients, updates = run(result, model, *batch)
    assert result.passes_checks(results)
    plain = copy.deepcopy(model)
    (loss := plain(*batch)).backward()
    assert_close(results[0], loss)
    expected = {key: x.grad for key, x in plain.named_parameters() if x.grad is not None}
    assert_close(gradients, expected)
    assert_close(state_of(model) | updates, state_of(plain))


def count_of(result, name):
    return sum(name in name_of(each.target) for each in result.program.calls())
