"""A free size computes as the real one in each run, or its use is refused."""

import copy
import math

import numpy as np
import pytest
import torch
from building import ROWS, run

import oarlock
from oarlock import static

TABLE = torch.arange(300.0).reshape(100, 3)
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
        with pytest.raises(oarlock.OarlockError, match=r"test_free_size.py:\d+.* 1 == 1"):
            run(y, ROWS[:1], program)


def test_a_size_is_checked_although_the_fetch_does_not_read_its_variable(tmp_path):
    x, label = static.data("x", [None, 3]), static.data("label", [None, 1])
    earlier, exe = x + 1, static.Executor()
    y = x * 2 if label.shape[0] > 1 else x + 0
    assert run(earlier).equal(ROWS + 1)
    with pytest.raises(oarlock.OarlockError, match="Feed label too"):
        run(y)
    with pytest.raises(oarlock.OarlockError, match="Feed label too"):
        static.save_inference_model(tmp_path / "model", [x], [y], exe)
    static.save_inference_model(tmp_path / "model", [x, label], [y], exe)
    for program in (None, static.load_inference_model(tmp_path / "model", exe)[0]):
        assert (
            exe.run(program, {"x": ROWS, "label": ROWS[:, :1]}, [y])[0] == 2 * ROWS.numpy()
        ).all()
        with pytest.raises(oarlock.OarlockError, match="1 > 1"):
            exe.run(program, {"x": ROWS, "label": ROWS[:1, :1]}, [y])
