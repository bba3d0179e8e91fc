"""A `LightningModule` logs without asking its strategy. So a run overrides that method."""

import functools
from typing import Any

from lightning.pytorch import LightningModule

from oarlock.integrations.lightning.values import whole


def log(module: LightningModule, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    """Log a plain tensor, which one rank alone can read."""
    type(module).log(module, name, whole(value), *args, **kwargs)


def install(module: LightningModule) -> None:
    vars(module)["log"] = functools.partial(log, module)


def remove(module: LightningModule) -> None:
    vars(module).pop("log", None)
