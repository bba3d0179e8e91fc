"""A `LightningModule` calls these methods without asking its strategy. So a run overrides them."""

import functools
from typing import Any

from lightning.pytorch import LightningModule

from oarlock.integrations.lightning.metrics import adopt_metrics
from oarlock.integrations.lightning.values import whole
from oarlock.tensor.replaced import current


def log(module: LightningModule, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    """Log a plain tensor, which one rank alone can read."""
    adopt_metrics()
    type(module).log(module, name, whole(value), *args, **kwargs)


def untoggle_optimizer(module: LightningModule, optimizer: Any) -> None:
    """Also unfreeze the parameters that a first call has replaced by sharded ones meanwhile."""
    toggled: dict[Any, bool] = module._param_requires_grad_state
    toggled.update({current(each): was_trained for each, was_trained in toggled.items()})
    type(module).untoggle_optimizer(module, optimizer)


_METHODS = (log, untoggle_optimizer)


def install(module: LightningModule) -> None:
    vars(module).update({each.__name__: functools.partial(each, module) for each in _METHODS})


def remove(module: LightningModule) -> None:
    for each in _METHODS:
        vars(module).pop(each.__name__, None)
