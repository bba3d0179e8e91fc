"""A hook of the script's puts the step on a slower path, and oarlock's own hooks must not."""

from unittest import mock

import torch
from torch import nn
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
)

from oarlock.parallel.rng.loop_draws import LoopDraws
from oarlock.parallel.update.step import is_observed


@mock.patch.dict(_global_optimizer_pre_hooks, clear=True)
@mock.patch.dict(_global_optimizer_post_hooks, clear=True)
def test_only_the_scripts_global_hooks_observe_a_step():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    (draws := LoopDraws()).add_model(model, position=0)
    draws.stop()
    assert _global_optimizer_post_hooks
    assert not is_observed(optimizer)
    register_optimizer_step_post_hook(lambda *_: None)
    assert is_observed(optimizer)
