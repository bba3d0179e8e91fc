"""This module finds the models in a `LightningModule`.

A `training_step` logs, which no captured program can do. So `prepare` gets the modules that it
calls. The choice decides only the speed: any other call works too, operator by operator.
"""

import inspect
from collections.abc import Iterator
from types import CodeType

from lightning.pytorch import LightningModule
from torch import nn
from torchmetrics import Metric


def called_modules(module: nn.Module) -> list[nn.Module]:
    """Return the module if its step reaches all weights by calling it, and otherwise its parts."""
    found = dict.fromkeys(_called(module))
    inner = {each for outer in found for each in outer.modules() if each is not outer}
    return [each for each in found if each not in inner and not _shares_weights(each, module)]


def _called(module: nn.Module) -> Iterator[nn.Module]:
    if not _has_weights(module):
        return
    parts = {name: each for name, each in module.named_children() if _has_weights(each)}
    is_callable = type(module).forward not in (nn.Module.forward, LightningModule.forward)
    if is_callable and _names_in_step(type(module)).isdisjoint({"forward", *parts}):
        yield module
    else:
        for each in parts.values():
            yield from _called(each)


def _has_weights(module: nn.Module) -> bool:
    return not isinstance(module, Metric) and next(module.parameters(), None) is not None


def _shares_weights(part: nn.Module, module: nn.Module) -> bool:
    """Sharding would replace such a weight in the part alone, and the module would list both."""
    outside = {*module.modules()} - {*part.modules()}
    return not {*part.parameters()}.isdisjoint(x for y in outside for x in y.parameters(False))


def _names_in_step(kind: type) -> set[str]:
    """Return the names that `training_step` uses, itself or through the class's own methods."""
    names, methods = set[str](), ["training_step"]
    for method in methods:
        for base in kind.__mro__:
            if inspect.isfunction(function := vars(base).get(method)):
                new = {*_names_in(inspect.unwrap(function).__code__)} - names
                names |= new
                methods += [each for each in new if not hasattr(LightningModule, each)]
    return names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)
