"""Building a program, and looking at it."""

import numpy as np
import pytest
import torch
from building import floats, started, state
from torch import nn

import oarlock
import oarlock.fluid as fluid
from oarlock import static
from oarlock.fluid import layers


def test_layers_append_operators_and_parameters_under_paddles_names():
    x = layers.data("x", [13])
    y = layers.fc(layers.fc(x, 4, act="relu"), 1, name="my")
    main, startup = fluid.default_main_program(), fluid.default_startup_program()
    assert (x.shape, y.shape, y.dtype, y.name) == ((-1, 13), (-1, 1), torch.float32, "my.tmp_0")
    shapes = {"fc_0.w_0": (13, 4), "fc_0.b_0": (4,), "my.w_0": (4, 1), "my.b_0": (1,)}
    assert {each.name: each.shape for each in main.all_parameters()} == shapes
    first, *_ = ops = main.global_block().ops
    assert [each.type for each in ops] == ["fc", "relu", "fc"]
    assert first.input_arg_names == ["x", "fc_0.w_0", "fc_0.b_0"]
    assert (first.output_arg_names, first.attr("num_flatten_dims")) == (["fc_0.tmp_0"], 1)
    assert [each.output_arg_names[0] for each in startup.global_block().ops] == list(shapes)
    assert "fc_0.tmp_1 = relu(x=fc_0.tmp_0)" in str(main)


def test_python_cannot_read_a_variable():
    x = fluid.data("x", [None])
    for read in (lambda: bool(x.sum() > 0), lambda: x.numpy(), lambda: list(x)):
        with pytest.raises(TypeError, match="has no value until its program runs"):
            read()


def test_data_belongs_to_static_mode_and_a_guard_leaves_it_for_a_while():
    with fluid.dygraph.guard(), pytest.raises(AssertionError, match="enable_static"):
        static.data("x", [1])
    assert not oarlock.in_dynamic_mode()


def test_mistakes_show_when_the_layer_is_called():
    x = fluid.data("x", [None, 3])
    with pytest.raises(
        ValueError, match=r"matmul cannot take x: float32\[-1, 3\], y: float32\[4, 2\]"
    ):
        layers.matmul(x, fluid.data("y", [4, 2]))
    with pytest.raises(ValueError, match="Did you mean 'relu'"):
        layers.fc(x, 2, act="rellu")
    layers.fc(x, 2, param_attr="shared")
    with pytest.raises(ValueError, match="There is already shared"):
        layers.fc(x, 5, param_attr="shared")
    with fluid.program_guard(fluid.Program()), pytest.raises(ValueError, match="another program"):
        layers.relu(x)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: 1 - 2 / (x.abs() + 1), (-1, 6)),
        (lambda x: torch.cat([x, x[:, ::2] ** 2], 1)[1:, None], (-1, 1, 9)),
        (lambda x: x.view(x.size(0), -1, 2).max(1).values, (-1, 2)),
        (lambda x: x.reshape(x.shape[0] * 2, 3) / x.shape[0], (-1, 3)),
        (lambda x: x[x > 0], (-1,)),
        (lambda x: x.mT.type(torch.float64)[:, -x.size(0) // 2 :] * x.size(0) ** -2, (6, -1)),
        (lambda x: x.reshape(-1, 14), (-1, 14)),
        (lambda x: x + torch.arange(7.0)[:, None], (7, 6)),
        (lambda x: torch.einsum("bi,bj->ij", x, x).T, (6, 6)),
    ],
)
def test_torch_functions_take_variables_with_free_axes(function, shape):
    y, values = function(fluid.data("x", [None, 6])), floats(7, 6)
    assert y.shape == shape
    (result,) = started().run(feed={"x": values}, fetch_list=[y])
    torch.testing.assert_close(result, function(torch.from_numpy(values)).numpy())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.norm = nn.Parameter(torch.randn(1, 1, 4)), nn.BatchNorm1d(6)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.lstm, self.relu = nn.LSTM(4, 3, batch_first=True), nn.ReLU(inplace=True)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)
        x[:, 1] = 0.5
        return self.lstm(self.relu(self.norm(self.block(x))))[0] @ self.lstm.weight_hh_l0.T


def test_a_torch_module_trains_in_a_program_as_it_does_eagerly():
    model, twin = Model(), Model()
    twin.load_state_dict(model.state_dict())
    loss = model(fluid.data("x", [None, 5, 4])).square().mean()
    test = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.SGD(0.5).minimize(loss)
    exe, optimizer = started(), torch.optim.SGD(twin.parameters(), 0.5)
    for rows in (3, 8):
        exe.run(feed={"x": (x := floats(rows, 5, 4))})
        optimizer.zero_grad()
        twin(torch.from_numpy(x)).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(dict(model.named_parameters()), dict(twin.named_parameters()))
    expected = twin.eval()(torch.from_numpy(x)).square().mean().item()
    assert exe.run(test, {"x": x}, [loss])[0] == pytest.approx(expected)


def test_a_tensor_computed_from_parameters_is_not_frozen_in_silence():
    with pytest.raises(ValueError, match="would not train"):
        fluid.data("x", [None, 2]) @ nn.Linear(2, 2).weight.T


@pytest.mark.parametrize("before_minimize", [True, False])
def test_a_clone_for_a_test_neither_trains_nor_drops_out(before_minimize):
    out = layers.dropout(
        hidden := layers.batch_norm(layers.fc(fluid.data("x", [None, 3]), 50)), 0.25
    )
    main = fluid.default_main_program()
    early = main.clone(for_test=True)
    fluid.optimizer.Adam(layers.noam_decay(4, 2)).minimize(layers.mean(out))
    test, exe, feed = (
        early if before_minimize else main.clone(for_test=True),
        started(),
        {"x": floats(9, 3)},
    )
    given, dropped = exe.run(main, feed, [hidden, out])
    assert set((dropped / given).round(5).flat) == {0, 1}
    before = state()
    given, scaled = exe.run(test, feed, [hidden, out])
    torch.testing.assert_close(scaled, given * 0.75)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert set(test.state_dict()) == {each.name for each in main.all_parameters()}


def test_programs_that_are_each_built_in_a_guard_share_their_weights(exe):
    def built():
        with fluid.program_guard(program := fluid.Program()), fluid.unique_name.guard("A"):
            return program, {"x": floats(2, 3)}, [layers.fc(fluid.data("x", [None, 3]), 2)]

    first, second = built(), built()
    assert first[0].all_parameters()[0].name == "AAfc_0.w_0"
    torch.testing.assert_close(started().run(*first), exe.run(*second))


@pytest.mark.parametrize(
    ("make", "deviation", "bound"),
    [
        (lambda x, i: layers.fc(x, 200), (2 / 500) ** 0.5, (6 / 500) ** 0.5),
        (lambda x, i: layers.conv2d(layers.reshape(x, [0, 12, 5, 5]), 99, 3), (2 / 108) ** 0.5, 9),
        (lambda x, i: layers.fc(x, 200, param_attr=i.MSRA()), (2 / 300) ** 0.5, (6 / 300) ** 0.5),
        (lambda x, i: layers.fc(x, 200, param_attr=i.TruncatedNormal(0, 2)), 1.759, 4),
    ],
)
def test_initial_values(make, deviation, bound):
    make(fluid.data("x", [None, 300]), fluid.initializer)
    started()
    weight, bias = state().values()
    assert (weight.std(), bias.any()) == (pytest.approx(deviation, rel=0.03), False)
    assert np.abs(weight).max() <= bound


def test_a_global_initializer_replaces_only_defaults():
    x, constant = fluid.data("x", [None, 1]), fluid.initializer.Constant
    fluid.set_global_initializer(constant(2), constant(3))
    layers.fc(x, 1, bias_attr=fluid.initializer.NumpyArrayInitializer(np.array([4])))
    layers.fc(x, 1, param_attr=constant(5))
    fluid.set_global_initializer(None)
    started()
    assert [each.item() for each in state().values()] == [2, 4, 5, 3]


def test_weight_norm_trains_as_pytorchs():
    """Paddle 2.6 can no longer build it."""
    attr, feed = fluid.WeightNormParamAttr(1, "w"), {"x": floats(4, 3)}
    out = layers.fc(fluid.data("x", [None, 3]), 2, param_attr=attr, bias_attr=False)
    gradients = [gradient for _, gradient in fluid.append_backward(layers.mean(layers.square(out)))]
    exe, twin = started(), nn.Linear(3, 2, bias=False)
    twin.weight.data = torch.from_numpy(state()["w_v"].T)
    nn.utils.parametrizations.weight_norm(twin)(
        torch.from_numpy(feed["x"])
    ).square().mean().backward()
    expected = [each.grad.T.numpy() for each in twin.parameters()]
    torch.testing.assert_close(exe.run(feed=feed, fetch_list=gradients), expected[::-1])


def test_a_modules_buffers_change_with_each_run():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.count = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.mean.data.mul_(0.5).add_(x.mean())
            self.count += 1
            return x * (self.count * 2)

    out, exe = (module := Average())(fluid.data("x", [None])), started()
    assert [exe.run(feed={"x": [1.0]}, fetch_list=[out])[0].item() for _ in range(3)] == [2, 4, 6]
    assert module.mean == 1.75
    with pytest.raises(ValueError, match="into a plain tensor"):
        torch.zeros(2)[0] = out.sum()


def test_a_clone_for_a_test_switches_off_pytorchs_dropouts():
    x = fluid.data("x", [None, 2, 5, 4])
    out = torch.dropout(nn.functional.scaled_dot_product_attention(x, x, x, None, 0.5), 0.5, True)
    test, values = fluid.default_main_program().clone(for_test=True), torch.randn(3, 2, 5, 4)
    expected = nn.functional.scaled_dot_product_attention(values, values, values)
    torch.testing.assert_close(started().run(test, {"x": values}, [out]), [expected.numpy()])


def test_nets():
    x, values = fluid.data("x", [None, 4, 6]), torch.randn(3, 4, 6)
    image = layers.unsqueeze(x, 1)
    group = fluid.nets.img_conv_group(
        image, [2, 5], 2, conv_with_batchnorm=[False, True], pool_stride=2
    )
    assert group.shape == (-1, 5, 2, 3)
    assert fluid.nets.scaled_dot_product_attention(x, x, x, num_heads=2).shape == x.shape
    fetches = fluid.nets.glu(x), fluid.nets.scaled_dot_product_attention(x, x, x)
    attended = nn.functional.scaled_dot_product_attention(values, values, values)
    expected = values[..., :3] * values[..., 3:].sigmoid(), attended
    results = started().run(feed={"x": values}, fetch_list=fetches)
    torch.testing.assert_close(results, [each.numpy() for each in expected])


def test_versions_places_and_generators(monkeypatch):
    fluid.require_version("1.6.0", "1.8")
    with pytest.raises(RuntimeError, match=r"needs Paddle 3\.0"):
        fluid.require_version("3.0")
    monkeypatch.setenv("CPU_NUM", "3")
    assert fluid.cpu_places() == [fluid.CPUPlace()] * 3
    first, second, other = (fluid.Generator().manual_seed(seed).random() for seed in (1, 1, 2))
    assert first == second != other
