"""A PyTorch loop against parameter servers."""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import oarlock.distributed as dist
from oarlock import OarlockError
from oarlock.distributed import fleet
from oarlock.testing import Ranks

ROWS, STEPS = 11, 5
IDS = (torch.arange(40) - 20) * (2**58 + 1)


class Clicks(nn.Module):
    def __init__(self, entry=None):
        super().__init__()
        self.table = dist.SparseEmbedding(4, "sum", entry=entry, init=("normal", 0, 0.3), name="t")
        # The first weight is large enough to be split into blocks.
        self.net = nn.Sequential(nn.Linear(4, 4200), nn.Tanh(), nn.Linear(4200, 1))

    def forward(self, ids, clicks):
        return F.binary_cross_entropy_with_logits(self.net(self.table(ids))[:, 0], clicks)


def batch(step, rows=ROWS):
    """The planted signal: an example is clicked if most of its ids are at even places."""
    places = torch.randint(len(IDS), [rows, 3], generator=torch.Generator().manual_seed(step))
    return IDS[places], ((places % 2 == 0).sum(1) > 1).float()


def own_share(step):
    parts = (each.tensor_split(fleet.worker_num()) for each in batch(step))
    return [each[fleet.worker_index()] for each in parts]


def values_of(model):
    table = copy.deepcopy(model.table).eval()
    return table(IDS[:, None]), table.num_rows, model.net.state_dict()


def started(entry=None, strategy=None, make=lambda x: optim.Adam(x, 0.01, eps=1e-3)):
    fleet.init()
    torch.manual_seed(fleet.worker_index())  # all must take trainer 0's
    model = Clicks(entry)
    optimizer = fleet.distributed_optimizer(make(model.parameters()), strategy)
    fleet.init_worker()
    return model, optimizer


def take_steps(model, optimizer, steps):
    gradients = []
    for step in steps:
        for half in (2 * step, 2 * step + 1):
            ids, clicks = own_share(half)
            fleet.weigh_batch(len(ids))
            model(ids, clicks).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        gradients.append([each.grad.clone() for each in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
    return gradients


def stopped(result):
    fleet.stop_worker()
    return result


def train_in_step(entry):
    model, optimizer = started(entry)
    gradients = take_steps(model, optimizer, range(STEPS))
    return stopped((gradients, fleet.shrink(0.75), values_of(model)))


@pytest.mark.parametrize(
    ("servers", "trainers", "entry"),
    [(2, 2, None), (2, 3, dist.CountFilterEntry(3)), (3, 2, dist.ProbabilityEntry(0.3))],
)
def test_a_synchronous_job_computes_what_one_process_does(job, servers, trainers, entry):
    with Ranks(1) as alone:
        (expected,) = alone.run(train_in_step, entry)
    assert 0 < expected[1] < len(IDS)
    for each in job(servers, trainers, train_in_step, entry):
        torch.testing.assert_close(each, expected, atol=1e-5, rtol=1e-4)


def test_a_trainer_with_fewer_batches_catches_up_at_the_barrier(job):
    def train(alone):
        model, optimizer = started()
        for first in (0, 3):
            for step in range(first, first + 3):
                is_shared = step == first and not alone
                if is_shared or fleet.worker_index() == fleet.worker_num() - 1:
                    ids, clicks = own_share(step) if is_shared else batch(step)
                    fleet.weigh_batch(len(ids))
                    model(ids, clicks).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            fleet.barrier_worker()
        return stopped(values_of(model))

    expected = train(alone=True)
    for each in job(2, 3, train, False):
        torch.testing.assert_close(each, expected, atol=1e-5, rtol=1e-4)


def asynchronous(k_steps=0):
    strategy = fleet.DistributedStrategy()
    strategy.a_sync, strategy.a_sync_configs = True, {"k_steps": k_steps}
    return strategy


@pytest.mark.thorough
@pytest.mark.parametrize("k_steps", [0, 4], ids=["async", "geo"])
def test_the_other_modes_learn_a_planted_signal(job, k_steps):
    def train():
        rates = lambda x: [{"params": [next(x)], "lr": 0.1}, {"params": x}]  # noqa: E731
        model, optimizer = started(
            None, asynchronous(k_steps), lambda x: optim.Adam(rates(x), 1e-3)
        )
        for step in range(45 + 9 * fleet.worker_index()):
            model(*batch(1000 * fleet.worker_index() + step, 64)).backward()
            optimizer.step()
            optimizer.zero_grad()
        fleet.barrier_worker()
        return stopped((model.eval()(*batch(-1, 500)).item(), values_of(model)))

    first, *others = job(2, 3, train)
    assert first[0] < 0.15
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


@pytest.mark.thorough
def test_a_checkpoint_resumes_on_other_servers_and_in_one_process(job, tmp_path):
    def train(stop, folder):
        model, optimizer = started(dist.CountFilterEntry(4))
        kept = dist.Checkpointer(tmp_path / folder, model=model, optimizer=optimizer)
        take_steps(model, optimizer, range(kept.resume(), stop))
        kept.save(stop)
        return stopped(values_of(model))

    with Ranks(1) as alone:
        (expected,) = alone.run(train, 7, "unbroken")
        job(2, 2, train, 2, "resumed")
        job(3, 3, train, 4, "resumed")
        alone.run(train, 5, "resumed")
    torch.testing.assert_close(job(1, 2, train, 7, "resumed")[0], expected, atol=1e-5, rtol=1e-4)

    def read():
        return stopped(Clicks(dist.CountFilterEntry(4)).table.eval()(IDS[:, None]))

    def serve():
        fleet.init_server(tmp_path / "unbroken" / "step-00000007")
        fleet.run_server()

    assert torch.equal(job(2, 1, read, serve=serve)[0], expected[0])


def caught(function, *arguments):
    with pytest.raises(OarlockError) as error:
        function(*arguments)
    return str(error.value)


def test_trainers_that_disagree_are_told_how(job):
    def train():
        model, optimizer = started()
        optimizer.param_groups[0]["lr"] = 1 + fleet.worker_index()
        return stopped(caught(take_steps, model, optimizer, [0]))

    for message in job(2, 2, train):
        assert "trainer 1: a backward pass at the learning rates [2.0]" in message


def test_a_table_is_never_trained_apart_by_mistake(job, ranks):
    def train():
        (model := Clicks())(*batch(0)).backward()
        return stopped(caught(optim.SGD(model.parameters(), 1).step))

    assert "fleet.distributed_optimizer" in job(1, 2, train)[0]
    assert "--server_num" in ranks(2).run(train)[0]


def test_a_server_answers_nobody_without_the_secret(job):
    def train():
        secret, os.environ["OARLOCK_SECRET"] = os.environ["OARLOCK_SECRET"], "a guess"
        message = caught(fleet.init_worker)
        os.environ["OARLOCK_SECRET"] = secret
        return stopped(message)

    assert "secret" in job(1, 1, train)[0]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: setattr(x, "async_", True), "a_sync"),
        (lambda x: setattr(x, "a_sync_configs", {"k_step": 2}), "k_steps"),
        (
            lambda x: (setattr(x, "a_sync_configs", {"k_steps": 2}), fleet.init(strategy=x)),
            "a_sync",
        ),
        (lambda x: fleet.run_server(), "is a trainer"),
        (lambda x: fleet.distributed_optimizer(Clicks()), "Expected an optimizer"),
    ],
)
def test_bad_input_is_named(mistake, words):
    assert words in caught(mistake, fleet.DistributedStrategy())


@pytest.mark.parametrize("source", ["loader", "dataset"])
def test_shares_that_were_dealt_are_weighted_unasked(job, tmp_path, source):
    def places_by_server(ids, clicks):
        if source == "loader":  # of 4, 3 and 3 samples, and then of 1 and none
            data = torch.utils.data.TensorDataset(ids, clicks)
            return dist.shard_dataloader(torch.utils.data.DataLoader(data, 10))
        lines = [
            f"3 {' '.join(map(str, x.tolist()))} 1 {y}" for x, y in zip(ids, clicks, strict=True)
        ]
        own = lines[fleet.worker_index() :: fleet.worker_num()]
        (file := tmp_path / str(os.getpid())).write_text("\n".join(own))
        dataset = dist.QueueDataset()
        dataset.init(batch_size=ROWS, use_var=[dist.Slot("ids", lod_level=1), dist.Slot("click")])
        dataset.set_filelist([file])
        return ((each["ids"], each["click"][:, 0]) for each in dataset)

    def train():
        model, optimizer = started(make=lambda x: optim.SGD(x, 0.01))
        gradients = []
        for ids, clicks in places_by_server(*batch(0)):
            model(ids, clicks).backward()
            gradients.append([each.grad.clone() for each in model.parameters()])
            optimizer.step()
            optimizer.zero_grad()
        return stopped((gradients, values_of(model)))

    with Ranks(1) as alone:
        (expected,) = alone.run(train)
    for each in job(1, 3, train):
        torch.testing.assert_close(each, expected, atol=1e-5, rtol=1e-4)
