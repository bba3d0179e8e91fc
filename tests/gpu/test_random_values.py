"""A GPU draws the values that a CPU draws, and the host does not wait for it."""

import contextlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import oarlock.distributed as dist
from oarlock.runtime.plain_draws import drawing_as_a_step


def draws(x):
    noise = torch.randn_like(x), torch.rand_like(x, dtype=torch.float64), torch.randint_like(x, 99)
    return (
        F.dropout(x, 0.3),
        F.dropout1d(x),
        torch.bernoulli(x / 2),
        F.rrelu(-x, training=True),
        *noise,
    )


@contextlib.contextmanager
def never_waiting():
    if "EMULATED_GPUS" in os.environ:
        from emulated_cuda import trace

        with trace.tracing() as events:
            yield
        assert not [each for each in events if isinstance(each, trace.Synchronization)]
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("shape", [(3, 5), (4, 8)])
def test_the_values_are_a_cpus(device, shape):
    with drawing_as_a_step(2**61 + 7, torch.device("cpu")):
        expected = draws(torch.ones(shape))
    ones = torch.ones(shape, device=device)
    with drawing_as_a_step(2**61 + 7, device):
        draws(ones)  # Compiling may wait.
    with drawing_as_a_step(2**61 + 7, device), never_waiting():
        got = draws(ones)
    assert_close(got, expected, check_device=False)


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_sharded_step_has_the_masks_of_the_unsharded_one(gpu_ranks, full_graph):
    def on_each_rank():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        strategy = dist.Strategy({"full_graph": full_graph})
        dist.to_static(model, None, torch.sum, optimizer, strategy).verify(torch.randn(7, 6))

    gpu_ranks.run(on_each_rank)
