"""Python and PyTorch on variables give what they give on tensors, or are refused."""

import copy
import math

import numpy as np
import pytest
import torch

import oarlock
from oarlock import fluid, static
from oarlock.fluid import layers

ROWS = torch.arange(12.0).reshape(4, 3) - 3
TABLE = torch.arange(300.0).reshape(100, 3)


def run(fetched, rows=ROWS, program=None):
    return torch.tensor(np.asarray(static.Executor().run(program, {"x": rows}, [fetched])[0]))


SIZES = [
    lambda x, n: x.sum() * (1.0 / n),
    lambda x, n: x.sum() / (np.float64(0.5) * n) + 2**n + n**-0.5,
    lambda x, n: x.sum() / max(n, 1) + min(n, 100) + abs(-n),
    lambda x, n: x.sum() / np.prod(x.shape) + math.prod(x.shape) + sum(x.shape),
    lambda x, n: x[: math.ceil(n / 3)] + round(n / 3) + divmod(n, 3)[1],
    lambda x, n: x.sum() / copy.deepcopy(x.shape)[0],
    lambda x, n: x + x.new_ones(n, 3) + x[0].expand(n, 3),
    lambda x, n: x[:10].sum() / x[:10].shape[0],
    lambda x, n: TABLE[0] * n + x + torch.ones([n, 3]),
    lambda x, n: x[:4].reshape(2, 2, 3),
    lambda x, n: x * 2 if n > 1 and n % 2 == 0 and (x + 1).shape == x.shape else x,
]


@pytest.mark.parametrize("compute", SIZES)
def test_a_free_size_is_the_real_one(compute, tmp_path):
    x = static.data("x", [None, 3])
    y, exe = compute(x, x.shape[0]), static.Executor()
    torch.testing.assert_close(run(y), compute(ROWS, 4))
    static.save_inference_model(tmp_path / "model", [x], [y], exe)
    program, _, (y,) = static.load_inference_model(tmp_path / "model", exe)
    torch.testing.assert_close(run(y, program=program), compute(ROWS, 4))


@pytest.mark.parametrize(
    "use",
    [
        *(int, float, range, math.sqrt, np.zeros, torch.tensor),
        *(lambda n: [0] * n, lambda n: [1, 2][:n]),
    ],
)
def test_python_gets_no_number_for_a_free_size(use):
    with pytest.raises(TypeError, match=r"free axis|sequence of integers"):
        use(static.data("x", [None, 3]).shape[0])


def test_a_module_slices_its_table_by_a_free_size():
    class Positions(torch.nn.Module):
        def forward(self, x):
            assert x.size(0) <= len(TABLE)
            return (y := x + TABLE[: x.size(0)] + torch.ones(x.size(0), 1)).sum() / y.shape[0]

    torch.testing.assert_close(run(Positions()(static.data("x", [None, 3]))), Positions()(ROWS))


def test_a_run_checks_what_python_assumed_of_a_size(tmp_path):
    x, label = static.data("x", [None, 3]), static.data("label", [None, 1])
    assert x.shape[0] == label.shape[0] == -1  # and the label need not be fed for that
    y, exe = x * 2 if x.shape[0] == 1 else x + 0, static.Executor()
    assert run(y).equal(ROWS)
    static.save_inference_model(tmp_path / "model", [x], [y], exe)
    for program in (None, static.load_inference_model(tmp_path / "model", exe)[0]):
        with pytest.raises(oarlock.OarlockError, match=r"test_python_habits.py:\d+.* 1 == 1"):
            run(y, ROWS[:1], program)


def through_a_row(h):
    h[0].mul_(2)
    return h


def seen_by_earlier_views(h):
    column, left = h.t()[1], h.narrow(1, 0, 1)
    h.neg_()
    h[1:, 1:].transpose(0, 1)[0].add_(h[1:, 0])
    return h * column[:, None] + left


def not_through_copies(h):
    copies = h.t().contiguous(), h.t().reshape(-1), h[[0, 1]], h.double()
    for each in copies:
        each.zero_()
    h.contiguous().float().flatten().mul_(3)
    return h + copies[0].sum()


def augmented(h):
    same = h
    h += 1
    h[:, 0] *= 2
    return same * h


def unseen_by_autograd(h):
    h.data[0].fill_(7)
    with torch.no_grad():
        h.clamp_(min=0.5)
    return h * h


def reshaped(h):
    h.unsqueeze_(0)
    return h * h.shape[2]


def constant_changed_later(h):
    mask = torch.ones(3)
    first = h + mask
    mask[0] = 5
    return first + h * mask


class After(torch.nn.Linear):
    def __init__(self, then):
        super().__init__(3, 3)
        self.then = then

    def forward(self, x):
        return self.then(super().forward(x) + 0)


@pytest.mark.parametrize(
    "then",
    [
        *(through_a_row, seen_by_earlier_views, not_through_copies, augmented),
        *(unseen_by_autograd, reshaped, constant_changed_later),
    ],
)
def test_writes_in_place_give_pytorchs_values_and_gradients(then, exe, tmp_path):
    y = (model := After(then))(x := static.data("x", [None, 3]))
    gradient = static.append_backward(y.square().sum())[0][1]
    exe.run(static.default_startup_program())
    (wanted := model(ROWS)).square().sum().backward()
    torch.testing.assert_close(run(y), wanted)
    torch.testing.assert_close(run(gradient), model.weight.grad)
    static.save_inference_model(tmp_path / "model", [x], [y], exe)
    program, _, (y,) = static.load_inference_model(tmp_path / "model", exe)
    torch.testing.assert_close(run(y, program=program), wanted)


def test_a_fetched_view_shows_a_later_write_but_not_an_assignment():
    h = static.data("x", [None, 3]) + 0
    row = h[0]
    h.neg_()
    assert run(row).equal(-ROWS[0])
    h.neg_()
    layers.assign(h * 0, h)
    assert run(row).equal(ROWS[0])
    with pytest.raises(oarlock.OarlockError, match="expanded"):
        row.expand(2, 3).add_(1)
    column = h[:, 0]
    with pytest.raises(oarlock.OarlockError, match="view from outside"):
        layers.cond(column.sum() > 0, h.zero_, lambda: h)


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


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("earlier", torch.zeros(3))

    def forward(self, x):
        return self.function(self, x)


def test_a_buffer_that_a_module_assigns_lasts_to_the_next_run():
    def smooth(self, x):
        if self.training:
            self.earlier = self.mean
            self.mean = 0.5 * self.mean + x.mean(0)
        return x - self.mean + 3 * self.earlier

    y, eager = (module := Calling(smooth))(static.data("x", [None, 3])), Calling(smooth)
    test = static.default_main_program().clone(for_test=True)
    static.Executor().run(static.default_startup_program())
    for _ in range(3):
        torch.testing.assert_close(run(y), eager(ROWS))
    torch.testing.assert_close(run(y, program=test), eager.eval()(ROWS))
    torch.testing.assert_close(module.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.normal(0, 1, [3]),
        lambda: torch.randn_like(torch.ones(3)),
        lambda: torch.poisson(torch.full([3], 1e6)),
    ],
)
def test_a_module_draws_anew_in_each_run(draw):
    y = Calling(lambda _, x: x + draw())(static.data("x", [None, 3]))
    assert not run(y).equal(run(y))


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda _, x: x + torch.empty(3).normal_(), "same numbers"),
        (lambda self, x: setattr(self, "mean", torch.cat([self.mean, x[0]])), "another shape"),
    ],
)
def test_what_a_module_cannot_repeat_in_each_run_is_refused(forward, words):
    with pytest.raises(oarlock.OarlockError, match=words):
        Calling(forward)(static.data("x", [None, 3]))
