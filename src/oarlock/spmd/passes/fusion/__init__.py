"""This pass replaces each region of pointwise operators and reductions by one call of `fused`.

It compiles nothing, so the planner runs it too. `graph/fusion` builds the regions' kernels.
"""

from oarlock.graph.fusion.selection import Fusion, fusable_calls
from oarlock.graph.program import Program
from oarlock.spmd.passes.fusion.grouping import groups_in
from oarlock.spmd.passes.fusion.outlining import outline
from oarlock.spmd.passes.fusion.rematerialization import rematerialize


def fuse_operators(program: Program, fusion: Fusion) -> None:
    if not (formulas := fusable_calls(program, fusion)):
        return
    rematerialize(program, formulas)
    formulas = fusable_calls(program, fusion)
    # A single call is left to PyTorch only if that gives the bits that a kernel would.
    groups = groups_in(program, formulas)
    outline(program, [x for x in groups if x.calls[1:] or not formulas[x.calls[0]].is_exact])
