"""This package stands in for `paddle.static`, whose programs are built first and then run."""

import oarlock.distributed  # noqa: F401  which puts the flags into effect, and registers shm
from oarlock.base.places import cpu_places, cuda_places
from oarlock.compat.executor.compiled import BuildStrategy, CompiledProgram
from oarlock.compat.executor.executor import Executor
from oarlock.compat.executor.files.inference import load_inference_model, save_inference_model
from oarlock.compat.executor.files.variables import (
    load,
    load_program_state,
    save,
    set_program_state,
)
from oarlock.compat.graph.building import (
    default_main_program,
    default_startup_program,
    device_guard,
    name_scope,
    program_guard,
)
from oarlock.compat.graph.program import StaticProgram as Program
from oarlock.compat.graph.scope import Scope, global_scope, scope_guard
from oarlock.compat.graph.state import data
from oarlock.compat.graph.variable import Variable
from oarlock.compat.layers.training.backward import append_backward, gradients
from oarlock.runtime.step.input_spec import InputSpec
from oarlock.static import nn

__all__ = [
    "BuildStrategy",
    "CompiledProgram",
    "Executor",
    "InputSpec",
    "Program",
    "Scope",
    "Variable",
    "append_backward",
    "cpu_places",
    "cuda_places",
    "data",
    "default_main_program",
    "default_startup_program",
    "device_guard",
    "global_scope",
    "gradients",
    "load",
    "load_inference_model",
    "load_program_state",
    "name_scope",
    "nn",
    "program_guard",
    "save",
    "save_inference_model",
    "scope_guard",
    "set_program_state",
]
