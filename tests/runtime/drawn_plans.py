"""Strategies that are drawn at random reach the reshard paths that a sensible plan avoids."""

from oarlock.planner.config import AUTO
from oarlock.planner.hardware import Hardware
from oarlock.planner.lowering.lower import Lowering
from oarlock.planner.search.config_space import ConfigSpace
from oarlock.planner.search.solver import AxisSolver


def draw_plans(patch, chance, mesh, regather):
    """Have every search give a random plan, on this mesh if it is among those searched."""
    list_meshes, lower = ConfigSpace.meshes, Lowering.lower

    def meshes(space):
        solved = [x for x in list_meshes(space) if AUTO in x.kinds]
        return [next((x for x in solved if x.mesh == tuple(mesh)), solved[0])]

    def solve(solver, *_):
        return {node.name: chance.choice(each) for node, each in solver.candidates.items()}

    patch.setattr(ConfigSpace, "meshes", meshes)
    patch.setattr(AxisSolver, "solve", solve)
    patch.setattr(Hardware, "bucket_bytes", lambda *_: 4096)
    patch.setattr(Lowering, "lower", lambda *given: lower(*given[:4], regather=regather))
