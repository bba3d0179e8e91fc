"""Gradients, also through branches and loops."""

import pytest
import torch
from building import floats, started, state

import oarlock.fluid as fluid
from oarlock.compat.graph.appending import KERNELS
from oarlock.compat.graph.sequences import Sequences
from oarlock.fluid import layers
from oarlock.graph.kernels import onednn


@pytest.fixture
def x():
    x = fluid.data("x", [None])
    x.stop_gradient = False
    return x


def at(value, *fetches, **more):
    return [
        each.tolist() for each in started().run(feed={"x": [value], **more}, fetch_list=fetches)
    ]


def test_first_and_second_derivatives_and_seeds(x):
    cube = (square := x * x) * x
    first, of_square = fluid.gradients(cube, [x, square])
    (second,), (seeded,) = fluid.gradients(first, x), fluid.gradients([cube], [x], [x * 5])
    assert at(2.0, first, of_square, second, seeded) == [[12], [2], [12], [120]]
    assert (first.name, fluid.gradients(cube, fluid.data("other", [1]))) == ("x@GRAD", [None])


@pytest.mark.parametrize("how", ["stop_gradient", "no_grad_set", "error_clip"])
def test_a_gradient_is_stopped_at_a_variable(x, how):
    y = (square := x * x) * x
    square.stop_gradient = how == "stop_gradient"
    square.error_clip = fluid.clip.ErrorClipByValue(0) if how == "error_clip" else None
    assert at(
        2.0, *fluid.gradients(y, x, no_grad_set={square.name} if how == "no_grad_set" else None)
    ) == [[4]]


def test_only_reached_and_chosen_parameters_get_gradients():
    x = fluid.data("x", [None, 2])
    frozen, _unused = layers.fc(x, 2, name="frozen"), layers.fc(x, 2)
    frozen.stop_gradient = True
    loss = layers.mean(layers.fc(frozen, 1, name="head"))
    pairs = fluid.append_backward(loss, no_grad_set={"head.b_0"})
    assert [(p.name, g.name, g.shape) for p, g in pairs] == [("head.w_0", "head.w_0@GRAD", (2, 1))]


def test_two_optimizers_each_train_their_own():
    hidden = layers.fc(fluid.data("x", [None, 2]), 2, name="first", bias_attr=False)
    loss = layers.mean(layers.fc(hidden, 1, name="second", bias_attr=False))
    for name, rate in (("first.w_0", 0.1), ("second.w_0", 0.0)):
        fluid.optimizer.SGD(rate).minimize(loss * 1, parameter_list=[name])
    exe, before = started(), state()
    exe.run(feed={"x": floats(3, 2)})
    assert [name for name, each in state().items() if (each != before[name]).any()] == ["first.w_0"]


def test_gradients_follow_the_branch_taken(x):
    y, label = layers.cond(x > 0, lambda: (x * x, 1), lambda: (layers.sqrt(-x), 2))
    fetches = y, label, *fluid.gradients(y, x)
    assert (at(3.0, *fetches), at(-4.0, *fetches)) == ([[9], 1, [6]], [[2], 2, [-0.25]])
    assert fluid.default_main_program().num_blocks == 3


def test_a_loop_runs_as_often_as_the_data_says_and_may_hold_a_branch(x):
    def body(value, count):
        return layers.cond(count < 1, lambda: value * x, lambda: value * 2), layers.increment(count)

    value, count = layers.while_loop(lambda v, _: v < 50, body, [x, layers.zeros([1], "int64")])
    fetches = value, count, *fluid.gradients(value, x)
    assert (at(3.0, *fetches), at(60.0, *fetches)) == ([[72], [4], [48]], [[60], [0], [1]])


def test_case_and_switch_case(x):
    index, times = fluid.data("index", [1], "int32"), lambda factor: lambda: x * factor
    first = layers.case([(x > 5, times(1)), (x > 0, times(2)), (x > 9, times(3))])
    switched = layers.switch_case(index, {4: times(40), 1: times(10)})
    listed = layers.switch_case(index, [times(100), times(200)], default=times(0))
    (slope,) = fluid.gradients(first + switched + listed, x)
    assert [at(x, slope, index=[i]) for x, i in ((6.0, 1), (1.0, 0), (-1.0, 4))] == [
        [[211]],
        [[142]],
        [[43]],
    ]


def test_branches_and_loops_may_write_to_outer_variables(x):
    total = layers.create_global_var([1], 0, "float32", persistable=True)

    def add():
        layers.assign(total + x, total)

    layers.cond(x > 0, add)
    layers.while_loop(lambda i: i < 2, lambda i: add() or i + 1, [layers.zeros([1], "int64")])
    exe = started()
    assert [exe.run(feed={"x": [each]}, fetch_list=[total])[0].item() for each in (1.0, -1.0)] == [
        3,
        1,
    ]


def test_a_layer_in_a_branch_trains_only_when_taken_and_is_cloned_for_a_test():
    x, pred = fluid.data("x", [None, 2]), fluid.data("pred", [1], "bool")
    y = layers.cond(pred, lambda: layers.dropout(layers.fc(x, 2), 1.0) + layers.fc(x, 2), lambda: x)
    test = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.SGD(1.0).minimize(layers.mean(y))
    exe, feed = started(), {"x": floats(3, 2)}
    for taken, bias in ((False, 0), (True, -0.5)):
        exe.run(feed=feed | {"pred": [taken]})
        assert state()["fc_1.b_0"].tolist() == pytest.approx([bias] * 2)
    assert [op.attr("is_test") for op in test.block(1).ops if op.type == "dropout"] == [True]


def test_branches_that_differ_are_refused(x):
    with pytest.raises(ValueError, match="same structure"):
        layers.cond(x > 0, lambda: (x, x), lambda: x)
    with pytest.raises(ValueError, match="Cast one"):
        layers.cond(x > 0, lambda: x, lambda: x.astype("int64"))
    leaked = []
    layers.cond(x > 0, lambda: leaked.append(x * 2))
    with pytest.raises(ValueError, match="a branch or a loop that has ended"):
        layers.relu(leaked[0])


def test_the_lstms_own_backward_matches_finite_differences():
    lod = Sequences([[0, 2, 2, 6, 7]], torch.device("cpu"))
    shapes = (7, 8), (2, 8), (1, 14), (4, 2), (4, 2)
    tensors = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    assert torch.autograd.gradcheck(
        lambda x, *rest: (*KERNELS["lstm"](x, lod, *rest, True),), tensors
    )


def test_no_grad_counts_while_building_and_not_while_running(x):
    with torch.no_grad():
        square = x * x
    (slope,) = fluid.gradients(square * x, x)
    with torch.no_grad():
        assert at(2.0, slope) == [[4]]


def test_a_loop_variable_may_grow(x):
    def grow(i, row):
        return i + 1, layers.concat([row, x / row.shape[0]])

    _, row = layers.while_loop(
        lambda i, _: i < 3, grow, [layers.zeros([1], "int64"), layers.zeros([1], "float32")]
    )
    assert at(6.0, row) == [[0, 6, 3, 2]]


def test_a_clone_for_a_test_keeps_a_gradient_penalty(x):
    weight = layers.create_parameter(
        [1], "float32", default_initializer=fluid.initializer.Constant(3)
    )
    loss = layers.mean(layers.square(*fluid.gradients(x * weight, x)))
    fluid.optimizer.SGD(0.5).minimize(loss)
    test, exe = fluid.default_main_program().clone(for_test=True), started()
    assert [exe.run(each, {"x": [1.0]}, [loss])[0] for each in (test, test, None, test)] == [
        9,
        9,
        9,
        0,
    ]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_large_layer_has_the_same_gradients_through_onednn(monkeypatch):
    monkeypatch.setattr(onednn, "_is_mkl_held_back", lambda: True)
    x = fluid.data("x", [None, 300])
    pairs = fluid.append_backward(layers.reduce_sum(layers.fc(x, 200, act="tanh")))
    exe, feed = started(), floats(100, 300)
    with torch.profiler.profile() as profile:
        gradients = exe.run(feed={"x": feed}, fetch_list=[each for _, each in pairs])
    assert "mkldnn::_linear_pointwise" in {each.name for each in profile.events()}
    weight, bias = (torch.tensor(state()[each.name], requires_grad=True) for each, _ in pairs)
    expected = torch.autograd.grad(
        (torch.tensor(feed) @ weight + bias).tanh().sum(), [weight, bias]
    )
    torch.testing.assert_close([*map(torch.tensor, gradients)], expected, rtol=1e-4, atol=1e-4)
