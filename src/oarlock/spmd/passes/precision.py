"""With mixed precision, this pass casts each parameter once a step, not once a micro-batch.

Capture runs the model under `torch.autocast`, so the casts are ordinary nodes. The pass turns a
parameter's cast into its working copy, which is sharded as the parameter is. ZeRO then gathers the
16-bit copy, and not the 32-bit parameter.
"""

import torch
from torch import fx

from oarlock.graph.program import InputRole, Program, RunsOn, meta_of, update_meta

aten = torch.ops.aten


def is_cast_of_parameter(node: fx.Node) -> bool:
    return (
        node.target is aten._to_copy.default
        and meta_of(node.all_input_nodes[0]).role is InputRole.PARAMETER
    )


def make_working_copies(program: Program) -> None:
    """Leave each cast of a parameter to the first micro-batch, and move it to the start."""
    for cast in [*filter(is_cast_of_parameter, program.calls())]:
        update_meta(cast, is_working_copy=True, runs_on=RunsOn.FIRST, backward=False)
        cast.all_input_nodes[0].append(cast)  # From there its all-gather can start early.
