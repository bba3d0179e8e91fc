"""This module has what Paddle's scripts import from `paddle.fluid.framework`."""

from oarlock.base.flags import get_flags, set_flags
from oarlock.base.mode import in_dynamic_mode as in_dygraph_mode
from oarlock.base.places import cpu_places, cuda_pinned_places, cuda_places, is_compiled_with_cuda
from oarlock.compat.graph.block import Block, Operator
from oarlock.compat.graph.building import (
    default_main_program,
    default_startup_program,
    device_guard,
    name_scope,
    program_guard,
    switch_main_program,
    switch_startup_program,
)
from oarlock.compat.graph.program import StaticProgram as Program
from oarlock.compat.graph.variable import Parameter, Variable
from oarlock.compat.versions import require_version

__all__ = [
    "Block",
    "Operator",
    "Parameter",
    "Program",
    "Variable",
    "cpu_places",
    "cuda_pinned_places",
    "cuda_places",
    "default_main_program",
    "default_startup_program",
    "device_guard",
    "get_flags",
    "in_dygraph_mode",
    "is_compiled_with_cuda",
    "name_scope",
    "program_guard",
    "require_version",
    "set_flags",
    "switch_main_program",
    "switch_startup_program",
]
