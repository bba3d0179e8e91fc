"""Paddle's half of the exchange, which runs in Paddle's own environment: `COMMAND... FOLDER`."""

import sys
from pathlib import Path

import paddle
import paddle.distributed as dist
from paddle import nn


class Model(nn.Layer):
    """The `paddle_twin` fixture is its PyTorch counterpart."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv1D(2, 3, 1), nn.BatchNorm1D(3), nn.PReLU(3), nn.InstanceNorm1D(3)
        )
        self.square = nn.Linear(4, 4)
        self.attention = nn.MultiHeadAttention(4, 2)
        self.lstm = nn.LSTM(4, 2)

    def forward(self, x):
        return self.lstm(self.attention(self.square(self.image(x))))[0]


def write_model(folder):
    paddle.seed(0)
    model, x = Model(), paddle.randn([2, 2, 4])
    for each in model.state_dict().values():
        each.set_value(paddle.rand(each.shape) - 0.5 * (not each.stop_gradient))
    model.eval()
    paddle.save(model.state_dict(), str(folder / "model.pdparams"))
    paddle.save({"input": x, "output": model(x)}, str(folder / "case.pdtensor"))


def write_folder(folder):
    dist.init_parallel_env()
    mesh, rows = dist.ProcessMesh([0, 1], ["x"]), paddle.arange(24, dtype="float32").reshape([4, 6])
    state = {"rows": dist.shard_tensor(rows, mesh, [dist.Shard(0)]), "whole": paddle.arange(3)}
    dist.save_state_dict(state, str(folder / "folder"))


def echo(folder):
    """Reads each of our files, and writes what it got."""

    def check(tree):
        assert type(tree).__module__ != "numpy", "a tensor has come as an array"
        if isinstance(tree, dict | list | tuple):
            for each in tree.values() if isinstance(tree, dict) else tree:
                check(each)

    for path in list(folder.glob("*.ours")):
        check(loaded := paddle.load(str(path)))
        paddle.save(loaded, str(path.with_suffix(".theirs")), protocol=int(path.stem[-1]))
    layer = nn.Linear(2, 3)
    assert layer.set_state_dict(paddle.load(str(folder / "linear-4.ours"))) == ([], [])
    assert layer(paddle.ones([2])).tolist() == [3, 5, 7]


if __name__ == "__main__":
    for command in sys.argv[1:-1]:
        globals()[command](Path(sys.argv[-1]))
