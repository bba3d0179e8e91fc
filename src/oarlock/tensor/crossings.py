"""This module remembers between which meshes gradients have crossed, as in hand-made stages."""

from collections import defaultdict
from collections.abc import Collection

from oarlock.comm import world
from oarlock.tensor.mesh import ProcessMesh

_partners = defaultdict[ProcessMesh, set[ProcessMesh]](set)


def note_crossing(source: ProcessMesh, target: ProcessMesh) -> None:
    if source != target:
        world.default_group()._on_destroy.add(_partners.clear)
        _partners[source].add(target)
        _partners[target].add(source)


def partners_beyond(meshes: Collection[ProcessMesh]) -> list[set[int]]:
    """Return the ranks of each mesh that trades gradients with these, and is not within them."""
    within = {rank for mesh in meshes for rank in mesh.process_ids}
    partners = (set(x.process_ids) for mesh in meshes for x in _partners.get(mesh, ()))
    return [ranks for ranks in partners if not ranks <= within]
