"""A GPU's steps are timed by events in its stream, which the host reads once they have passed."""

from unittest import mock

import pytest
import torch
from torch import nn

import oarlock.distributed as dist


def test_the_figures_are_those_of_the_latest_step_that_the_gpu_has_finished(gpu_ranks):
    def on_each_rank():
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 6)), torch.randn(7, 6)
        step = dist.to_static(model, None, torch.mean, torch.optim.AdamW(model.parameters()))
        step(x)
        torch.cuda.synchronize()
        assert step.stats["step"] == 1
        with mock.patch.object(torch.cuda.Event, "query", return_value=False):
            step(x)
            step(x[:5])
            assert step.stats["step"] == 1
        torch.cuda.synchronize()
        stats = step.stats
        assert stats["step"] == 3
        assert stats["samples_per_second"] * stats["step_seconds"] == pytest.approx(5)
        assert 0 < stats["waiting_seconds"] < stats["step_seconds"] or dist.get_world_size() == 1
        assert 0 < stats["utilisation"] < 1
        assert stats["peak_bytes"] == torch.cuda.max_memory_allocated()

    gpu_ranks.run(on_each_rank)
