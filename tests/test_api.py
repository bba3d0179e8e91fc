"""The public names. Programs rely on each, so none may ever leave this list."""

import importlib
from pathlib import Path

import pytest

PUBLIC = {
    "oarlock": """
        CPUPlace CUDAPinnedPlace CUDAPlace CollectiveMismatchError CollectiveTimeoutError
        CustomPlace OarlockError RankLostError __version__ get_default_dtype get_flags grad
        is_compiled_with_cuda no_grad seed set_default_dtype set_flags CaptureError CheckpointError
        async_save clear_async_save_task_queue load load_paddle_weights save
    """,
    "oarlock.framework": """
        CPUPlace CUDAPinnedPlace CUDAPlace CustomPlace IPUPlace XPUPlace get_default_dtype get_flags
        grad is_compiled_with_cuda no_grad random seed set_default_dtype set_flags to_variable
        async_save clear_async_save_task_queue load load_paddle_weights save
    """,
    "oarlock.distributed": """
        Collective DataParallel Group GroupCollective P2POp ParallelEnv ParallelMode ReduceOp
        SingleDeviceCollective all_gather all_gather_object all_reduce alltoall alltoall_single
        barrier batch_isend_irecv broadcast broadcast_object_list destroy_process_group gather
        get_backend get_group get_rank get_world_size gloo_barrier gloo_init_parallel_env
        gloo_release init_parallel_env irecv is_available is_initialized isend launch new_group recv
        reduce reduce_scatter scatter scatter_object_list send spawn stream wait weighted_mean
        DistAttr Partial Placement ProcessMesh ReduceType Replicate Shard clip_grad_norm_
        dtensor_from_fn group_sharded_parallel reshard shard_dataloader shard_layer shard_op
        shard_optimizer shard_tensor unshard_dtensor
        Checkpointer load_state_dict save_group_sharded_model save_state_dict
        DistModel Strategy to_static cloud_utils rpc
    """,
    "oarlock.distributed.cloud_utils": "get_cloud_cluster get_cluster_and_pod",
    "oarlock.distributed.rpc": """
        get_all_worker_infos get_current_worker_info get_worker_info init_rpc rpc_async rpc_sync
        shutdown
    """,
    "oarlock.distributed.stream": """
        all_gather all_reduce alltoall alltoall_single broadcast gather recv reduce reduce_scatter
        scatter send
    """,
    "oarlock.cluster": """
        Cluster Device DeviceType Link LinkType Machine analyze_comm_requirements_from_op
        analyze_requirements_for_program build_cluster_graph build_process_graph get_comm_volume
        get_dtype_bytes is_collective_comm_op is_p2p_comm_op mapping place
    """,
    "oarlock.planner": "Plan plan",
    "oarlock.testing": "Ranks",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_is_listed_and_documented(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [
        each for each in module.__all__ if not getattr(module, each).__doc__ and each != "Placement"
    ] == []


@pytest.mark.parametrize(
    "name", ["oarlock", "oarlock.framework", "oarlock.distributed", "oarlock.cluster"]
)
def test_every_name_is_compared_with_paddles(name):
    page = (Path(__file__).parents[1] / "docs" / "from-paddle.md").read_text()
    assert [each for each in PUBLIC[name].split() if f"`{each}`" not in page] == []
