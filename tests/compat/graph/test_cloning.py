"""A clone for tests runs modules in eval mode, and trains nothing."""

import copy

import pytest
import torch
from building import ROWS, run

import oarlock
from oarlock import fluid, static
from oarlock.fluid import layers


class Trains(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(2, 3))

    def forward(self, x, scale=1):
        h = self.norm(self.linear(x))
        if self.training:
            self.total[1].add_(h.detach().abs().sum(0))
            return {"out": h * 2 * scale, "input": x}
        return {"out": (h + self.total[1]) * scale, "input": -x}


@pytest.mark.parametrize("is_early", [True, False])
def test_a_clone_for_tests_takes_a_modules_other_branch(exe, tmp_path, is_early):
    def combined(x):
        first = model(x, scale=3)
        return (model(first["out"])["out"] * first["input"] + x).square().mean()

    model, main = Trains(), static.default_main_program()
    loss = combined(x := static.data("x", [None, 3]))
    early = main.clone(for_test=True)
    fluid.optimizer.SGD(1e-4).minimize(loss)
    test = early if is_early else main.clone(for_test=True)
    exe.run(static.default_startup_program())
    run(loss)
    assert model.training
    assert model.total[1].all()
    state, wanted = copy.deepcopy(model.eval().state_dict()), combined(ROWS)
    torch.testing.assert_close(run(loss, program=test), wanted)
    torch.testing.assert_close(model.state_dict(), state)
    static.save_inference_model(tmp_path / "model", [x], [loss], exe)
    program, _, (loss,) = static.load_inference_model(tmp_path / "model", exe)
    torch.testing.assert_close(run(loss, program=program), wanted)


def test_a_clone_keeps_the_inner_variables_of_a_module_that_only_drops_out():
    class Drops(torch.nn.Module):
        def forward(self, x):
            self.inner = torch.nn.functional.dropout(x, 0.5, self.training)
            return self.inner + 1

    x, model, main = static.data("x", [None, 3]), Drops(), static.default_main_program()
    y = layers.cond(x.sum() > 0, lambda: Drops()(x), lambda: x) + model(x)
    test = main.clone(for_test=True)
    assert run(model.inner, program=test).equal(ROWS)
    assert run(y, program=test).equal(2 * ROWS + 2)
    model.forward(x)
    with pytest.raises(oarlock.OarlockError, match="Drops depends on"):
        main.clone(for_test=True)


def test_a_clone_for_tests_takes_no_step_by_hand(exe):
    weight = layers.create_parameter([3], "float32")
    loss = (static.data("x", [None, 3]) * weight).sum()
    layers.assign(weight - static.gradients(loss, weight)[0], weight)
    exe.run(static.default_startup_program())
    test = static.default_main_program().clone(for_test=True)
    assert run(loss, program=test) == run(loss, program=test)
