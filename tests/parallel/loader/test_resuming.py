"""A resumed loader goes on as the unbroken one would."""

import copy
import itertools
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import oarlock.distributed as dist
from oarlock import OarlockError

HERE = Path(__file__).parent
EPOCHS = 3


class Noisy(Dataset):
    def __init__(self):
        self.own = np.random.default_rng()

    def __len__(self):
        return 10

    def __getitem__(self, index):
        noise = torch.rand(()).item() + random.random() + np.random.rand() + self.own.random()
        return index + noise / 4


class Stream(IterableDataset):
    def __iter__(self):
        return (index + torch.rand(()).item() for index in random.sample(range(10), 10))


class Rotating:
    """Counts the epochs by itself."""

    epoch = 0

    def __len__(self):
        return 10

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(range(10), self.epoch).tolist())


class Jitter:
    def __init__(self):
        self.own = random.Random(0)

    def __call__(self, samples):
        return torch.tensor(samples) + (torch.rand(len(samples)) + self.own.random()) / 2


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
LOADERS = {
    "indexed": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 4),
    "collation": lambda: DataLoader(range(10), 4, shuffle=True, collate_fn=Jitter()),
    "sampler": lambda: DataLoader(Noisy(), 4, sampler=Rotating()),
    "generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator()),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, **PERSISTENT),
    "collating workers": lambda: DataLoader(range(10), 4, collate_fn=Jitter(), **PERSISTENT),
    "stream in workers": lambda: DataLoader(Stream(), 4, **PERSISTENT),
}


def seeded_apart(make, seed=0, **options):
    for seed_with in (random.seed, np.random.seed, torch.manual_seed):
        seed_with(seed + dist.get_rank())
    return dist.shard_dataloader(make(), **options)


def rest_of(loader):
    return (batch.tolist() for _ in range(loader.epoch, EPOCHS) for batch in loader)


def joined(by_rank):
    return [list(itertools.chain(*local_batches)) for local_batches in zip(*by_rank, strict=True)]


def unbroken(kind, **options):
    loader, batches = seeded_apart(LOADERS[kind], **options), []
    states = [copy.deepcopy(loader.state_dict())]
    for batch in rest_of(loader):
        torch.rand(dist.get_rank() + 1)
        batches.append(batch)
        states.append(copy.deepcopy(loader.state_dict()))
    return batches, states


def resumed(kind, state, **options):
    loader = seeded_apart(LOADERS[kind], 99, **options)
    loader.load_state_dict(state)
    return list(rest_of(loader))


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=[pytest.mark.thorough] * ("workers" in x)) for x in LOADERS]
)
def test_augmentation_is_the_unbroken_runs_on_any_ranks(ranks, kind):
    local_batches, states = zip(*ranks(2, "shm").run(unbroken, kind), strict=True)
    everything = joined(local_batches)
    assert sorted(int(x) for x in itertools.chain(*everything[:3])) == list(range(10))
    assert len(set(itertools.chain(*everything))) == 10 * EPOCHS
    for stop in (0, 2, 3, 4):
        assert joined(ranks(3, "shm").run(resumed, kind, states[1][stop])) == everything[stop:]


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_a_split_dataset_resumes_on_each_rank(ranks, kind):
    def on_each_rank():
        batches, states = unbroken(kind, is_dataset_splitted=True)
        for stop in (0, 2, 4):
            assert resumed(kind, states[stop], is_dataset_splitted=True) == batches[stop:]

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize("steps", [0, 4])
def test_a_checkpoint_holds_the_state(ranks, tmp_path, steps):
    def run(seed, is_saving):
        loader = seeded_apart(LOADERS["collation"], seed)
        checkpointer = dist.Checkpointer(tmp_path, loader=loader)
        checkpointer.resume()
        batches = rest_of(loader)
        if is_saving:
            list(itertools.islice(batches, steps))
            checkpointer.save(steps + 1)
            checkpointer.wait()
        return list(batches)

    expected = joined(ranks(2, "shm").run(run, 0, True))
    assert joined(ranks(3, "shm").run(run, 99, False)) == expected


def test_an_order_that_cannot_be_drawn_again_is_refused(ranks):
    class Unseeded(Rotating):
        def __iter__(self):
            return iter(random.Random().sample(range(1000), 1000))

    def on_each_rank():
        loader = dist.shard_dataloader(DataLoader(range(1000), 8, sampler=Unseeded()))
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(OarlockError, match="does not repeat the 1 batches"):
            next(iter(loader))

    ranks(3, "shm").run(on_each_rank)


def shuffled():
    return DataLoader(range(13), 4, shuffle=True)


@pytest.mark.parametrize("version", [1, 2])
def test_released_states_load(ranks, version):
    """Both were saved after the sixth batch."""

    def on_each_rank():
        expected = list(rest_of(seeded_apart(shuffled)))[6:]
        state = torch.load(HERE / f"loader-state-{version}.pt")
        for _ in range(2):
            (loader := seeded_apart(shuffled, 99)).load_state_dict(state)
            state = loader.state_dict()
            assert state["version"] == 2
            assert list(rest_of(loader)) == expected
        with pytest.raises(ValueError, match="saved with batch_size = 4, and now has 5"):
            dist.shard_dataloader(DataLoader(range(13), 5)).load_state_dict(state)
        with pytest.raises(ValueError, match="version up to 2"):
            loader.load_state_dict(state | {"version": 3})

    ranks(3, "shm").run(on_each_rank)


class SeedsItselfOnFirstUse:
    def __init__(self):
        self.generator = self.made_in = None

    def __call__(self, samples):
        if self.made_in != os.getpid():
            self.generator, self.made_in = torch.Generator().manual_seed(3), os.getpid()
        return torch.rand(len(samples), generator=self.generator)


def test_a_collator_that_makes_its_generator_on_first_use_is_resumed(ranks):
    def make():
        plain = DataLoader(range(18), batch_size=6, collate_fn=SeedsItselfOnFirstUse())
        return dist.shard_dataloader(plain)

    def on_each_rank():
        next(batches := iter(unbroken := make()))
        (resumed := make()).load_state_dict(unbroken.state_dict())
        assert torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))

    ranks(3).run(on_each_rank)
