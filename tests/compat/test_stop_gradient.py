"""PyTorch's own tensors obey `stop_gradient` and `trainable`."""

import copy

import pytest
import torch

import oarlock.distributed as dist
from oarlock import fluid


def test_stop_gradient_works_on_any_tensor_in_a_guard():
    with fluid.dygraph.guard():
        first, second = fluid.dygraph.Linear(3, 3), torch.nn.Linear(3, 1)
        x = fluid.dygraph.to_variable([[1.0] * 3] * 2)
        h = first(x) * 2
        h.stop_gradient, second.bias.trainable = True, False
        second(torch.cat([h, h.T.T])).sum().backward()
        assert [each.grad is None for each in second.parameters()] == [False, True]
        assert first.weight.grad is None
        h.stop_gradient = x.stop_gradient = False
        (h + 3 * x).sum().backward()
        assert (first.bias.grad == 4).all()
        assert (x.grad == 3).all()


def test_stop_gradient_on_a_layers_result_needs_no_guard_and_may_come_late():
    def loss_of(x):
        loss = second(h := fluid.layers.tanh(first(x))) + second(other := first(x))
        h.stop_gradient = other.stop_gradient = True
        return loss.sum()

    fluid.enable_dygraph()
    first, second = fluid.dygraph.Linear(3, 3), fluid.dygraph.Linear(3, 1)
    loss_of(torch.ones(2, 3)).backward()
    assert first.weight.grad is None
    assert second.weight.grad.any()


def test_layers_obey_stop_gradient_on_any_tensor_without_a_guard():
    class Distilled(fluid.dygraph.Layer):
        def forward(self, x):
            target = 2 * x
            target.stop_gradient = True
            return (x * target).sum()

    fluid.enable_dygraph()
    Distilled()(x := torch.tensor([1.0, 2.0], requires_grad=True)).backward()
    assert x.grad.tolist() == [2, 4]
    (target := 2 * x).stop_gradient = True
    (fed := fluid.dygraph.to_variable([1.0, 1.0])).stop_gradient = False
    fluid.layers.reduce_sum(fluid.layers.elementwise_mul(fed, target)).backward()
    assert (x.grad.tolist(), fed.grad.tolist()) == ([2, 4], [2, 4])


@pytest.mark.parametrize("made", [torch.exp, lambda x: x.exp().t(), lambda x: x.exp().unbind()[1]])
def test_plain_operators_obey_it_and_it_can_be_undone(made):
    fluid.enable_dygraph()
    x, weight = (torch.ones(2, 2, requires_grad=True) for _ in range(2))
    (h := made(x)).stop_gradient = True
    assert (h.stop_gradient, h.trainable) == (True, False)
    (copy.deepcopy(h) * h * weight).sum().backward()
    assert x.grad is None
    stopped = (h * weight).sum()
    h.stop_gradient = False
    (stopped + h.square().sum()).backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(made(x).square().sum(), x)[0])


def test_any_optimizer_leaves_a_frozen_parameter_and_batch_norm_may_be_unfrozen():
    fluid.enable_dygraph()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), fluid.dygraph.BatchNorm(2))
    for each in model.parameters():
        each.stop_gradient = each is model[0].weight
    before = copy.deepcopy(model.state_dict())
    (ids := torch.arange(3)).stop_gradient = False
    model(torch.randn(3, 2))[ids].exp().sum().backward()
    torch.optim.AdamW(model.parameters()).step()
    assert model[0].weight.equal(before["0.weight"])
    assert not model[1].weight.equal(before["1.weight"])


class Distilling(torch.nn.Linear):
    def forward(self, x):
        target = (y := super().forward(x)).tanh()
        target.stop_gradient = True
        return y * target


def trained(is_captured):
    fluid.enable_dygraph()
    torch.manual_seed(0)
    model, x, loss = Distilling(4, 4), torch.randn(6, 4), torch.nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    if is_captured:
        step = dist.to_static(model, None, loss, optimizer)
        return [float(step(x, x)) for _ in range(3)]
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        (value := loss(model(x), x)).backward()
        optimizer.step()
        losses.append(value.item())
    return losses


def test_a_captured_step_obeys_it(ranks):
    assert ranks(2).run(trained, True) == [pytest.approx(trained(False))] * 2


@pytest.mark.thorough
def test_stop_gradient_holds_in_compiled_code():
    def loss(x):
        target = 2 * x
        target.stop_gradient = True
        return (x * target).sum() * target.stop_gradient

    x = torch.tensor([1.0, 2.0], requires_grad=True)
    torch.compile(loss, backend="aot_eager")(x).backward()
    assert x.grad.tolist() == [2.0, 4.0]
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="stop_gradient"):
        torch.compile(loss, backend="aot_eager", fullgraph=True)(x)
