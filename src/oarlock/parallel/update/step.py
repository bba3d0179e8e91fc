"""`shard_optimizer`, ZeRO and `to_static` all step an optimizer through `Update`.

PyTorch's elementwise optimizers and its Muon update each rank's shards, which stand in for the
parameters only after the last pre-hook and before the first post-hook. Any other optimizer gets the
parameters themselves, made whole. So no code of the user's ever sees a stand-in.
"""

import contextlib
import itertools
import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.base.profiling import profiled
from oarlock.parallel.step_checks import SHARDED
from oarlock.parallel.update import _torch
from oarlock.parallel.update.gathered import Gathered, with_aliases_in_step
from oarlock.parallel.update.muon import MatrixShard, step_muon
from oarlock.parallel.update.optimizers import (
    is_accumulator,
    is_muon,
    parameters_of,
    steps_on_shards,
)
from oarlock.parallel.update.owners import Distribution
from oarlock.tensor._torch import local_of
from oarlock.tensor.gather import readers_of, whole_value
from oarlock.tensor.layout import Layout
from oarlock.tensor.overlap import overlapping, tied_by_data

Closure: TypeAlias = Callable[[], Any]
Where = TypeVar("Where")
"""A subclass uses this type to say which shard of a parameter this rank updates."""


@dataclass
class StandIn(Generic[Where]):
    """A stand-in is the shard of a parameter that this rank updates, with that of its state."""

    parameter: Tensor
    where: Where
    value: Tensor
    state: dict[str, Any]
    #: It is true if the stand-in lies in the memory of the parameter and of its state.
    is_view: bool
    #: The parameter's state had this many entries when the stand-in was made.
    entry_count: int
    #: These are the parameter and the state that it has shards of.
    sources: list[Tensor]


class _StateSnapshot:
    """A snapshot tells whether the script has assigned to the state, or to a source's `.data`."""

    def __init__(self, stand_ins: Collection[StandIn[Any]], state: Mapping[Any, Any]) -> None:
        sources = [x for each in stand_ins for x in each.sources]
        self._plain = [each for each in sources if not isinstance(each, DTensor)]
        self._distributed = [each for each in sources if isinstance(each, DTensor)]
        self._parameters = [x.parameter for x in stand_ins if not isinstance(x.parameter, DTensor)]
        self._without_address = [x.parameter for x in stand_ins if not x.value.numel()]
        self._entries, self._memory = self._entries_of(state), self._current_memory()

    def holds(self, state: Mapping[Any, Any]) -> bool:
        entries = self._entries_of(state)
        return (
            len(entries) == len(self._entries)
            and all(map(operator.is_, entries, self._entries))
            and self._current_memory() == self._memory
        )

    def _current_memory(self) -> list[Any]:
        memory = itertools.chain(self._plain, _torch.shards_of(self._distributed))
        return [
            *map(Tensor.data_ptr, memory),
            *map(Tensor.stride, self._parameters),  # `p.data = p.data.t()` keeps the address
            *(each.dtype for each in self._without_address),
        ]

    @staticmethod
    def _entries_of(state: Mapping[Any, Any]) -> list[Any]:
        return [*state, *itertools.chain.from_iterable(map(dict.values, state.values()))]


class Update(ABC, Generic[Where]):
    """An update runs an optimizer's step on sharded tensors. A subclass says how they lie."""

    #: The step runs on this device, or with None on each parameter's own.
    device: torch.device | None = None

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.optimizer = optimizer
        SHARDED.add(optimizer)
        #: These say where each parameter last lay, and whether any has since been found elsewhere.
        self._addresses: dict[int, int] = {}
        self._have_moved = False
        self._steps_on_shards, self._is_muon = steps_on_shards(optimizer), is_muon(optimizer)
        #: The key is the parameter's id, since a tensor's own hash is slow.
        self._stand_ins: dict[int, StandIn[Where]] = {}
        #: The stand-ins are valid while this holds. It is None from a change until the step ends.
        self._snapshot: _StateSnapshot | None = None

    @property
    def is_observed(self) -> bool:
        return is_observed(self.optimizer)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the optimizer's own `step` on the parameters' `.grad`."""
        with profiled("update"):
            if self._steps_on_shards and not (self.is_observed and self._spans_meshes()):
                return self._step_between_hooks(*args, **kwargs)
            return self._step_gathered(*args, **kwargs)

    @abstractmethod
    def placed(self, parameter: Tensor, name: str, state: Tensor) -> Tensor:
        """Return state of the parameter's shape as it is kept between steps, if need be a copy."""

    @abstractmethod
    def _where(self, parameter: Tensor) -> Where: ...

    @abstractmethod
    def _layout(self, where: Where) -> Layout:
        """Return the layout in which the ranks' shards make up the parameter."""

    @abstractmethod
    def _shard(self, tensor: Tensor, where: Where) -> Tensor:
        """Return this rank's shard of a tensor in any layout, as a view if that is possible."""

    @abstractmethod
    def _assembled(self, shard: Tensor, where: Where, shape: torch.Size) -> Tensor:
        """Return the tensor of which this rank has that shard."""

    @abstractmethod
    def _publish(self, stepped: list[StandIn[Where]]) -> None:
        """Bring the updated values to wherever the parameters are stored."""

    def _value(self, parameter: Tensor, where: Where) -> Tensor:
        return self._shard(parameter, where)

    def _kernel(self, group: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return settings that the group has for the length of a step on shards."""
        return {}

    def _whole_parameters(self, gathered: Gathered) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the optimizer finds its parameters whole."""
        return gathered.parameters()

    def _spans_meshes(self) -> bool:
        """Return whether parameters lie on several meshes. No hook could then take their norm."""
        distributed = (x for x in parameters_of(self.optimizer) if isinstance(x, DTensor))
        return len({readers_of(each) for each in distributed}) > 1

    def _step_gathered(self, *args: Any, **kwargs: Any) -> Any:
        self._stand_ins, self._snapshot = {}, None
        gathered = Gathered(self.optimizer, self.device)

        def on_shards(closure: Closure) -> Closure:
            def evaluate() -> Any:
                whole.close()
                loss = closure()
                whole.enter_context(self._whole_parameters(gathered))
                return whole_value(loss.detach()) if isinstance(loss, DTensor) else loss

            return evaluate

        if args and callable(args[0]):
            args = on_shards(args[0]), *args[1:]
        elif kwargs.get("closure"):
            kwargs["closure"] = on_shards(kwargs["closure"])
        with gathered.state(self.placed), contextlib.ExitStack() as whole:
            whole.enter_context(self._whole_parameters(gathered))
            return self.optimizer.step(*args, **kwargs)

    def _step_between_hooks(self, *args: Any, **kwargs: Any) -> Any:
        def enter(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            replaced: Any = None
            if closure := args[1] if args[1:] else kwargs.get("closure"):
                with torch.enable_grad():
                    loss = closure()
                replaced = (args[0], lambda: loss), {}
            standing_in.enter_context(with_aliases_in_step(parameters_of(self.optimizer)))
            self._step_matrices(standing_in.enter_context(self._standing_in(None)))
            return replaced

        with (
            contextlib.ExitStack() as standing_in,
            self.optimizer.register_step_pre_hook(enter),
            _torch.register_first_post_hook(self.optimizer, lambda *_: standing_in.close()),
        ):
            return self.optimizer.step(*args, **kwargs)

    def _step_matrices(self, by_group: list[list[StandIn[Where]]]) -> None:
        """If the optimizer is Muon, do its work. Its own step then only refuses what is left."""
        if not self._is_muon:
            return
        matrices = []
        for group, stand_ins in zip(self.optimizer.param_groups, by_group, strict=True):
            for each in filter(_suits_muon, stand_ins):
                whole = Distribution(self._layout(each.where), each.parameter.shape)
                matrices.append(
                    MatrixShard(each.value, each.state, group, whole, each.parameter.device)
                )
        step_muon(matrices)

    @contextlib.contextmanager
    def _standing_in(
        self, shards: Mapping[int, Tensor] | None
    ) -> Iterator[list[list[StandIn[Where]]]]:
        """Yield each group's stand-ins. `shards` has gradients by their parameters' ids."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        if not (self._snapshot and self._snapshot.holds(optimizer.state)):
            self._stand_ins, self._snapshot = {}, None
        with torch.no_grad():
            by_group = [self._with_gradients(group, shards) for group in groups]
        stepped = [each for group in by_group for each in group]
        if self._have_moved:
            _check_apart(stepped)
            self._have_moved = False
        state, replaced = optimizer.state, []
        for group, stand_ins in zip(groups, by_group, strict=True):
            kernel = self._kernel(group)
            replaced.append((group, {name: group[name] for name in ("params", *kernel)}))
            group.update(kernel, params=[each.value for each in stand_ins])
        optimizer.state = defaultdict(dict, {each.value: each.state for each in stepped})
        try:
            yield by_group
        finally:
            optimizer.state = state
            for group, original in replaced:
                group.update(original)
            for each in stepped:
                each.value.grad = None
        with torch.no_grad():
            for each in stepped:
                if not each.is_view or len(each.state) != each.entry_count:
                    self._keep_state(each)
            self._publish(stepped)
        if self._snapshot is None:
            self._snapshot = _StateSnapshot(self._stand_ins.values(), state)

    def _with_gradients(
        self, group: Mapping[str, Any], shards: Mapping[int, Tensor] | None
    ) -> list[StandIn[Where]]:
        found = []
        for parameter in group["params"]:
            gradient = parameter.grad if shards is None else shards.get(id(parameter))
            if gradient is None:
                continue
            if (each := self._stand_ins.get(id(parameter))) is None:
                self._snapshot = None
                each = self._stand_ins[id(parameter)] = self._stand_in(parameter, group)
            if shards is None:
                gradient = self._shard(gradient, each.where)
            each.value.grad = _with_strides_of(each.value, gradient.to(each.value))
            found.append(each)
        return found

    def _stand_in(self, parameter: Tensor, group: Mapping[str, Any]) -> StandIn[Where]:
        state = self.optimizer.state.get(parameter, {})
        sharded = [x for x, each in state.items() if is_accumulator(x, each, parameter.shape)]
        for name in sharded:
            state[name] = self.placed(parameter, name, state[name])
        where = self._where(parameter)
        value = self._value(parameter, where)
        shards = {x: _with_strides_of(value, self._shard(state[x], where)) for x in sharded}
        pairs = [(value, parameter), *((shards[name], state[name]) for name in sharded)]
        is_view = all(a.untyped_storage() is local_of(b).untyped_storage() for a, b in pairs)
        is_view &= not any(each is None for each in state.values())  # the step will replace it
        sources = [source for _, source in pairs]
        address = local_of(parameter).data_ptr()
        self._have_moved |= self._addresses.get(id(parameter)) != address
        self._addresses[id(parameter)] = address
        return StandIn(parameter, where, value, state | shards, is_view, len(state), sources)

    def _keep_state(self, stand_in: StandIn[Where]) -> None:
        parameter = stand_in.parameter
        self._stand_ins.pop(id(parameter), None)
        self._snapshot = None
        for name, value in stand_in.state.items():
            if is_accumulator(name, value, stand_in.value.shape):
                new = self._assembled(value, stand_in.where, parameter.shape)
                value = self.placed(parameter, name, new)
            self.optimizer.state[parameter][name] = value


def is_observed(optimizer: optim.Optimizer) -> bool:
    """Return whether a step runs code that may read the parameters' `.grad`."""
    return not steps_on_shards(optimizer) or _torch.has_step_hooks(optimizer)


def _suits_muon(stand_in: StandIn[Any]) -> bool:
    parameter, gradient = stand_in.parameter, stand_in.value.grad
    is_dense = gradient is not None and not gradient.is_sparse
    return is_dense and parameter.dim() == 2 and parameter.is_floating_point()


def _check_apart(stepped: list[StandIn[Where]]) -> None:
    """Raise if two share memory. A rank would write one's shard over the other's update."""
    plain = {x.parameter: x for x in stepped if not isinstance(x.parameter, DTensor)}
    for each in overlapping({each: each for each in plain}):
        if plain[each].value.numel() != each.numel():
            raise tied_by_data(each)


def _with_strides_of(model: Tensor, tensor: Tensor) -> Tensor:
    """Match the strides, since fused kernels walk all their operands in the order of memory."""
    if tensor.is_sparse or tensor.stride() == model.stride() or tensor.numel() == 0:
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
