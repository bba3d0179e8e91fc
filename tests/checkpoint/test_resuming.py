"""Training that stops and goes on computes what unbroken training does."""

import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import oarlock
import oarlock.distributed as dist
from oarlock.checkpoint import preemption


def build(way, dropout=0.0, seed=0):
    torch.manual_seed(seed)
    layers = nn.Embedding(11, 5), nn.Linear(5, 5), nn.Dropout(dropout), nn.Linear(5, 11)
    model = nn.Sequential(*layers)
    model[3].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    mesh = dist.ProcessMesh(range(dist.get_world_size()))
    if way == "tensor":
        model[1].weight = dist.shard_tensor(model[1].weight, mesh, [dist.Shard(1)])
        dist.shard_layer(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    if way == "data":
        model = dist.DataParallel(model)
    elif way == "tensor":
        by_rows = lambda _name, _parameter, state: dist.reshard(state, mesh, [dist.Shard(0)])  # noqa: E731
        optimizer = dist.shard_optimizer(optimizer, by_rows)
    elif way != "plain":
        model, optimizer, _ = dist.group_sharded_parallel(model, optimizer, way, segment_size=0)
    data = TensorDataset(torch.arange(23) % 11, torch.arange(23) % 7)
    loader = DataLoader(data, batch_size=7, shuffle=True)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9),
        "loader": dist.shard_dataloader(loader, mesh if way == "tensor" else None),
    }


def train(way, folder, until, dropout=0.0, seed=0):
    state = build(way, dropout, seed)
    model, optimizer, scheduler, loader = state.values()
    torch.manual_seed(seed + dist.get_rank() * bool(dropout))
    checkpointer = dist.Checkpointer(folder, state, async_save=way == "os")
    done = checkpointer.resume()
    for x, y in itertools.islice((batch for _ in range(9) for batch in loader), until - done):
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        (loss if way == "tensor" else dist.weighted_mean(loss, len(y))).backward()
        optimizer.step()
        scheduler.step()
    checkpointer.save(until)
    checkpointer.wait()
    return {
        name: [dist.unshard_dtensor(t).detach() for t in (p, p.grad) if t is not None]
        for name, p in enumerate(model.parameters())
    }


@pytest.mark.quick_with(way="p_g_os")
@pytest.mark.parametrize("way", ["data", "os", "p_g_os", "tensor"])
def test_on_as_many_ranks_it_is_bit_identical(ranks, tmp_path, way):
    unbroken = ranks(2, "shm").run(train, way, tmp_path / "unbroken", 7, dropout=0.3)
    ranks(2, "shm").run(train, way, tmp_path / "broken", 2, dropout=0.3)
    resumed = ranks(2, "shm").run(train, way, tmp_path / "broken", 7, dropout=0.3, seed=99)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.quick_with(before="data")
@pytest.mark.parametrize(
    ("before", "after", "size"),
    [("p_g_os", "os_g", 3), ("data", "p_g_os", 3), ("os", "tensor", 3), ("tensor", "plain", 1)],
)
def test_on_other_ranks_it_is_equal_within_rounding(ranks, tmp_path, before, after, size):
    unbroken = ranks(1, "shm").run(train, "plain", tmp_path / "unbroken", 7)[0]
    ranks(2, "shm").run(train, before, tmp_path / "broken", 5)
    for resumed in ranks(size, "shm").run(train, after, tmp_path / "broken", 7, seed=99):
        torch.testing.assert_close(resumed, unbroken, rtol=1e-4, atol=1e-5)


def test_save_group_sharded_model_loads_into_the_plain_model(ranks, tmp_path):
    def stepped(way):
        model, optimizer, *_ = build(way).values()
        model(torch.arange(4)).square().mean().backward()
        optimizer.step()
        return model, optimizer

    def save():
        model, optimizer = stepped("p_g_os")
        dist.save_group_sharded_model(model, tmp_path, optimizer)
        with pytest.raises(ValueError, match="must be a folder"):
            dist.save_group_sharded_model(model, tmp_path / "model.pdopt")

    def load():
        model, optimizer, *_ = build("plain", seed=99).values()
        model.load_state_dict(oarlock.load(tmp_path / "model.pdmodel"))
        optimizer.load_state_dict(oarlock.load(tmp_path / "model.pdopt"))
        expected = stepped("plain")
        torch.testing.assert_close(model.state_dict(), expected[0].state_dict())
        torch.testing.assert_close(
            optimizer.state_dict()["state"], expected[1].state_dict()["state"]
        )

    ranks(3, "shm").run(save)
    ranks(1, "shm").run(load)


def damage(folder):
    file = max(folder.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"!")


def test_it_keeps_the_last_few_and_skips_damage(ranks, tmp_path):
    def on_each_rank():
        own = dist.shard_tensor(torch.zeros(4), dist.ProcessMesh([0, 1]), [dist.Shard(0)])
        checkpointer = dist.Checkpointer(tmp_path, {"w": own, "note": None}, keep=2)
        assert checkpointer.resume() == 0
        for step in (0, 10, 20, 30):
            own.fill_(step)
            checkpointer.state["note"] = f"after {step}"
            checkpointer.save(step)
        assert checkpointer.steps() == [20, 30]
        dist.barrier()
        if dist.get_rank() == 0:
            damage(checkpointer.path(30))
            checkpointer.path(40).mkdir()
        with warnings.catch_warnings(record=True, action="always") as said:
            assert checkpointer.resume() == 20
            assert (checkpointer.state["note"], own.to_local()[0]) == ("after 20", 20)
            checkpointer.save(25)
            checkpointer.save(35)
        return [str(each.message) for each in said]

    (tmp_path / "step-00000010").mkdir()
    (tmp_path / "step-00000010" / "notes.txt").write_text("mine")
    (unfinished, damaged), silence = ranks(2, "shm").run(on_each_rank)
    assert "step-00000040" in unfinished
    assert "step-00000030" in damaged
    assert "checksum" in damaged
    assert silence == []
    assert dist.Checkpointer(tmp_path, {"note": 0}).steps() == [25, 30, 35]
    assert [each.name for each in (tmp_path / "step-00000010").iterdir()] == ["notes.txt"]


def test_it_never_starts_afresh_or_mixes_runs_in_silence(tmp_path):
    dist.Checkpointer(tmp_path, w=torch.ones(2)).save(50)
    with pytest.raises(oarlock.CheckpointError, match=r"float32\[3\] here"):
        dist.Checkpointer(tmp_path, w=torch.ones(3)).resume()
    with pytest.raises(ValueError, match="not a folder of steps"):
        dist.Checkpointer(tmp_path / "step-00000050", w=torch.ones(2)).resume()
    with pytest.raises(oarlock.CheckpointError, match="step-00000050 is there"):
        dist.Checkpointer(tmp_path, w=torch.ones(2), keep=1).maybe_save(1, every=100)
    (own := dist.Checkpointer(tmp_path, w=torch.ones(2))).save(own.resume())
    with pytest.raises(oarlock.CheckpointError, match="step-00000050 is there"):
        own.save(5)
    assert own.steps() == [50]
    damage(own.path(50))
    with pytest.warns(UserWarning, match="Skipping"), pytest.raises(OSError, match="No checkpoint"):
        dist.Checkpointer(tmp_path, w=(w := torch.zeros(2))).resume()
    assert not w.any()
    with pytest.raises(ValueError, match="kepe is not a setting"):
        dist.Checkpointer(tmp_path, w=w, kepe=2)


def test_a_model_that_lost_a_layer_resumes_only_if_asked(tmp_path):
    def layers(count):
        return torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(count)))

    dist.Checkpointer(tmp_path, model=(whole := layers(2))).save(1)
    kept = dist.Checkpointer(tmp_path, model=(part := layers(1)))
    with pytest.raises(oarlock.CheckpointError, match=r"no place for model\.1\."):
        kept.resume()
    assert part[0].bias != whole[0].bias
    assert kept.resume(strict=False) == 1
    assert part[0].bias == whole[0].bias


def test_a_run_that_branches_off_leaves_the_other_whole(tmp_path):
    (old := dist.Checkpointer(tmp_path / "old", w=torch.ones(2))).save(10)
    new = dist.Checkpointer(tmp_path / "new", w=torch.zeros(2), keep=1)
    new.folder.mkdir()
    new.path(10).symlink_to(old.path(10))
    new.save(new.resume() + 10)
    assert old.resume() == 10


@pytest.mark.parametrize("level", ["os", "p_g_os"])
def test_a_save_on_sigterm_waits_for_the_loops_own_accumulation(ranks, tmp_path, level):
    def on_each_rank():
        model = nn.Linear(3, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, _ = dist.group_sharded_parallel(model, optimizer, level, segment_size=0)
        checkpointer = dist.Checkpointer(tmp_path, model=model, optimizer=optimizer)
        with pytest.raises(SystemExit):  # noqa: PT012
            for step in range(1, 9):
                model(torch.ones(2, 3)).sum().backward()
                if step % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
                with mock.patch.object(preemption, "was_signalled", return_value=step >= 4):
                    checkpointer.maybe_save(step, every=30)
        return checkpointer.steps()

    assert ranks(3, "shm").run(on_each_rank) == [[6]] * 3
