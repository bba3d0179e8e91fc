"""This module defines `group_sharded_parallel` and the model that it returns."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentError, ArgumentTypeError, unknown_name
from oarlock.comm import world
from oarlock.comm.group import Group
from oarlock.comm.reduce_op import ReduceOp
from oarlock.comm.staging import plain
from oarlock.comm.transport import Transport
from oarlock.lazy.tensor import initialize
from oarlock.parallel import _torch
from oarlock.parallel.copies import copy_with
from oarlock.parallel.data_parallel import buckets
from oarlock.parallel.data_parallel.reducer import Reducer
from oarlock.parallel.data_parallel.wrapper import Wrapper, copy_from_first_rank
from oarlock.parallel.optimizer import ShardedOptimizer, check_optimizer
from oarlock.parallel.update.optimizers import parameters_of, steps_on_shards
from oarlock.parallel.update.replacement import replace_parameters
from oarlock.parallel.zero.gradients import GradientScatterer
from oarlock.parallel.zero.optimizer import ZeroOptimizer
from oarlock.parallel.zero.parameters import ParameterGatherer
from oarlock.parallel.zero.sharding import ZeroSharding, blocks, in_linear_layers, kept_whole
from oarlock.parallel.zero.tensor import ZeroTensor, as_zero_tensor
from oarlock.tensor._torch import hand_over_hooks, local_of
from oarlock.tensor.dtensors import device_mesh, laid_out, layout_of
from oarlock.tensor.gather import whole_value
from oarlock.tensor.move import transport_over
from oarlock.tensor.operators import register_dtensor_rules
from oarlock.tensor.replaced import Replaced, replace

_LEVELS = ("os", "os_g", "p_g_os")


class GroupSharded(Wrapper):
    """`group_sharded_parallel` returns this wrapper of the model."""

    def __init__(
        self,
        layers: nn.Module,
        transport: Transport,
        cap_bytes: int,
        scatterer: GradientScatterer | None,
        gatherer: ParameterGatherer | None,
    ) -> None:
        super().__init__(layers)
        self._ranks, self._cap_bytes = transport.ranks, cap_bytes
        self._sync, self._gatherer = scatterer, gatherer
        self._start(transport)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        # This is a copy that is now trained by itself.
        if not self._is_started and torch.is_grad_enabled():
            self._start(world.member_transport(world.group_of(self._ranks)))
        return super().forward(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load the state of the plain model or of any level. All ranks must call it."""
        if assign:
            raise ArgumentError(
                "assign=True would replace the parameters that the optimizer holds."
            )
        own, fitted = self._layers.state_dict(), dict(state_dict)
        for name, target in own.items():
            value = fitted.get(name)
            if (
                isinstance(value, Tensor)
                and isinstance(target, Tensor)
                and value.shape == target.shape
            ):
                value = value.to(target.device)
                distributed = isinstance(target, DTensor)
                fitted[name] = (
                    laid_out(value, layout_of(target)) if distributed else whole_value(value)
                )
        return super().load_state_dict(fitted, strict)

    @torch.no_grad()
    def get_all_parameters(self, convert2cpu: bool = False) -> list[Tensor]:
        """Return whole copies of the parameters, in their order. The model is not changed."""
        wholes = (whole_value(each.detach()) for each in self.parameters())
        return [each.to("cpu" if convert2cpu else each.device, copy=True) for each in wholes]

    def gather_model(self) -> nn.Module:
        """Return a whole, plain copy of the model on every rank. All ranks must call it."""
        model = copy_with(self._layers, lambda _, x: _whole_copy(x), shared=[self._gatherer])
        if self._gatherer is not None:
            self._gatherer.detach(model)
        return model

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        # The ranks' texts may end at different steps.
        return self._gatherer.serving(found) if name == "generate" and self._gatherer else found

    def __getstate__(self) -> dict[str, Any]:
        sync = self._sync if isinstance(self._sync, GradientScatterer) else None
        return {**super().__getstate__(), "_sync": sync, "_draws": None, "_is_started": False}

    def _start(self, transport: Transport) -> None:
        cap = self._cap_bytes
        sync = self._sync or Reducer(self._layers, transport, cap, cap, allow_unused=True)
        self._keep_in_sync(sync, transport)
        self._is_started = True


def group_sharded_parallel(
    model: nn.Module,
    optimizer: optim.Optimizer,
    level: str,
    scaler: GradScaler | None = None,
    group: Group | None = None,
    offload: bool = False,
    sync_buffers: bool = False,
    buffer_max_size: int = 2**23,
    segment_size: int = 2**20,
    sync_comm: bool = False,
    dp_group: Group | None = None,
    exclude_layer: Iterable[Any] | None = None,
    *,
    overlap_bytes: int = 2**32,
) -> tuple[GroupSharded, ShardedOptimizer, GradScaler | None]:
    """Set up ZeRO: data parallelism in which each rank keeps one shard of the training state.

    It returns the model, optimizer and scaler to use from now on. As with `DataParallel`, the
    first rank's parameters are copied to the others, and gradients are averaged.

    Args:
        level: What is sharded. `"os"`: optimizer state. `"os_g"`: gradients too. `"p_g_os"`:
            parameters too. Whatever is sharded is a distributed tensor.
        scaler: A `GradScaler`, which is made to notice an overflow on any rank.
        group: The ranks that share one copy; all by default.
        offload: Keep the optimizer's state, and run its step, on the CPU.
        sync_buffers: Copy the first rank's buffers too.
        buffer_max_size: The most elements that are gathered or reduced together.
        segment_size: At `p_g_os`, parameters of fewer elements stay whole.
        sync_comm: Make gathers and reductions block, as `overlap_bytes=0` does.
        dp_group: The ranks that hold this rank's shard in other copies.
        exclude_layer: At `p_g_os`, layers whose parameters stay whole, each given as a module, its
            `id`, a class or a class's name.
        overlap_bytes: The most memory that gathers and reductions may hold while they run behind
            computation.
    """
    if level not in _LEVELS:
        raise unknown_name("level", str(level), _LEVELS)
    _check_model_and_optimizer(model, optimizer)
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise ArgumentTypeError(f"scaler must be a torch.amp.GradScaler, not {scaler!r}.")
    if buffer_max_size < 1 or segment_size < 0:
        raise ArgumentError("buffer_max_size must be positive, and segment_size not negative.")
    if not isinstance(overlap_bytes, int) or overlap_bytes < 0:
        raise ArgumentError(f"overlap_bytes must be an int of at least 0, not {overlap_bytes!r}.")
    parameters = list(model.parameters())
    stay_whole = kept_whole(model, segment_size, list(exclude_layer or ()))
    whole = [each for each in parameters if level != "p_g_os" or each in stay_whole]

    sharding = ZeroSharding.over(group, dp_group, 0 if sync_comm else overlap_bytes)
    everyone = sharding.transport if dp_group is None else transport_over(sharding.mesh)
    copy_from_first_rank(model, everyone, sync_buffers, but={*parameters} - {*whole})
    # It is made now, while all ranks are here.
    device_mesh(sharding.mesh, parameters[0].device.type)
    cap_bytes = buffer_max_size * parameters[0].element_size()
    replicated = buckets.assign_to_buckets(whole, cap_bytes, cap_bytes)

    register_dtensor_rules()
    scatterer = None if level == "os" else GradientScatterer(sharding, replicated)
    gatherer = None
    if scatterer and level == "p_g_os":
        _shard_parameters(model, optimizer, stay_whole, sharding, everyone)
        sharded = ([p for p in x if p not in stay_whole] for x in blocks(model, buffer_max_size))
        gatherer = ParameterGatherer([x for x in sharded if x], scatterer, in_linear_layers(model))
        gatherer.attach(model)
    if scaler is not None:
        scaler = _torch.scaler_over_pieces(
            scaler, local_of, lambda found: everyone.all_reduce(found, ReduceOp.MAX, sync=True)
        )
    sharded_optimizer = ZeroOptimizer(optimizer, sharding, replicated, offload)
    return GroupSharded(model, everyone, cap_bytes, scatterer, gatherer), sharded_optimizer, scaler


def _shard_parameters(
    module: nn.Module,
    optimizer: optim.Optimizer,
    kept: set[nn.Parameter],
    sharding: ZeroSharding,
    everyone: Transport,
) -> None:
    """Replace all other parameters by distributed ones, wherever they are tied or optimized.

    They get the first rank's values, one at a time, so that a lazy model is never whole.
    """
    _torch.keep_out_of_compiled_graphs(ZeroTensor, Replaced)
    pieces: dict[Tensor, nn.Parameter] = {}
    for whole in module.parameters():
        if whole not in kept:
            initialize(whole)
            everyone.broadcast(plain(whole), 0, sync=True)
            shard = as_zero_tensor(laid_out(whole, sharding.layout(whole)))
            pieces[whole] = nn.Parameter(shard, whole.requires_grad)
            hand_over_hooks(whole, pieces[whole])
            if (gradient := whole.grad) is not None:
                pieces[whole].grad = laid_out(gradient.to_dense(), sharding.layout(whole))
            vars(pieces[whole]).update(vars(whole))
            replace(whole, pieces[whole])
    for layer in module.modules():
        for name, whole in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, pieces.get(whole, whole))
    replace_parameters(optimizer, pieces)


def _whole_copy(tensor: Tensor) -> Tensor:
    return whole_value(tensor) if isinstance(tensor, DTensor) else tensor.detach().clone()


def _check_model_and_optimizer(model: nn.Module, optimizer: optim.Optimizer) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, Wrapper):
        raise ArgumentTypeError(
            f"Expected an unwrapped torch.nn.Module, not a {type(model).__name__}."
        )
    check_optimizer(optimizer)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise ArgumentError(
                f"{name} is distributed already. Use shard_optimizer for such a model."
            )
        if getattr(parameter, "no_sync", False):
            raise ArgumentError(f"{name} has no_sync set, but ZeRO shards every parameter.")
    optimized = set(parameters_of(optimizer))
    if not optimized.issubset(model.parameters()):
        raise ArgumentError("The optimizer holds a parameter that is not the model's.")
    if not steps_on_shards(optimizer):
        warnings.warn(
            f"{type(optimizer).__name__} is not known to be elementwise, so each rank will hold "
            "whole parameters, gradients and state during its step.",
            stacklevel=3,
        )
