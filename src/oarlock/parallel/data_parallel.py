"""`DataParallel`: every rank holds the whole model, and trains it on its own share of the batch."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.base.errors import (
    ArgumentError,
    ArgumentTypeError,
    CollectiveMismatchError,
    UsageError,
)
from oarlock.comm import world
from oarlock.comm.describe import describe_tensor
from oarlock.comm.group import Group
from oarlock.comm.objects import everyones
from oarlock.comm.staging import plain
from oarlock.comm.transport import Transport
from oarlock.parallel.reducer import Reducer

_MEBIBYTE = 2**20


class DataParallel(nn.Module):
    """Wraps a module so that `backward()` leaves each `.grad` averaged over the group.

    Wrapping copies the parameters and buffers of the group's first rank to the others. Buffers are
    not synchronised again. A tensor whose `no_sync` attribute is true is left alone throughout.
    In a job of one rank, and on a rank outside `group`, the wrapper only passes calls through.

    A `.grad` may be a view of a bucket that the next backward reuses: clone one to keep it.

    Args:
        layers: The module, already on its device.
        strategy: Deprecated in Paddle, and refused here.
        comm_buffer_size: The most MiB of gradients in one collective.
        last_comm_buffer_size: The same for the last one, which holds the first parameters.
        find_unused_parameters: Whether a backward may skip parameters. One that some ranks skip
            counts as zero there; one that all skip keeps its `.grad`. If False, that is an error.
        group: The ranks that hold copies; all by default.
    """

    def __init__(
        self,
        layers: nn.Module,
        strategy: None = None,
        comm_buffer_size: float = 25,
        last_comm_buffer_size: float = 1,
        find_unused_parameters: bool = False,
        group: Group | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(layers, nn.Module):
            raise ArgumentTypeError(f"DataParallel wraps a torch.nn.Module, not {layers!r}.")
        if strategy is not None:
            raise ArgumentError("strategy is deprecated. Choose the ranks with group= instead.")
        if not (comm_buffer_size > 0 and last_comm_buffer_size > 0):
            raise ArgumentError("comm_buffer_size and last_comm_buffer_size must be positive.")
        self._layers = layers
        self.training = layers.training
        self._group = group
        self._caps = (comm_buffer_size * _MEBIBYTE, last_comm_buffer_size * _MEBIBYTE)
        self._find_unused_parameters = find_unused_parameters
        self._syncs = True
        self._reducer: Reducer | None = None
        self.register_load_state_dict_pre_hook(_restore_prefix)
        if transport := self._transport():
            _copy_from_first_rank(layers, transport)
            self._reducer = Reducer(layers, transport, *self._caps, find_unused_parameters)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module."""
        if self._reducer is None and torch.is_grad_enabled() and (transport := self._transport()):
            # This is a copy, which is being trained in its own right.
            self._reducer = Reducer(
                self._layers, transport, *self._caps, self._find_unused_parameters
            )
        if self._reducer is None or not torch.is_grad_enabled():
            return self._layers(*args, **kwargs)
        self._reducer.before_forward(self._syncs)
        outputs = self._layers(*args, **kwargs)
        self._reducer.after_forward(outputs)
        return outputs

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of a forward run inside pile up locally. The next one outside averages all."""
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def state_dict(  # type: ignore[override]
        self,
        destination: dict[str, Any] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *,
        prefix: str = "",
        keep_vars: bool = False,
    ) -> dict[str, Any]:
        """The module's state under the module's own keys, so that it loads without the wrapper."""
        prefix += structured_name_prefix
        if include_sublayers:
            return self._layers.state_dict(
                destination=destination,  # type: ignore[arg-type]
                prefix=prefix,
                keep_vars=keep_vars,
            )
        state = {} if destination is None else destination
        whole = self._layers.state_dict(keep_vars=keep_vars)
        state.update({prefix + key: value for key, value in whole.items() if "." not in key})
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Loads state with the module's own keys, on this rank."""
        return self._layers.load_state_dict(state_dict, strict, assign)

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> Any:
        """Paddle's name for `load_state_dict`."""
        if not use_structured_name:
            raise ArgumentError("PyTorch's parameters have only structured names.")
        return self.load_state_dict(state_dict)

    set_dict = load_dict = set_state_dict

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Deprecated, and returns `loss`."""
        warnings.warn("scale_loss is not needed, and does nothing.", FutureWarning, stacklevel=2)
        return loss

    def apply_collective_grads(self) -> None:
        """Deprecated, and does nothing: `backward()` has averaged the gradients."""
        warnings.warn("apply_collective_grads is not needed.", FutureWarning, stacklevel=2)

    def __getattr__(self, name: str) -> Any:
        """The module's own attributes, such as `config` and `generate`, show through."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._layers, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_reducer": None}

    def _transport(self) -> Transport | None:
        if world.get_world_size(self._group) <= 1:
            return None
        return world.transport_of(self._group)


def _restore_prefix(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    """Lets a model that has a wrapper inside it load its own `state_dict`."""
    keys = [key for key in state if key.startswith(prefix)]
    state.update({f"{prefix}_layers.{key.removeprefix(prefix)}": state.pop(key) for key in keys})


def _copy_from_first_rank(module: nn.Module, transport: Transport) -> None:
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    tensors = {name: each for name, each in named if not getattr(each, "no_sync", False)}
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UsageError(f"{name} has no values yet. Materialise the model before wrapping it.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ArgumentError("The module has no trainable parameter, so it needs no DataParallel.")
    _check_same_model(tensors, transport)
    for tensor in tensors.values():
        transport.broadcast(plain(tensor), 0, sync=True)


def _check_same_model(tensors: dict[str, Tensor], transport: Transport) -> None:
    own = [
        f"{name}: {'trainable ' * each.requires_grad}{describe_tensor(each.dtype, each.shape)}"
        for name, each in tensors.items()
    ]
    first, *others = everyones(transport, own)
    for rank, other in zip(transport.ranks[1:], others, strict=True):
        for expected, found in itertools.zip_longest(first, other, fillvalue="nothing"):
            if expected != found:
                raise CollectiveMismatchError(
                    f"DataParallel needs the same model on every rank, but rank "
                    f"{transport.ranks[0]} has {expected} where rank {rank} has {found}."
                )
