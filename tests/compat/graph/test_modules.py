"""Each run repeats what a module draws at random and what it assigns to its buffers."""

import pytest
import torch
from building import ROWS, run

import oarlock
from oarlock import static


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
