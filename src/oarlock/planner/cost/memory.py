"""The cost model's bytes: the tensors that the fullest rank holds, when they are largest."""

import math

import torch
from torch import fx

from oarlock.graph.analysis import memory
from oarlock.graph.kernels import onednn
from oarlock.graph.program import InputRole, Program, meta_of, operands, type_of
from oarlock.planner.cost.operators import CONVOLUTIONS
from oarlock.planner.lowering.problem import Problem
from oarlock.spmd.passes.gradient_buffers import kept_buffers
from oarlock.spmd.placement import MeshCoordinate, Placements
from oarlock.spmd.rules.rule import Op
from oarlock.spmd.sharding import ProgramSharding

aten = torch.ops.aten
#: The views whose elements may not lie in order.
_STRIDING = (aten.permute.default, aten.select.int, aten.slice.Tensor, aten.expand.default)


def peak_memory(problem: Problem, sharding: ProgramSharding, local: Program) -> dict[str, int]:
    """By kind, given the first seat's program."""
    state, passing = memory_over_time(problem, sharding, local)
    return state | {"gradients and activations": int(max(passing))}


def memory_over_time(
    problem: Problem, sharding: ProgramSharding, local: Program
) -> tuple[dict[str, int], list[int]]:
    """The state by kind, and all else while each call runs. Those sizes may be symbolic."""
    traits, coordinate = problem.optimizer, MeshCoordinate.first(problem.mesh)

    def nbytes(node: fx.Node, placements: Placements) -> int:
        shape, dtype = type_of(node)
        return math.prod(coordinate.shape(shape, placements)) * dtype.itemsize

    parameter_shardings = {
        node: sharding.parameter_sharding(node) for node in problem.use_def.inputs
    }
    stored = {node: nbytes(node, each.stored) for node, each in parameter_shardings.items()}
    trained = (node for node in parameter_shardings if meta_of(node).key in traits.state)
    updated = {node: nbytes(node, parameter_shardings[node].updated) for node in trained}
    parameters = sum(
        size for node, size in stored.items() if meta_of(node).role is InputRole.PARAMETER
    )
    state = sum(int(size * traits.state[meta_of(node).key]) for node, size in updated.items())

    in_use = [size + workspace_of(problem, node) for node, size in memory.bytes_in_use(local)]
    if local.outputs.gradients:
        gathered = sum(size for node, size in updated.items() if size > stored[node])
        bucket = min(sharding.bucket_bytes, sum(updated.values()))
        in_use.append(
            in_use[-1] + gathered + max(_temporaries(problem, [*updated.values()]), bucket)
        )
    lasting = sum(stored.values()) - parameters + sum(updated.values()) * traits.accumulates
    lasting += sum(type_of(each).nbytes for each in kept_buffers(local).values())
    return {"parameters": parameters, "optimizer": state}, [lasting + each for each in in_use]


def _temporaries(problem: Problem, sizes: list[int]) -> int:
    """Those of the optimizer's step. On a GPU it works on all parameters at once."""
    if problem.optimizer.is_fused:
        return 0
    return sum(sizes) if problem.device.type == "cuda" else 2 * max(sizes)


def workspace_of(problem: Problem, node: fx.Node) -> int:
    """What oneDNN copies. It counts on any CPU, so that a plan fits wherever it is run."""
    if problem.device.type != "cpu":
        return 0
    if node.target in (aten.mm.default, aten.addmm.default):
        named = dict(operands(node))
        left, right = named.get("mat1") or named["self"], named["mat2"]
        copies = "out" in node.kwargs or left.target in _STRIDING
        return onednn.workspace(type_of(left), type_of(right)) * copies
    if node.target not in CONVOLUTIONS:
        return 0
    # A convolution's tensors go into a layout of its own; in backward, some twice.
    op = Op(node)
    tensors = sum(each.nbytes for each in op.types if each)
    return tensors + 2 * op.type("weight").nbytes * ("grad_output" in op.names)
