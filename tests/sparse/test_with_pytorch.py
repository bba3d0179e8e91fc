"""A table among PyTorch's other features."""

import copy

import pytest
import torch
from torch import nn, optim

import oarlock.distributed as dist
from oarlock import OarlockError

IDS = torch.tensor([[1, 2], [2, 3]])


def built():
    torch.manual_seed(0)
    return nn.Sequential(dist.SparseEmbedding(4, "sum"), nn.Linear(4, 1))


def trained(model, wrap=lambda step: step):
    optimizer = optim.SGD(model.parameters(), 0.1)

    @wrap
    def step():
        optimizer.zero_grad()
        (model(IDS) - 1).square().mean().backward()
        optimizer.step()

    step()
    step()
    return copy.deepcopy(model[0]).eval()(IDS)


def test_autograd_grad_leaves_nothing_for_the_next_step():
    model = built()
    torch.autograd.grad(model(IDS).sum(), list(model.parameters()))
    assert torch.equal(trained(model), trained(built()))


@pytest.mark.parametrize("is_training", [False, True])
def test_it_trains_and_shrinks_after_inference_mode(is_training):
    model = built().train(is_training)
    with torch.inference_mode():
        model(IDS)
    model[0].shrink()
    assert torch.equal(trained(model.train()), trained(built()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_torch_compile_steps_around_it():
    (model := built()).compile(backend="eager")
    expected = trained(built())
    assert torch.equal(trained(model), expected)
    assert torch.equal(trained(built(), torch.compile(backend="eager")), expected)


def test_truncated_rows_are_normal_within_two_deviations():
    rows = dist.SparseEmbedding(8, init=("truncated", 1, 0.5))(torch.arange(5000)).detach()
    assert 0.99 < (rows - 1).abs().max() <= 1
    assert rows.std() == pytest.approx(0.5 * 0.8796, rel=0.02)


def test_to_static_says_why_it_cannot_capture_one():
    model = built()
    captured = dist.to_static(model, None, nn.MSELoss(), optim.SGD(model.parameters(), 0.1))
    with pytest.raises(OarlockError, match="SparseEmbedding needs"):
        captured(IDS, torch.zeros(2, 1))


def test_calls_meant_for_an_embedding_of_a_fixed_size_say_what_to_write():
    with pytest.raises(OarlockError, match=r"Write SparseEmbedding\(8\)"):
        dist.SparseEmbedding(1000, 8)
    with pytest.raises(AttributeError, match="deepcopy"):
        [each.cpu() for each in built().state_dict().values()]
