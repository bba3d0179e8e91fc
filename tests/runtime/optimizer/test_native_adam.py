"""The C core's Adam computes PyTorch's update, and rounds its copy as PyTorch does."""

import pytest
import torch
from torch.testing import assert_close

from oarlock.runtime.optimizer.native_adam import try_step

SETTINGS = [
    {},
    {"weight_decay": 0.3, "maximize": True, "betas": (0.0, 0.5)},
    {"weight_decay": 0.3, "decoupled_weight_decay": True, "lr": torch.tensor(0.1), "eps": 0.1},
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("settings", SETTINGS)
def test_it_equals_pytorch(settings, dtype):
    torch.manual_seed(0)
    ours = torch.randn(3 * 2**16 + 5)
    theirs, copy, threads = (
        ours.clone(),
        torch.empty_like(ours, dtype=dtype),
        torch.get_num_threads(),
    )
    own, reference = (torch.optim.Adam([x], **{"lr": 0.01} | settings) for x in (ours, theirs))
    ours.grad = theirs.grad = torch.randn_like(ours)
    assert not try_step(ours, own.state[ours], own.param_groups[0], copy, 1)
    own.step(), reference.step()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad / 4
            assert try_step(ours, own.state[ours], own.param_groups[0], copy, 1 / 4)
            reference.step()
    finally:
        torch.set_num_threads(threads)
    assert_close((ours, own.state[ours]), (theirs, reference.state[theirs]), rtol=1e-5, atol=1e-6)
    assert torch.equal(copy, ours.to(dtype))


def test_it_leaves_to_pytorch_what_it_cannot_do():
    for weight, amsgrad in [(torch.ones(2, 3), True), (torch.ones(2, 3).T, False)]:
        weight.grad, optimizer = (
            torch.ones_like(weight),
            torch.optim.Adam([weight], amsgrad=amsgrad),
        )
        optimizer.step()
        state, group = optimizer.state[weight], optimizer.param_groups[0]
        assert not try_step(weight, state, group, weight.bfloat16(), 1)
        assert state["step"] == 1
