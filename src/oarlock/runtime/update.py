"""Runs the user's optimizer on this rank's shards.

For the length of a step, its groups and state are swapped for plain pieces. Between steps they are
the model's parameters and, where the update is cut, DTensors over the same memory.
"""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.comm import world
from oarlock.parallel.optimizer import is_elementwise
from oarlock.planner.problem import OptimizerTraits
from oarlock.program.program import TensorType
from oarlock.runtime import layouts
from oarlock.runtime.state import ModelState
from oarlock.spmd import collectives
from oarlock.spmd.placement import Split
from oarlock.spmd.sharding import Residence, row_update
from oarlock.tensor._torch import local_of
from oarlock.tensor.mesh import ProcessMesh

_SAMPLE_SHAPE = (16, 16)


def is_fused(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> bool:
    """Adam is fused unless the user has chosen a kernel."""
    is_adam = isinstance(optimizer, optim.Adam) and is_elementwise(optimizer)
    if group.get("fused") is not None or not is_adam:
        return bool(group.get("fused"))
    is_unsaid = group["foreach"] is None and not group["differentiable"]
    return is_unsaid and all(each.is_floating_point() for each in group["params"])


def sample_state(optimizer: Any, group: Mapping[str, Any], shape: Sequence[int]) -> dict[str, Any]:
    """The state that a parameter of this shape gets, from a step of a twin of the optimizer."""
    parameter, twin = torch.zeros(shape, device="cpu"), object.__new__(type(optimizer))
    parameter.grad = torch.ones_like(parameter)
    for name, value in vars(optimizer).items():
        if name != "step":
            vars(twin)[name] = type(value)() if name.endswith("hooks") else value
    plain = {name: None for name in ("fused", "foreach", "capturable") if name in group}
    twin.param_groups, twin.state = [{**group, **plain, "params": [parameter]}], defaultdict(dict)
    if isinstance(optimizer, optim.Adagrad):  # the one that makes its state when it is made
        return {"step": torch.zeros(()), "sum": parameter}
    with torch.random.fork_rng([]), contextlib.suppress(Exception):  # the real step will say why
        twin.step()
    return dict(twin.state[parameter])


def traits_of(state: ModelState, accumulates: bool) -> OptimizerTraits:
    if (optimizer := state.optimizer) is None:
        return OptimizerTraits()
    tensors = state.tensors()
    multiples: dict[str, float] = {}
    keys = {id(tensors[key]): key for key in state.trained(tensors)}
    for group in optimizer.param_groups:
        sample = sample_state(optimizer, group, _SAMPLE_SHAPE).values()
        multiple = sum(isinstance(each, Tensor) and each.shape == _SAMPLE_SHAPE for each in sample)
        multiples |= {keys[id(each)]: multiple for each in group["params"] if id(each) in keys}
    fused = all(is_fused(optimizer, group) for group in optimizer.param_groups)
    return OptimizerTraits(multiples, is_elementwise(optimizer), fused, accumulates)


@dataclass
class _StandIn:
    """That of another stage's parameter is empty. It is stepped too, so all ranks count alike."""

    key: str
    parameter: Tensor
    residence: Residence
    #: What the optimizer updates.
    value: Tensor
    #: Where that is a run of the stored rows: the axis that shares them out, and how.
    rows: tuple[int, Split] | None
    #: Whether the optimizer needs more of it than this rank stores.
    is_gathered: bool


class Update:
    """It holds views of the model's tensors and of the optimizer's: see `is_current`."""

    def __init__(
        self, state: ModelState, optimizer: optim.Optimizer, mesh: ProcessMesh, bucket_bytes: int
    ) -> None:
        self._optimizer, self._mesh, self._bucket_bytes = optimizer, mesh, bucket_bytes
        self._seat, self._residences = layouts.seat_in(mesh), state.residences
        self._state, self._public_state = state, optimizer.state
        self._local_state: dict[Tensor, Any] = defaultdict(dict)
        self._lines = [world.member_transport(mesh.get_group(name)) for name in mesh.dim_names]
        tensors = state.tensors()
        keys = {id(each): key for key, each in tensors.items()}
        self._stand_ins: dict[str, _StandIn] = {}
        self._groups = [
            [self._stand_in(keys[id(each)], each, group) for each in group["params"]]
            for group in optimizer.param_groups
        ]
        self._kernels = [
            {"fused": True} if is_fused(optimizer, x) else {} for x in optimizer.param_groups
        ]
        self._addresses, self._entries = self._current_addresses(), self._current_entries()
        self._stateless = {
            key for key, x in self._stand_ins.items() if not self._local_state[x.value]
        }

    def is_current(self, state: ModelState) -> bool:
        """False after a change to the optimizer's parameters or state, a new plan or `.data`."""
        optimizer, entries = self._optimizer, self._current_entries()
        return (
            optimizer.state is self._public_state
            and state.residences is self._residences
            and len(entries) == len(self._entries)
            and all(map(operator.is_, entries, self._entries))
            and self._current_addresses() == self._addresses
        )

    def step(self, gradients: dict[str, Tensor]) -> None:
        stepped = {key: self._stand_ins[key] for key in gradients}
        for key, each in stepped.items():
            if each.is_gathered:
                each.value.data = layouts.piece(each.parameter, self._mesh, each.residence.updated)
            each.value.grad = gradients.pop(key)
        try:
            with self._standing_in():
                self._optimizer.step()
        finally:
            for each in stepped.values():
                each.value.grad = None
        for key in self._stateless.intersection(stepped):
            self._show_state(stepped[key])
        self._stateless.difference_update(stepped)
        self._entries = self._current_entries()
        self._publish(list(stepped.values()))

    def _current_addresses(self) -> list[int]:
        parameters = (each.parameter for each in self._stand_ins.values())
        return [(local_of(x) if type(x) is DTensor else x).data_ptr() for x in parameters]

    def _current_entries(self) -> list[Any]:
        optimizer = self._optimizer
        entries = [x for group in optimizer.param_groups for x in (group, *group["params"])]
        return entries + [x for each in optimizer.state.values() for x in each.values()]

    def _stand_in(self, key: str, parameter: Tensor, group: Mapping[str, Any]) -> Tensor:
        residence = self._residences[key]
        value = local_of(parameter) if isinstance(parameter, DTensor) else parameter
        is_own, home = not self._state.is_foreign(key), self._state.homes.get(key, self._mesh)
        if rows := row_update(TensorType.of(parameter), residence, self._seat) if is_own else None:
            value = rows[1].pieces(value.detach())[self._seat.place[rows[0]]][0]
        is_gathered = is_own and rows is None and residence.stored != residence.updated
        stand_in = _StandIn(key, parameter, residence, value, rows, is_gathered)
        self._stand_ins[key] = stand_in
        for name, each in self._public_state.get(parameter, {}).items():
            if isinstance(each, Tensor) and each.is_meta:  # Adagrad's, of a model built there
                first = torch.full((), group["initial_accumulator_value"], dtype=each.dtype)
                each = first.expand(each.shape)
            if isinstance(each, Tensor) and each.dim() and each.shape == parameter.shape:
                each = layouts.piece(each, home, residence.updated).to(value.device)
            elif name == "step" and is_fused(self._optimizer, group):
                each = torch.as_tensor(each, dtype=torch.float32, device=value.device)
            self._local_state[value][name] = each
        self._show_state(stand_in)
        return value

    def _show_state(self, stand_in: _StandIn) -> None:
        key, parameter, updated = stand_in.key, stand_in.parameter, stand_in.residence.updated
        local = self._local_state[stand_in.value]
        if local and layouts.is_whole(updated) and key not in self._state.homes:
            self._public_state[parameter] = local
        elif local:
            self._public_state[parameter] = {
                name: self._state.assembled(key, x, updated, parameter.shape, self._mesh)
                if isinstance(x, Tensor) and x.dim()
                else x
                for name, x in local.items()
            }

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        optimizer, replaced = self._optimizer, []
        for group, values, kernel in zip(
            optimizer.param_groups, self._groups, self._kernels, strict=True
        ):
            replaced.append((group, {name: group[name] for name in ("params", *kernel)}))
            group.update(kernel, params=values)
        optimizer.state = self._local_state  # type: ignore[assignment]
        try:
            yield
        finally:
            optimizer.state = self._public_state
            for group, original in replaced:
                group.update(original)

    def _publish(self, stepped: list[_StandIn]) -> None:
        """Brings the updated values to wherever the parameters are stored."""
        buckets: dict[tuple[int, torch.dtype], list[_StandIn]] = defaultdict(list)
        sizes: dict[tuple[int, torch.dtype], int] = defaultdict(int)
        for each in stepped:
            if each.is_gathered:
                local_of(each.parameter).copy_(self._seat.take(each.value, each.residence.stored))
                each.value.data = local_of(each.parameter)
            elif each.rows:
                kind, nbytes = (each.rows[0], each.value.dtype), local_of(each.parameter).nbytes
                if nbytes >= self._bucket_bytes * collectives.ALONE:
                    self._gather([each], kind[0])
                    continue
                buckets[kind].append(each)
                sizes[kind] += nbytes
                if sizes[kind] >= self._bucket_bytes:
                    self._gather(buckets.pop(kind), kind[0])
                    del sizes[kind]
        for (axis, _), bucket in buckets.items():
            self._gather(bucket, axis)

    def _gather(self, bucket: list[_StandIn], axis: int) -> None:
        collectives.all_gather(
            line=self._lines[axis],
            tensors=[each.value for each in bucket],
            splits=[each.rows[1] for each in bucket if each.rows],
            into=[local_of(each.parameter) for each in bucket],
        )
