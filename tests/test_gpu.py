"""NCCL with one rank, and two ranks sharing a GPU over Gloo."""

import copy

import curves
import pytest
import torch
from building import fresh
from torch import nn
from torch.testing import assert_close

import oarlock
import oarlock.distributed as dist
import oarlock.fluid as fluid

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=[(1, "nccl"), (2, "gloo")], ids=str)
def gpu_ranks(request, ranks):
    return ranks(*request.param)


def test_places():
    assert (repr(oarlock.CUDAPlace(0)), oarlock.CUDAPlace(0).device.type) == (
        "Place(gpu:0)",
        "cuda",
    )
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


def test_data_parallel_equals_one_process(gpu_ranks):
    def on_each_rank():
        torch.manual_seed(0)
        device = dist.ParallelEnv().device
        reference = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).to(device)
        model, batch = dist.DataParallel(copy.deepcopy(reference)), torch.randn(5, 5).to(device)
        reference(batch).square().mean().backward()
        rows = batch.tensor_split(dist.get_world_size())[dist.get_rank()]
        dist.weighted_mean(model(rows).square().mean(), len(rows)).backward()
        assert_close(*([each.grad for each in m.parameters()] for m in (model, reference)))

    gpu_ranks.run(on_each_rank)


@pytest.mark.parametrize("level", ["os", "os_g", "p_g_os"])
@pytest.mark.parametrize("offload", [False, True])
def test_zero_equals_one_process(gpu_ranks, level, offload):
    def on_each_rank():
        torch.manual_seed(0)
        device = dist.ParallelEnv().device
        reference = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).to(device)
        twin = copy.deepcopy(reference)
        plain, inner = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (reference, twin))
        model, optimizer, _ = dist.group_sharded_parallel(
            twin, inner, level, offload=offload, segment_size=0
        )
        for batch in torch.randn(3, 5, 5).to(device):
            reference(batch).square().mean().backward()
            rows = batch.tensor_split(dist.get_world_size())[dist.get_rank()]
            dist.weighted_mean(model(rows).square().mean(), len(rows)).backward()
            assert_close(*(dist.clip_grad_norm_(m.parameters(), 0.1) for m in (model, reference)))
            for each in (plain, optimizer):
                each.step()
                each.zero_grad()
        assert_close(model.get_all_parameters(), list(reference.parameters()))
        state = optimizer.state[next(model.parameters())]["momentum_buffer"]
        assert state.is_cuda != offload

    gpu_ranks.run(on_each_rank)


def test_reshard(gpu_ranks):
    def on_each_rank():
        mesh = dist.ProcessMesh(list(range(dist.get_world_size()))[::-1])
        value = torch.arange(15.0, device=dist.ParallelEnv().device).view(5, 3)
        tensor = dist.shard_tensor(value, mesh, [dist.Partial()])
        for placement in (dist.Shard(0), dist.Shard(1), dist.Replicate()):
            tensor = dist.reshard(tensor, mesh, [placement])
            assert_close(dist.unshard_dtensor(tensor), value)

    gpu_ranks.run(on_each_rank)


@pytest.mark.parametrize("async_save", [False, True])
def test_checkpoint(gpu_ranks, tmp_path, async_save):
    def on_each_rank():
        device = dist.ParallelEnv().device
        mesh = dist.ProcessMesh(range(dist.get_world_size()))
        value = torch.arange(7e5, device=device).view(700, 1000)
        saved = {"cut": dist.shard_tensor(value, mesh, [dist.Shard(1)]), "whole": value}
        dist.save_state_dict(saved, tmp_path, async_save=async_save)
        drawn = torch.rand(3, device=device)
        dist.load_state_dict(loaded := {k: torch.zeros_like(t) for k, t in saved.items()}, tmp_path)
        assert_close([dist.unshard_dtensor(each) for each in loaded.values()], [value, value])
        assert_close(torch.rand(3, device=device), drawn)

    gpu_ranks.run(on_each_rank)


@pytest.mark.parametrize("name", ["gpt2", "bert", "convnet"])
@pytest.mark.parametrize(
    "settings", [{"auto_mode": "full"}, {"sharding": {"enable": True, "stage": 3}}]
)
def test_to_static(gpu_ranks, name, settings):
    def on_each_rank():
        import zoo

        case, device = zoo.build(name), dist.ParallelEnv().device
        case.model.to(device)
        case.args = tuple(each.to(device) for each in case.args)
        case.kwargs = {key: each.to(device) for key, each in case.kwargs.items()}
        with torch.backends.cudnn.flags(allow_tf32=False):
            zoo.assert_trains_alike(case, lambda: case.step(**settings))

    gpu_ranks.run(on_each_rank)


@pytest.mark.parametrize("name", [*curves.CASES, *curves.OPTIMIZERS])
def test_a_static_program_trains_as_on_the_cpu(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    losses = []
    for place in (fluid.CPUPlace(), fluid.CUDAPlace(0)):
        monkeypatch.setattr(fluid, "CPUPlace", lambda place=place: place)
        with fresh():
            losses.append(curves.curve(name, fluid)["losses"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
