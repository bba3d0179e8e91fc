"""A rank computes while the ranks are compared, and changes nothing if they differ."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from twins import ZERO, Net, Twins

import oarlock.distributed as dist
from oarlock.base.errors import CollectiveMismatchError


def with_dropout(self, x):
    return self.second(F.dropout(self.first(x), 0.5))


def test_a_rank_starts_its_program_before_the_others_have_arrived(ranks, tmp_path):
    class Signal(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.tanh.default or func is torch.ops.aten.tanh.out:
                (tmp_path / "computing").touch()
            return func(*args, **kwargs or {})

    def on_each_rank():
        twins, batch = Twins(), torch.randn(7, 6)
        for _ in range(2):  # the replicas are compared at these
            twins.train(batch)
        if dist.get_rank() == 0:
            with Signal():
                return twins.step(batch)
        deadline = time.monotonic() + 60
        while not (tmp_path / "computing").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return twins.step(batch)

    assert_close(*ranks(2, "gloo").run(on_each_rank))


@pytest.mark.parametrize("settings", [{}, ZERO[3]])
def test_ranks_that_differ_raise_change_nothing_and_go_on(ranks, settings):
    def on_each_rank():
        twins, batch, is_odd = Twins(**settings), torch.randn(7, 6), dist.get_rank() == 1
        twins.train(batch)
        with pytest.raises(CollectiveMismatchError, match="batch on rank 1"):
            twins.step(batch + is_odd)
        with pytest.raises(CollectiveMismatchError, match="batch on rank 1"):
            twins.step(batch[is_odd:])
        twins.optimizer.param_groups[0]["lr"] += is_odd
        with pytest.raises(CollectiveMismatchError, match="settings on rank 1"):
            twins.step(batch)
        twins.optimizer.param_groups[0]["lr"] = 0.1
        twins.train(batch)
        twins.assert_same_state()

    ranks(3, "gloo").run(on_each_rank)


def test_a_rank_that_must_capture_again_takes_the_others_along(ranks):
    def on_each_rank():
        twins, batch = Twins(), torch.randn(7, 6)
        twins.train(batch)
        if dist.get_rank() == 1:
            twins.step._runner.programs.clear()
        twins.train(batch), twins.train(batch)
        twins.assert_same_state()

    ranks(3, "gloo").run(on_each_rank)


def test_a_rank_that_ran_ahead_with_another_seed_starts_again(ranks):
    def on_each_rank():
        losses = []
        for parts in (False, True):
            twins, batch = Twins(lambda: Net(with_dropout)), torch.randn(7, 6)
            twins.step(batch), twins.step(batch)
            torch.manual_seed(dist.get_rank() * parts)
            losses.append([twins.step(batch), twins.step(batch)])
        assert_close(*losses, rtol=0, atol=0)

    ranks(3, "gloo").run(on_each_rank)
