"""A projection and its cross-entropy become one operator, however they are written."""

import pytest
import torch
import torch.nn.functional as F
from captured_models import Language, assert_computes_the_same, captured, run, tokens
from torch import nn
from torch.testing import assert_close

from oarlock.graph.kernels.linear_loss import linear_cross_entropy
from oarlock.graph.program import meta_of, result_types

CLASSES, WIDTH = 2500, 8


class Head(nn.Module):
    """Its loss is `loss(logits, labels)`."""

    def __init__(self, loss, project=lambda self, x: self.head(x), bias=False, frozen=()):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES, bias)
        self.columns = nn.Parameter(torch.randn(WIDTH, CLASSES))
        self.loss, self.project = loss, project
        for name in frozen:
            self.get_parameter(name).requires_grad_(False)

    def forward(self, ids, labels):
        return self.loss(self.project(self, self.embed(ids).sin()), labels)


def batch(samples=3, length=7):
    ids = torch.arange(samples * length).view(samples, length) * 997 % CLASSES
    return ids, ids.flip(1).masked_fill(ids % 3 == 0, -100)


def flat(logits, labels, *args, **kwargs):
    return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), *args, **kwargs)


def weights():
    return torch.linspace(0.5, 2, CLASSES)


def masked_mean(logits, labels):
    losses = flat(logits, labels, reduction="none").view(labels.shape)
    mask = (labels % 2).float()
    return (losses * mask).sum() / mask.sum()


def gathered(logits, labels, smoothing=0.0):
    scores = logits.log_softmax(-1)
    spread = smoothing and smoothing * scores.mean(-1).mean()
    return -scores.gather(-1, labels.abs()[..., None]).mean() - spread


def two_heads(logits, labels):
    return flat(logits[0], labels) + 0.5 * flat(logits[1], labels)


def with_hook(logits, labels):
    logits.register_hook(lambda gradient: gradient * 2)
    return flat(logits, labels)


ONE_PASS = {
    "mean": Head(flat),
    "sum": Head(lambda z, y: flat(z, y, reduction="sum") / (y >= 0).sum()),
    "none": Head(masked_mean),
    "bias": Head(flat, bias=True),
    "added bias": Head(flat, lambda m, x: x @ m.head.weight.T + m.head.bias, bias=True),
    "tied": Head(flat, lambda m, x: F.linear(x, m.embed.weight)),
    "columns": Head(flat, lambda m, x: x @ m.columns),
    "frozen head": Head(flat, frozen=["head.weight"]),
    "frozen body": Head(flat, frozen=["embed.weight"]),
    "only the bias": Head(flat, bias=True, frozen=["embed.weight", "head.weight"]),
    "shifted": Head(lambda z, y: flat(z[:, :-1].contiguous(), y[:, 1:].contiguous())),
    "last": Head(lambda z, y: F.cross_entropy(z[:, -1], y[:, 1])),
    "transposed": Head(lambda z, y: F.cross_entropy(z.transpose(1, 2), y)),
    "transposed none": Head(lambda z, y: F.cross_entropy(z.mT, y, reduction="none").mean()),
    "nll": Head(lambda z, y: F.nll_loss(z.log_softmax(-1)[:, 1:].mT, y[:, 1:])),
    "gather": Head(gathered),
    "gather smoothed": Head(lambda z, y: gathered(z, y, 0.1)),
    "ignored class": Head(lambda z, y: flat(z, y.clamp(min=0), ignore_index=0)),
    "class weights": Head(lambda z, y: flat(z, y, weights())),
    "smoothing": Head(lambda z, y: flat(z, y, label_smoothing=0.1)),
    "everything": Head(
        lambda z, y: F.cross_entropy((z / 2).tanh().mT * 3, y, weights(), label_smoothing=0.2),
        bias=True,
    ),
    "scale": Head(lambda z, y: flat(z * -0.3, y)),
    "cap": Head(lambda z, y: flat(torch.tanh(z / 0.7) * 0.7, y)),
    "double": Head(lambda z, y: flat(z.double(), y).float()),
}
TWO_CALLS = {
    "focal": Head(lambda z, y: flat(z, y, reduction="none").square().mean()),
    "two heads": Head(two_heads, lambda m, x: (m.head(x), x.cos() @ m.columns)),
}
LEFT_ALONE = {
    "also read": Head(lambda z, y: flat(z, y) + z.logsumexp(-1).mean()),
    "some classes": Head(lambda z, y: F.cross_entropy(z[..., :2000].mT, y % 2000)),
    "other dim": Head(lambda z, y: F.nll_loss(z.log_softmax(1).mT, y)),
    "classes mixed": Head(lambda z, y: F.cross_entropy(z.view(3, CLASSES, 7), y)),
    "learned scale": Head(flat, lambda m, x: m.head(x) * m.columns[0, 0]),
    "hook": Head(with_hook),
    "ignored rows smoothed": Head(
        lambda z, y: F.nll_loss(p := z.flatten(0, 1).log_softmax(1), y.view(-1)) - p.mean(1).sum()
    ),
}


def fused_calls(result):
    return [each for each in result.program.calls() if each.target is linear_cross_entropy]


def has_logits(result, rows=21):
    types = (type for node in result.program.calls() for type in result_types(node) if type)
    return any(each.numel >= rows * CLASSES for each in types)


@pytest.mark.parametrize("name", ONE_PASS)
def test_one_call_gives_the_loss_and_the_gradients(name):
    result = captured(model := ONE_PASS[name], *batch())
    assert len(fused_calls(result)) == 1
    assert not has_logits(result)
    assert_computes_the_same(result, model, *batch())


@pytest.mark.parametrize(("name", "in_backward"), [("focal", 1), ("two heads", 0)])
def test_backward_calls_again_only_if_the_gradient_depends_on_the_loss(name, in_backward):
    result = captured(model := TWO_CALLS[name], *batch())
    assert [meta_of(each).backward for each in fused_calls(result)] == [False, in_backward]
    assert not has_logits(result)
    assert_computes_the_same(result, model, *batch())


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_anything_else_runs_as_it_is_written(name):
    result = captured(model := LEFT_ALONE[name], *batch())
    assert not fused_calls(result)
    assert_computes_the_same(result, model, *batch())


def test_the_program_holds_at_other_sizes():
    result = captured(model := ONE_PASS["shifted"], *batch(), symbolic=True)
    assert fused_calls(result)
    assert_computes_the_same(result, model, *batch(5, 400))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_sums_the_weights_gradient_in_float32(dtype):
    model = Head(lambda z, y: flat(z.float(), y) * 1024, bias=True)
    with torch.autocast("cpu", dtype):
        result = captured(model, *batch())
    (loss,), gradients, _ = run(result, model, *batch())
    assert result.program.outputs.gradients["head.weight"].args[0] is fused_calls(result)[0]
    (expected := model(*batch())).backward()
    assert_close(loss, expected, rtol=1e-3, atol=0)
    for key, each in gradients.items():
        exact = model.get_parameter(key).grad
        assert (each - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_the_losses_of_transformers_are_recognised(name):
    result = captured(model := Language(name, vocab_size=CLASSES), *tokens(3, 7))
    assert len(fused_calls(result)) == 1
    assert_computes_the_same(result, model, *tokens(3, 7))
