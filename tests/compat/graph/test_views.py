"""Writes in place on variables give the values and gradients that they give on tensors."""

import pytest
import torch
from building import ROWS, run

import oarlock
from oarlock import static
from oarlock.fluid import layers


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
