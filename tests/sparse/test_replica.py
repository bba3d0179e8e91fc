"""What scripts do to a model between its steps, when servers hold part of it."""

import copy
import time
import warnings

import pytest
import torch
from torch import nn, optim

import oarlock.distributed as dist
from oarlock import OarlockError
from oarlock.distributed import fleet

IDS = torch.tensor([[1, 2], [2, 3]])


def built(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(dist.SparseEmbedding(4, "sum", seed=seed, name="t"), nn.Linear(4, 1))


def started(a_sync=False):
    (strategy := fleet.DistributedStrategy()).a_sync = a_sync
    fleet.init(strategy=strategy)
    model = built()
    return model, fleet.distributed_optimizer(optim.SGD(model.parameters(), 0.1))


def step(model, optimizer):
    optimizer.zero_grad()
    (model(IDS) - 1).square().mean().backward()
    optimizer.step()


def ended(model):
    fleet.barrier_worker()
    scores = copy.deepcopy(model).eval()(IDS).detach()
    fleet.stop_worker()
    return scores


def saved():
    step(model := built(seed=5), optim.SGD(model.parameters(), 0.1))
    return copy.deepcopy(model.state_dict())


def wait_for(file):
    while not file.exists():
        time.sleep(0.01)


def test_a_late_load_undoes_nothing_that_others_have_learnt_since_theirs(job, tmp_path):
    def train(state):
        model, optimizer = started(a_sync=True)
        if not fleet.is_first_worker():
            wait_for(tmp_path / "trained")
        model.load_state_dict(state)
        if fleet.is_first_worker():
            for _ in range(3):
                step(model, optimizer)
            (tmp_path / "trained").touch()
        return ended(model)

    torch.testing.assert_close(job(2, 2, train, saved()), [train(saved())] * 2)


def test_a_change_to_one_parameter_leaves_the_others_alone(job, tmp_path):
    def train():
        model, optimizer = started(a_sync=True)
        if fleet.is_first_worker():
            step(model, optimizer)
            (tmp_path / "trained").touch()
        if fleet.worker_index() == fleet.worker_num() - 1:
            wait_for(tmp_path / "trained")
            nn.init.zeros_(model[1].weight)
        return ended(model)

    torch.testing.assert_close(job(1, 2, train), [train()] * 2)


def test_a_barrier_spreads_what_the_first_trainer_has_loaded(job):
    def train(state):
        model, optimizer = started()
        if fleet.is_first_worker():
            model.load_state_dict(state)
        fleet.barrier_worker()
        step(model, optimizer)
        return ended(model)

    torch.testing.assert_close(job(2, 2, train, saved()), [train(saved())] * 2)


def test_trainers_that_have_drifted_apart_all_raise(job):
    def train():
        model, optimizer = started()
        with torch.no_grad():
            model[1].bias += fleet.worker_index()
        step(model, optimizer)
        with pytest.raises(RuntimeError, match="trainer 1 had other parameters"):
            fleet.barrier_worker()
        return ended(model)

    first, second = job(1, 2, train)
    assert torch.equal(first, second)


@pytest.mark.parametrize("is_seeded", [True, False])
def test_frozen_parameters_that_differ_between_trainers_are_refused(job, is_seeded):
    def train():
        model, optimizer = started()
        torch.manual_seed(0 if is_seeded else fleet.worker_index())
        step(model.append(nn.Linear(1, 3).requires_grad_(False)), optimizer)
        try:
            fleet.barrier_worker()
        except OarlockError as error:
            return "frozen parameter Linear.bias" in str(error)
        finally:
            fleet.stop_worker()

    assert job(1, 2, train) == [None if is_seeded else True] * 2


def test_an_optimizer_that_was_not_distributed_is_refused(job):
    def train():
        fleet.init()
        model = built()
        with pytest.raises(OarlockError, match=r"SGD.*distributed_optimizer"):
            optim.SGD(model[1].parameters()).step()
        sparse = fleet.distributed_optimizer(optim.Adagrad(model[0].parameters()))
        step(model, sparse)
        with pytest.raises(OarlockError, match=r"Adam.*distributed_optimizer"):
            optim.Adam(model[1].parameters()).step()
        fleet.stop_worker()

    job(1, 2, train)


def test_data_parallel_may_have_the_dense_part_but_not_share_it(job):
    def train():
        warnings.simplefilter("error", UserWarning)
        model = dist.DataParallel(inner := built())
        dense, sparse = (optim.SGD(each.parameters(), 0.1) for each in (inner[1], inner[0]))
        fleet.distributed_optimizer(sparse)
        for _ in range(2):
            own = IDS.chunk(fleet.worker_num())[fleet.worker_index()]
            (model(own) - own[:, :1]).square().mean().backward()
            for each in (dense, sparse):
                each.step()
                each.zero_grad()
        if fleet.worker_num() > 1:
            with pytest.raises(OarlockError, match="Drop DataParallel"):
                fleet.distributed_optimizer(dense).step()
        return ended(inner)

    with warnings.catch_warnings():
        expected = train()
    torch.testing.assert_close(
        job(1, 2, lambda: (dist.init_parallel_env(), train())[1]), [expected] * 2
    )


def test_a_step_that_waits_long_says_for_whom(job, tmp_path, monkeypatch):
    def train():
        model, optimizer = started()
        if fleet.is_first_worker():
            warnings.showwarning = note
            wait_for(tmp_path / "told")
        else:
            step(model, optimizer)
        ended(model)

    def note(warning, *_):
        if "backward" in str(warning):
            (tmp_path / "told").write_text(str(warning))

    monkeypatch.setenv("FLAGS_stall_seconds", "0.5")
    job(2, 2, train)
    assert "for trainer 0" in (tmp_path / "told").read_text()
    assert "barrier_worker" in (tmp_path / "told").read_text()
