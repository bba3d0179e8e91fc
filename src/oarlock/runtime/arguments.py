"""`to_static` and `prepare` check their model and their strategy alike."""

import warnings

from torch import nn

from oarlock.base.errors import ArgumentError, ArgumentTypeError
from oarlock.checkpoint.state import live
from oarlock.parallel.data_parallel.wrapper import Wrapper
from oarlock.planner.strategy import Strategy


def checked_model(layer: nn.Module) -> nn.Module:
    is_wrapped = isinstance(layer, Wrapper | nn.parallel.DistributedDataParallel)
    if is_wrapped or not isinstance(layer, nn.Module):
        raise ArgumentTypeError(
            f"Expected an unwrapped torch.nn.Module, not a {type(layer).__name__}."
        )
    if lazy := [name for name, each in layer.named_parameters() if nn.parameter.is_lazy(each)]:
        raise ArgumentError(f"{lazy[0]} has no shape yet. Run the model once before it is sharded.")
    return live.unwrapped(layer)


def checked_strategy(strategy: Strategy | None) -> Strategy:
    if not isinstance(strategy, Strategy | None):
        raise ArgumentTypeError(f"strategy must be a Strategy, not a {type(strategy).__name__}.")
    strategy = Strategy() if strategy is None else strategy.model_copy(deep=True)
    for name in strategy.unheeded():
        warnings.warn(
            f'Strategy.{name} has settings, but does nothing without "enable".', stacklevel=4
        )
    return strategy
