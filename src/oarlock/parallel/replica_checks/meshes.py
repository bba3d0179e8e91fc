"""The replicas of distributed parameters are checked at the steps of their optimizer."""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable

from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.base.errors import UsageError
from oarlock.comm import world
from oarlock.comm.pickles import all_gather_objects
from oarlock.parallel.replica_checks.compare import ReplicaCheck, on_all_ranks
from oarlock.parallel.replica_checks.unwrapped import UnwrappedCheck, unwrapped, was_updated
from oarlock.parallel.update.optimizers import parameters_of
from oarlock.tensor.crossings import partners_beyond
from oarlock.tensor.dtensors import layout_of
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.move import transport_over
from oarlock.tensor.operators.plain_operands import check_plain_operands

_WAY_OUT = (
    "A replicated tensor must be given the same values on all its ranks, also through to_local or "
    "from_local. So must a plain parameter beside distributed ones, unless you set no_sync = True "
    "on it."
)
_ACROSS_MESHES = (
    "Ranks of several meshes train this plain parameter, and nothing adds up their gradients. Put "
    "it on one mesh with shard_tensor, and reshard it in forward to each other mesh that uses it."
)


class _MeshCheck:
    """This check covers one optimizer on one mesh."""

    def __init__(self, mesh: ProcessMesh, is_only_mesh: bool) -> None:
        self._mesh, self._is_only_mesh = mesh, is_only_mesh
        self._check = ReplicaCheck(_WAY_OUT, repeats_gradients=True)
        self._unwrapped = UnwrappedCheck()

    def step(self, optimizer: optim.Optimizer) -> None:
        if not self._check.is_due():
            return
        parameters, transport = parameters_of(optimizer), transport_over(self._mesh)
        plain = {name: x for name, x in unwrapped(parameters).items() if x.grad is not None}
        others = {f"{k} of another optimizer": x for k, x in self._unwrapped.candidates().items()}
        common = on_all_ranks([*plain, *others], transport)
        others = {name: each for name, each in others.items() if name in common}
        # Beside several meshes, it belongs to those on which every rank has a gradient for it.
        plain = {name: x for name, x in plain.items() if self._is_only_mesh or name in common}
        self._check.run(self._replicated(parameters) | plain, transport)
        self._unwrapped.run(others, transport, self._check.steps)
        check_plain_operands(self._mesh)

    def _replicated(self, parameters: Iterable[Tensor]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for each in (x for x in parameters if isinstance(x, DTensor)):
            layout = layout_of(each)
            if layout.mesh == self._mesh and layout.replicas_of(world.get_rank())[1:]:
                # Its index in the optimizer would not do, as each stage may have other parameters.
                place = f"number {len(found)} on its mesh, of shape {list(each.shape)}"
                found[f"{getattr(each, '_name_in_layer', 'a parameter')} ({place})"] = each
        return found


class _CrossMeshCheck:
    """This check covers the plain parameters that ranks of different meshes have gradients for.

    If each rank runs only its own mesh's layers, each has only a part of such a gradient.
    """

    def __init__(self, meshes: Collection[ProcessMesh]) -> None:
        self._meshes, self._schedule = meshes, ReplicaCheck(_ACROSS_MESHES)
        self._unwrapped = UnwrappedCheck()

    def step(self, optimizer: optim.Optimizer) -> None:
        if not self._schedule.is_due():
            return
        plain = _trained_plain(optimizer, self._unwrapped)
        transport, trainers = transport_over(*self._meshes), defaultdict(list)
        self._schedule.run({}, transport)
        for rank, names in zip(
            transport.ranks, all_gather_objects(transport, [*plain]), strict=True
        ):
            for name in names:
                trainers[name].append(rank)
        for ranks in sorted({tuple(trainers[name]) for name in plain}):
            if not any(all(rank in mesh for rank in ranks) for mesh in self._meshes):
                check = ReplicaCheck(_ACROSS_MESHES, repeats_gradients=True)
                check.steps = self._schedule.steps
                shared = {name: x for name, x in plain.items() if tuple(trainers[name]) == ranks}
                check.run(shared, transport_over(ProcessMesh(ranks)))


class _LoneStageCheck:
    """This check refuses plain parameters beside an optimizer that lacks a neighbouring stage.

    That stage's ranks may never step it, so nothing can ask whether they train the same ones.
    """

    def __init__(self, meshes: Collection[ProcessMesh]) -> None:
        self._meshes, self._unwrapped = meshes, UnwrappedCheck()
        self._ranks = {rank for mesh in meshes for rank in mesh.process_ids}

    def step(self, optimizer: optim.Optimizer) -> None:
        if any(map(self._ranks.isdisjoint, partners_beyond(self._meshes))):
            for name in _trained_plain(optimizer, self._unwrapped):
                raise UsageError(
                    f"A stage trains {name}. If another stage uses it too, nothing adds up their "
                    "gradients. Put it on a mesh with shard_tensor or, if it is this stage's "
                    "alone, set no_sync = True on it."
                )


def _trained_plain(optimizer: optim.Optimizer, check: UnwrappedCheck) -> dict[str, Tensor]:
    own = {k: x for k, x in unwrapped(parameters_of(optimizer)).items() if x.grad is not None}
    others = check.candidates().items()
    return own | {f"{name} of another optimizer": x for name, x in others if was_updated(x)}


_Check = _MeshCheck | _CrossMeshCheck | _LoneStageCheck
_checks = weakref.WeakKeyDictionary[optim.Optimizer, list[_Check]]()


def check_meshes(optimizer: optim.Optimizer) -> None:
    """Count one step of the optimizer, and run the checks that are due."""
    if not world.is_initialized():
        return
    if optimizer not in _checks:
        meshes = {layout_of(x).mesh for x in parameters_of(optimizer) if isinstance(x, DTensor)}
        own = (x for x in meshes if world.get_rank() in x and x.process_ids[1:])
        ordered = sorted(own, key=lambda each: (each.process_ids, each.shape))
        _checks[optimizer] = [_MeshCheck(each, len(meshes) == 1) for each in ordered]
        has_several = len({frozenset(each.process_ids) for each in meshes}) > 1
        if has_several and any(world.get_rank() in each for each in meshes):
            _checks[optimizer].append(_CrossMeshCheck(meshes))
        if meshes:
            _checks[optimizer].append(_LoneStageCheck(meshes))
    for check in _checks[optimizer]:
        check.step(optimizer)
