"""Places, backends, collectives and remote calls with a GPU's tensors."""

import time
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import oarlock
import oarlock.distributed as dist
from oarlock.cluster import probe
from oarlock.distributed import rpc


def test_places():
    assert repr(oarlock.CUDAPlace(0)) == "Place(gpu:0)"
    assert oarlock.CUDAPlace(0).device == torch.device("cuda", 0)
    assert repr(oarlock.CUDAPinnedPlace()) == "Place(gpu_pinned)"


def test_nccl_is_chosen_unless_ranks_share_a_gpu(ranks):
    assert ranks(1).run(dist.get_backend) == ["NCCL"]
    assert set(ranks(torch.cuda.device_count() + 1).run(dist.get_backend)) == {"GLOO"}


@pytest.mark.parametrize("sync_op", [True, False])
def test_collectives(gpu_ranks, sync_op):
    def check(dtype, shape, device):
        rank, size = dist.get_rank(), dist.get_world_size()
        values = torch.randint(2, (size, size, *shape)).to(device, dtype)
        total = values.sum(0).to(dtype)

        def own():
            """This rank's row, not contiguous."""
            return values.new_zeros(size, *shape, 2)[..., 0].copy_(values[rank])

        dist.all_reduce(tensor := own(), sync_op=sync_op).wait()
        assert_close(tensor, total)
        dist.reduce(tensor := own(), 0, sync_op=sync_op).wait()
        assert_close(tensor, values[rank] if rank else total)
        dist.broadcast(tensor := own(), 0, sync_op=sync_op).wait()
        assert_close(tensor, values[0])
        dist.all_gather(outputs := [], own(), sync_op=sync_op).wait()
        assert_close(outputs, list(values))
        dist.gather(own(), outputs := [], 0, sync_op=sync_op).wait()
        assert_close(outputs, [] if rank else list(values))
        dist.scatter(tensor := own()[0], list(own()), 0, sync_op=sync_op).wait()
        assert_close(tensor, values[0, rank])
        dist.reduce_scatter(tensor := own()[0], list(own()), sync_op=sync_op).wait()
        assert_close(tensor, total[rank])
        dist.alltoall_single(tensor := own(), own(), sync_op=sync_op).wait()
        assert_close(tensor, values[:, rank])
        ring = [(dist.isend, own(), (rank + 1) % size), (dist.irecv, tensor, (rank - 1) % size)]
        for task in dist.batch_isend_irecv([dist.P2POp(*op) for op in ring]):
            task.wait()
        dist.wait(tensor)
        assert_close(tensor, values[rank - 1])

    def on_each_rank():
        torch.manual_seed(0)
        for device in (dist.ParallelEnv().device, "cpu"):
            for dtype in (torch.float32, torch.bfloat16, torch.half, torch.int16, torch.bool):
                for shape in ((), (0,), (3, 5)):
                    check(dtype, shape, device)
        dist.all_gather_object(objects := [], dist.get_rank())
        dist.barrier()
        assert objects == list(range(dist.get_world_size()))

    gpu_ranks.run(on_each_rank)


def test_a_collective_follows_the_current_stream(gpu_ranks):
    def on_each_rank():
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(1000, device="cuda")
            torch.cuda._sleep(10**8)
            dist.stream.all_reduce(tensor.add_(1), use_calc_stream=True)
            assert tensor.tolist() == [dist.get_world_size()] * 1000

    gpu_ranks.run(on_each_rank)


def test_a_transfer_over_gloo_completes_without_being_waited_for(sharing_ranks):
    def on_each_rank():
        tensor = torch.full([3], dist.get_rank() + 1.0, device=dist.ParallelEnv().device)
        task = dist.irecv(tensor, 0) if dist.get_rank() else dist.isend(tensor, 1)
        while not task.is_completed():
            time.sleep(0.01)
        return tensor.tolist()

    assert sharing_ranks.run(on_each_rank) == [[1, 1, 1]] * 2


def test_a_remote_call_keeps_a_tensor_on_its_kind_of_device(sharing_ranks, device):
    def on_each_rank():
        rpc.init_rpc(f"w{dist.get_rank()}")
        tensor = torch.ones(2, device=dist.ParallelEnv().device)
        result = rpc.rpc_sync(f"w{1 - dist.get_rank()}", torch.neg, [tensor])
        rpc.shutdown()
        return result.device.type, result.tolist()

    assert sharing_ranks.run(on_each_rank) == [(device.type, [-1, -1])] * 2


def test_the_probe_measures_the_device(gpu_ranks, device):
    def on_each_rank():
        cluster = probe.measure(dist.ParallelEnv().device, repeats=1).cluster
        own = cluster.get_device(dist.get_rank())
        return own.type.name, own.sp_gflops > 0

    assert set(gpu_ranks.run(on_each_rank)) == {("GPU", True)}


def test_ranks_that_share_a_gpu_plan_for_a_share_of_its_memory(ranks):
    def on_each_rank():
        device = dist.ParallelEnv().device
        return probe.memory_of(device), probe.default_limit(device)

    share, limit = ranks(torch.cuda.device_count() + 1).run(on_each_rank)[0]
    assert limit < share == torch.cuda.get_device_properties(0).total_memory // 2


def test_the_default_limit_leaves_out_what_is_not_free_but_not_our_own_tensors(gpu_ranks):
    def on_each_rank():
        def limit(taken):
            model, (free, total) = torch.nn.Linear(4, 4), torch.cuda.mem_get_info()
            with mock.patch.object(torch.cuda, "mem_get_info", return_value=(free - taken, total)):
                step = dist.to_static(model, None, torch.sum, torch.optim.SGD(model.parameters()))
            step(torch.ones(6, 4))
            return step.plan.memory_limit, free + torch.cuda.memory_reserved()

        usual, room = limit(0)
        assert 0.9 * room < usual <= 0.95 * room
        assert 0.75 * 2**31 < usual - limit(2**31 * (dist.get_rank() == 0))[0] <= 2**31
        _held = torch.empty(2**29, dtype=torch.uint8, device=dist.ParallelEnv().device)
        assert limit(0)[0] == usual

    gpu_ranks.run(on_each_rank)
