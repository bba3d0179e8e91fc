"""`paddle.fluid`: programs written for it run here, on PyTorch."""

from oarlock.base.flags import get_flags, set_flags
from oarlock.base.places import (
    CPUPlace,
    CUDAPinnedPlace,
    CUDAPlace,
    CustomPlace,
    IPUPlace,
    MLUPlace,
    NPUPlace,
    XPUPlace,
    cpu_places,
    cuda_pinned_places,
    cuda_places,
    is_compiled_with_cuda,
)
from oarlock.base.random import Generator
from oarlock.base.versions import require_version
from oarlock.data.factory import DatasetFactory
from oarlock.data.feed_desc import DataFeedDesc
from oarlock.distributed import fleet
from oarlock.engine.static.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy
from oarlock.engine.static.executor import Executor
from oarlock.engine.static.feeder import DataFeeder
from oarlock.engine.static.parallel_executor import ParallelExecutor
from oarlock.engine.static.saving import load, load_program_state, save, set_program_state
from oarlock.engine.static.transpiler import (
    DistributeTranspiler,
    DistributeTranspilerConfig,
    memory_optimize,
    release_memory,
)
from oarlock.engine.trainers.descriptions import (
    DistMultiTrainer,
    HeterPipelineTrainer,
    HeterXpuTrainer,
    MultiTrainer,
    PipelineTrainer,
    TrainerDesc,
)
from oarlock.engine.trainers.progress import FetchHandler
from oarlock.fluid import (
    average,
    backward,
    clip,
    compiler,
    contrib,
    core,
    dataset,
    dygraph,
    evaluator,
    executor,
    framework,
    generator,
    incubate,
    initializer,
    install_check,
    io,
    layers,
    metrics,
    nets,
    optimizer,
    param_attr,
    profiler,
    regularizer,
    transpiler,
    unique_name,
)
from oarlock.layers.eager.layer import load_dygraph, save_dygraph
from oarlock.layers.initializer import set_global_initializer
from oarlock.layers.manipulation import one_hot_v2 as one_hot
from oarlock.layers.neural import embedding_v2 as embedding
from oarlock.layers.parameters import ParamAttr, WeightNormParamAttr
from oarlock.layers.training.backward import append_backward, gradients
from oarlock.program.static.block import Block
from oarlock.program.static.building import (
    default_main_program,
    default_startup_program,
    device_guard,
    name_scope,
    program_guard,
    switch_main_program,
    switch_startup_program,
)
from oarlock.program.static.building import in_dynamic_mode as in_dygraph_mode
from oarlock.program.static.lod import (
    LoDTensor,
    LoDTensorArray,
    create_lod_tensor,
    create_random_int_lodtensor,
)
from oarlock.program.static.lod import LoDTensor as Tensor
from oarlock.program.static.modes import disable_static as enable_dygraph
from oarlock.program.static.modes import disable_static as enable_imperative
from oarlock.program.static.modes import enable_static as disable_dygraph
from oarlock.program.static.modes import enable_static as disable_imperative
from oarlock.program.static.program import StaticProgram as Program
from oarlock.program.static.scope import Scope, global_scope, scope_guard
from oarlock.program.static.state import data
from oarlock.program.static.variable import Parameter, Variable
from oarlock.sparse.servers.blocks import HashName, RoundRobin

__all__ = [
    "Block",
    "BuildStrategy",
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "CompiledProgram",
    "CustomPlace",
    "DataFeedDesc",
    "DataFeeder",
    "DatasetFactory",
    "DistMultiTrainer",
    "DistributeTranspiler",
    "DistributeTranspilerConfig",
    "ExecutionStrategy",
    "Executor",
    "FetchHandler",
    "Generator",
    "HashName",
    "HeterPipelineTrainer",
    "HeterXpuTrainer",
    "IPUPlace",
    "LoDTensor",
    "LoDTensorArray",
    "MLUPlace",
    "MultiTrainer",
    "NPUPlace",
    "ParallelExecutor",
    "ParamAttr",
    "Parameter",
    "PipelineTrainer",
    "Program",
    "RoundRobin",
    "Scope",
    "Tensor",
    "TrainerDesc",
    "Variable",
    "WeightNormParamAttr",
    "XPUPlace",
    "append_backward",
    "average",
    "backward",
    "clip",
    "compiler",
    "contrib",
    "core",
    "cpu_places",
    "create_lod_tensor",
    "create_random_int_lodtensor",
    "cuda_pinned_places",
    "cuda_places",
    "data",
    "dataset",
    "default_main_program",
    "default_startup_program",
    "device_guard",
    "disable_dygraph",
    "disable_imperative",
    "dygraph",
    "embedding",
    "enable_dygraph",
    "enable_imperative",
    "evaluator",
    "executor",
    "fleet",
    "framework",
    "generator",
    "get_flags",
    "global_scope",
    "gradients",
    "in_dygraph_mode",
    "incubate",
    "initializer",
    "install_check",
    "io",
    "is_compiled_with_cuda",
    "layers",
    "load",
    "load_dygraph",
    "load_program_state",
    "memory_optimize",
    "metrics",
    "name_scope",
    "nets",
    "one_hot",
    "optimizer",
    "param_attr",
    "profiler",
    "program_guard",
    "regularizer",
    "release_memory",
    "require_version",
    "save",
    "save_dygraph",
    "scope_guard",
    "set_flags",
    "set_global_initializer",
    "set_program_state",
    "switch_main_program",
    "switch_startup_program",
    "transpiler",
    "unique_name",
]
