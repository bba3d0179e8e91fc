"""These names need DTensor, which takes PyTorch a second to load, so they load on first use."""

from oarlock.checkpoint.checkpointer import Checkpointer
from oarlock.checkpoint.load import load_state_dict
from oarlock.checkpoint.pretrained.load import from_pretrained
from oarlock.checkpoint.pretrained.save import save_pretrained
from oarlock.checkpoint.save import save_state_dict
from oarlock.parallel.clip import clip_grad_norm_
from oarlock.parallel.loader.api import shard_dataloader
from oarlock.parallel.optimizer import shard_optimizer
from oarlock.parallel.replica_checks.meshes import check_meshes
from oarlock.parallel.step_checks import add_check
from oarlock.parallel.zero.api import group_sharded_parallel
from oarlock.parallel.zero.saving import save_group_sharded_model
from oarlock.planner.strategy import Strategy
from oarlock.runtime.dist_model import DistModel, to_static
from oarlock.runtime.prepared.api import gather_model, plan_of, prepare, stats_of
from oarlock.tensor.annotate import shard_layer, shard_op
from oarlock.tensor.api import dtensor_from_fn, reshard, shard_tensor, unshard_dtensor
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.placements import DistAttr, Partial, Placement, ReduceType, Replicate, Shard

__all__ = [
    "Checkpointer",
    "DistAttr",
    "DistModel",
    "Partial",
    "Placement",
    "ProcessMesh",
    "ReduceType",
    "Replicate",
    "Shard",
    "Strategy",
    "clip_grad_norm_",
    "dtensor_from_fn",
    "from_pretrained",
    "gather_model",
    "group_sharded_parallel",
    "load_state_dict",
    "plan_of",
    "prepare",
    "reshard",
    "save_group_sharded_model",
    "save_pretrained",
    "save_state_dict",
    "shard_dataloader",
    "shard_layer",
    "shard_op",
    "shard_optimizer",
    "shard_tensor",
    "stats_of",
    "to_static",
    "unshard_dtensor",
]

add_check(check_meshes)
