"""A variable's `stop_gradient` holds for the gradients that are appended afterwards."""

import pytest
import torch
from building import ROWS, run

import oarlock
from oarlock import fluid, static
from oarlock.fluid import layers


def ones_weight():
    return layers.create_parameter([3], "float32", attr=fluid.initializer.Constant(1.0))


def test_stop_gradient_between_two_losses_holds_for_the_second_alone(exe):
    first, second = ones_weight(), ones_weight()
    fake = static.data("x", [None, 3]) * first
    (own,) = static.gradients((fake * second).sum(), first)
    fake.stop_gradient = True
    pairs = static.append_backward((fake * second).sum())
    exe.run(static.default_startup_program())
    assert [parameter.name for parameter, _ in pairs] == [second.name]
    assert run(own).equal(ROWS.sum(0))


def test_stop_gradient_holds_for_later_values_and_in_a_loop(exe):
    x, weight = static.data("x", [None, 3]), ones_weight()
    (h := x + 0).stop_gradient = True
    layers.assign(x * weight, h)

    def body(count, value):
        value.stop_gradient = True
        return count + 1, value * weight

    _, looped = layers.while_loop(lambda count, _: count < 2, body, [x.new_zeros(()), x])
    (gradient,) = static.gradients((h + looped).sum(), weight)
    exe.run(static.default_startup_program())
    assert run(gradient).equal(ROWS.sum(0))


@pytest.mark.parametrize("flag", ["stop_gradient", "requires_grad"])
def test_a_modules_weight_is_frozen_before_minimize_or_not_at_all(exe, flag):
    loss = (model := torch.nn.Linear(3, 1))(static.data("x", [None, 3])).sum()
    setattr(model.weight, flag, flag == "stop_gradient")
    _, ((bias, _),) = fluid.optimizer.SGD(1.0).minimize(loss)
    exe.run(static.default_startup_program())
    run(loss)
    bias.trainable = False
    with pytest.raises(oarlock.OarlockError, match="bias was frozen after its gradients"):
        run(loss)
