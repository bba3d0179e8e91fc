"""Data parallelism, ZeRO, distributed tensors, the loader and checkpoints on a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import oarlock
import oarlock.distributed as dist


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
        assert state.device.type == ("cpu" if offload else device.type)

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
        saved = {"sharded": dist.shard_tensor(value, mesh, [dist.Shard(1)]), "whole": value}
        dist.save_state_dict(saved, tmp_path, async_save=async_save)
        drawn = torch.rand(3, device=device)
        dist.load_state_dict(loaded := {k: torch.zeros_like(t) for k, t in saved.items()}, tmp_path)
        assert_close([dist.unshard_dtensor(each) for each in loaded.values()], [value, value])
        assert_close(torch.rand(3, device=device), drawn)

    gpu_ranks.run(on_each_rank)


def test_zero_skips_a_step_that_has_overflowed_on_any_rank(gpu_ranks):
    def on_each_rank():
        device = dist.ParallelEnv().device
        layer = nn.Linear(4, 4).to(device)
        inner, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.GradScaler(device.type, 8.0)
        model, optimizer, scaler = dist.group_sharded_parallel(layer, inner, "os_g", scaler)
        before = model.get_all_parameters()
        inputs = torch.full([2, 4], 1.0 if dist.get_rank() else torch.inf, device=device)
        scaler.scale(model(inputs)[:, 0].sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_close(model.get_all_parameters(), before)
        return scaler.get_scale()

    assert set(gpu_ranks.run(on_each_rank)) == {4}


def test_a_layer_sharded_by_hand_trains_as_a_whole_one(gpu_ranks):
    def shard(name, layer, mesh):
        if name == "0":
            layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(0)])

    def on_each_rank():
        torch.manual_seed(0)
        device, mesh = dist.ParallelEnv().device, dist.ProcessMesh(range(dist.get_world_size()))
        reference = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).to(device)
        model = dist.shard_layer(copy.deepcopy(reference), mesh, shard)
        plain, inner = (torch.optim.SGD(x.parameters(), 0.1, 0.9) for x in (reference, model))
        sharded = dist.shard_optimizer(inner)
        for batch in torch.randn(2, 5, 5).to(device):
            for layers, optimizer in ((reference, plain), (model, sharded)):
                layers(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        assert_close([*map(dist.unshard_dtensor, model.parameters())], [*reference.parameters()])

    gpu_ranks.run(on_each_rank)


def test_the_loader_delivers_to_the_device(gpu_ranks):
    def on_each_rank():
        device, mesh = dist.ParallelEnv().device, dist.ProcessMesh(range(dist.get_world_size()))
        rows = torch.arange(10.0).view(5, 2)
        loader = DataLoader(rows, 3, pin_memory=True)
        batches = dist.shard_dataloader(loader, mesh, shard_dims=0)
        assert_close(torch.cat([*map(dist.unshard_dtensor, batches)]), rows.to(device))

    gpu_ranks.run(on_each_rank)


def test_paddles_files_take_a_devices_tensors(device, tmp_path):
    oarlock.save({"weight": torch.arange(3.0, device=device)}, tmp_path / "model.pdparams")
    assert oarlock.load(tmp_path / "model.pdparams")["weight"].tolist() == [0, 1, 2]
