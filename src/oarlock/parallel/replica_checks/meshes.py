"""Checks the replicas of distributed parameters, at the steps of whatever optimizer has them."""

import weakref
from collections import defaultdict

from torch import Tensor, optim
from torch.distributed.tensor import DTensor

from oarlock.comm import world
from oarlock.parallel.data_parallel.step_guard import unwrapped
from oarlock.parallel.replica_checks.compare import ReplicaCheck
from oarlock.parallel.update.optimizers import parameters_of
from oarlock.tensor.dtensors import layout_of
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.move import transport_over

_WAY_OUT = (
    "A replicated tensor must be given the same values on all its ranks, also through to_local or "
    "from_local. So must a plain parameter beside distributed ones, unless you set no_sync = True "
    "on it."
)

#: For each optimizer, a check for each mesh: only a mesh's ranks are sure to take its steps.
_checks = weakref.WeakKeyDictionary[optim.Optimizer, dict[ProcessMesh, ReplicaCheck]]()


def check_meshes(optimizer: optim.Optimizer) -> None:
    """Counts one of its steps."""
    if not world.is_initialized():
        return
    if optimizer not in _checks:
        meshes = sorted(_replicated(optimizer), key=lambda each: (each.process_ids, each.shape))
        _checks[optimizer] = {x: ReplicaCheck(_WAY_OUT, repeats_gradients=True) for x in meshes}
    for mesh, check in _checks[optimizer].items():
        if check.is_due():
            check.run(_replicated(optimizer)[mesh], transport_over(mesh))


def _replicated(optimizer: optim.Optimizer) -> dict[ProcessMesh, dict[str, Tensor]]:
    """Those of its parameters of which this rank has a replica, by mesh and name."""
    found, rank = defaultdict[ProcessMesh, dict[str, Tensor]](dict), world.get_rank()
    parameters = parameters_of(optimizer)
    for each in parameters:
        if isinstance(each, DTensor) and (layout := layout_of(each)).replicas_of(rank)[1:]:
            # Not its place in the optimizer, where each stage may have other parameters before it.
            place = f"number {len(found[layout.mesh])} on its mesh, of shape {list(each.shape)}"
            found[layout.mesh][f"{getattr(each, '_name_in_layer', 'a parameter')} ({place})"] = each
    # With several meshes, nothing says which ranks share a plain one.
    meshes = {layout_of(each).mesh for each in parameters if isinstance(each, DTensor)}
    if len(meshes) == 1 and rank in (mesh := meshes.pop()).process_ids:
        for name, each in unwrapped(parameters).items():
            found[mesh] |= {} if each.grad is None else {name: each}
    return found
