"""Programs that were written for `paddle.fluid` run on this package, on top of PyTorch."""

from oarlock.base.flags import get_flags, set_flags
from oarlock.base.mode import in_dynamic_mode as in_dygraph_mode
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
from oarlock.compat.executor.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy
from oarlock.compat.executor.distributed.transpiler import (
    DistributeTranspiler,
    DistributeTranspilerConfig,
    memory_optimize,
    release_memory,
)
from oarlock.compat.executor.executor import Executor
from oarlock.compat.executor.feeder import DataFeeder
from oarlock.compat.executor.files.variables import (
    load,
    load_program_state,
    save,
    set_program_state,
)
from oarlock.compat.executor.parallel_executor import ParallelExecutor
from oarlock.compat.executor.trainers.descriptions import (
    DistMultiTrainer,
    HeterPipelineTrainer,
    HeterXpuTrainer,
    MultiTrainer,
    PipelineTrainer,
    TrainerDesc,
)
from oarlock.compat.executor.trainers.progress import FetchHandler
from oarlock.compat.generator import Generator
from oarlock.compat.graph.block import Block
from oarlock.compat.graph.building import (
    default_main_program,
    default_startup_program,
    device_guard,
    name_scope,
    program_guard,
    switch_main_program,
    switch_startup_program,
)
from oarlock.compat.graph.modes import disable_static as enable_dygraph
from oarlock.compat.graph.modes import disable_static as enable_imperative
from oarlock.compat.graph.modes import enable_static as disable_dygraph
from oarlock.compat.graph.modes import enable_static as disable_imperative
from oarlock.compat.graph.program import StaticProgram as Program
from oarlock.compat.graph.scope import Scope, global_scope, scope_guard
from oarlock.compat.graph.state import data
from oarlock.compat.graph.variable import Parameter, Variable
from oarlock.compat.layers.eager.layer import load_dygraph, save_dygraph
from oarlock.compat.layers.initializer import set_global_initializer
from oarlock.compat.layers.manipulation import one_hot_v2 as one_hot
from oarlock.compat.layers.neural import embedding_v2 as embedding
from oarlock.compat.layers.parameters import ParamAttr, WeightNormParamAttr
from oarlock.compat.layers.training.backward import append_backward, gradients
from oarlock.compat.versions import require_version
from oarlock.data.factory import DatasetFactory
from oarlock.data.feed_desc import DataFeedDesc
from oarlock.distributed import fleet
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
from oarlock.sparse.lod import (
    LoDTensor,
    LoDTensorArray,
    create_lod_tensor,
    create_random_int_lodtensor,
)
from oarlock.sparse.lod import LoDTensor as Tensor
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
