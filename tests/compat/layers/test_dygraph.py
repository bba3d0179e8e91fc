"""Eager layers and optimizers, against the same in a program."""

from pathlib import Path

import pytest
import torch
from building import floats, started

import oarlock
import oarlock.fluid as fluid
from oarlock.fluid import dygraph, layers


class Net(dygraph.Layer):
    def __init__(self):
        super().__init__()
        self.image = dygraph.Sequential(
            dygraph.Conv2D(2, 4, 3, padding=1, act="tanh"),
            ("norm", dygraph.BatchNorm(4)),
            dygraph.Conv2DTranspose(4, 4, 2),
            dygraph.GroupNorm(4, 2),
            dygraph.PRelu("channel", 4),
            dygraph.InstanceNorm(4),
            dygraph.Pool2D(2, "avg", 2),
            dygraph.Flatten(),
        )
        self.norm, self.head = dygraph.LayerNorm(36), dygraph.Linear(36, 6)
        self.gru, self.pair = dygraph.GRUUnit(6), dygraph.BilinearTensorProduct(2, 2, 1)
        self.gain = self.create_parameter([1], default_initializer=fluid.initializer.Constant(2))

    def forward(self, x):
        gates = self.head(self.norm(self.image(x)))
        state = self.gru(gates, gates[:, :2])[0]
        return layers.mean(layers.square(self.pair(state, state) * self.gain - 1))


def optimizer_for(model):
    clip = fluid.clip.GradientClipByGlobalNorm(0.5)
    rate = layers.piecewise_decay([2], [0.01, 0.003])
    return fluid.optimizer.Adam(
        rate, epsilon=1e-3, parameter_list=model.parameters(), grad_clip=clip
    )


def train(model, optimizer, steps):
    for step in steps:
        (loss := model(dygraph.to_variable(floats(3, 2, 5, 5, seed=step)))).backward()
        optimizer.minimize(loss)
        model.clear_gradients()


def test_eager_training_resumes_from_its_files_and_matches_a_program(tmp_path):
    recorded = Net()
    with dygraph.guard():
        (first := Net()).set_dict(recorded.state_dict())
        train(first, optimizer := optimizer_for(first), range(2))
        for each in (first, optimizer):
            fluid.save_dygraph(each.state_dict(), tmp_path / "net")
        optimizer = optimizer_for(resumed := Net())
        for each, state in zip(
            (resumed, optimizer), fluid.load_dygraph(tmp_path / "net"), strict=True
        ):
            each.set_dict(state)
        train(resumed, optimizer, range(2, 4))
    optimizer_for(recorded).minimize(recorded(fluid.data("x", [None, 2, 5, 5])))
    exe = started()
    for step in range(4):
        exe.run(feed={"x": floats(3, 2, 5, 5, seed=step)})
    torch.testing.assert_close(recorded.state_dict(), resumed.state_dict())
    assert resumed.state_dict()["head.weight"].shape == (36, 6)
    assert {"image.norm._mean", "image.norm._variance"} < resumed.state_dict().keys()


def test_dropout_follows_eval():
    with dygraph.guard():
        (model := dygraph.Sequential(dygraph.Dropout(0.25))).eval()
        results = model(ones := torch.ones(99)), layers.dropout(ones, 0.25)
        model.train()
        assert [set(each.tolist()) for each in (*results, model(ones))] == [{0.75}, {0.75}, {0, 1}]


def test_a_misspelt_argument_and_missing_parameters_are_explained():
    with pytest.raises(ValueError, match="Did you mean 'regularization'"):
        fluid.optimizer.SGD(0.1, regularisation=0.1)
    with dygraph.guard(), pytest.raises(ValueError, match="needs parameter_list"):
        fluid.optimizer.SGD(0.1).step()


def test_what_paddle_saved_of_a_layer_loads_as_it_is(paddle_twin):
    file = Path(__file__).parents[2] / "checkpoint/written-by-paddle/2.6.2/model.pdparams"
    oarlock.load_paddle_weights(twin := paddle_twin().eval(), file)
    (saved, optimizers), x = fluid.load_dygraph(file), torch.randn(2, 3, 4)
    for prefix, layer in {
        "square": dygraph.Linear(4, 4),
        "image.1": dygraph.BatchNorm(3, is_test=True),
    }.items():
        layer.set_dict(
            {k.removeprefix(f"{prefix}."): v for k, v in saved.items() if k.startswith(prefix)}
        )
        torch.testing.assert_close(layer(x), twin.get_submodule(prefix)(x))
    assert optimizers is None
