"""The replicas of distributed parameters are checked at the steps of their optimizer."""

import weakref
from collections.abc import Iterable

from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.comm import world
from oarlock.parallel.replica_checks.compare import ReplicaCheck, on_all_ranks
from oarlock.parallel.replica_checks.unwrapped import UnwrappedCheck, unwrapped
from oarlock.parallel.update.optimizers import parameters_of
from oarlock.tensor.dtensors import layout_of
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.move import transport_over

_WAY_OUT = (
    "A replicated tensor must be given the same values on all its ranks, also through to_local or "
    "from_local. So must a plain parameter beside distributed ones, unless you set no_sync = True "
    "on it."
)


class _MeshCheck:
    """This check covers one optimizer on one mesh, as only that mesh's ranks are sure to step."""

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

    def _replicated(self, parameters: Iterable[Tensor]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for each in (x for x in parameters if isinstance(x, DTensor)):
            layout = layout_of(each)
            if layout.mesh == self._mesh and layout.replicas_of(world.get_rank())[1:]:
                # Its index in the optimizer would not do, as each stage may have other parameters.
                place = f"number {len(found)} on its mesh, of shape {list(each.shape)}"
                found[f"{getattr(each, '_name_in_layer', 'a parameter')} ({place})"] = each
        return found


_checks = weakref.WeakKeyDictionary[optim.Optimizer, list[_MeshCheck]]()


def check_meshes(optimizer: optim.Optimizer) -> None:
    """Count one step of the optimizer, and run the checks that are due."""
    if not world.is_initialized():
        return
    if optimizer not in _checks:
        meshes = {layout_of(x).mesh for x in parameters_of(optimizer) if isinstance(x, DTensor)}
        own = (x for x in meshes if world.get_rank() in x and x.process_ids[1:])
        ordered = sorted(own, key=lambda each: (each.process_ids, each.shape))
        _checks[optimizer] = [_MeshCheck(each, len(meshes) == 1) for each in ordered]
    for check in _checks[optimizer]:
        check.step(optimizer)
