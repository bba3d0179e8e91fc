import itertools
import random
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import oarlock.distributed as dist
from oarlock.distributed import ProcessMesh, Replicate, Shard
from oarlock.distributed import unshard_dtensor as whole
from oarlock.parallel import uneven

SAVED_BY_VERSION_1 = Path(__file__).with_name("loader-state-1.pt")


class Numbers(Dataset):
    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return {"id": index, "x": torch.full((2,), float(index)), "name": str(index)}


class Stream(IterableDataset):
    def __iter__(self):
        return (Numbers(13)[index] for index in random.sample(range(13), 13))


def shuffled(**options):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return DataLoader(Numbers(13), 4, shuffle=True, generator=generator, **options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def joined(by_rank):
    return [list(itertools.chain(*shares)) for shares in zip(*by_rank, strict=True)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"drop_last": True}], ids=str)
def test_the_shares_make_up_one_processes_batches(ranks, options):
    def on_each_rank():
        loader, plain = dist.shard_dataloader(shuffled(**options)), shuffled(**options)
        assert len(loader) == len(plain)
        batches = [*loader, *loader]
        assert all(each["x"].shape == (len(each["name"]), 2) for each in batches)
        if not options:
            assert loader.dataset.read == list(itertools.chain(*ids(batches)))
        return ids(batches), ids([*plain, *plain])

    shares, plain = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert joined(shares) == plain[0]
    assert [len(each[0]) for each in shares] == [2, 1, 1]


def test_a_short_last_batch_trains_as_in_one_process(ranks):
    def train(sharded):
        torch.manual_seed(0)
        loader = DataLoader(Numbers(13), 6, shuffle=True)
        loader = dist.shard_dataloader(loader) if sharded else loader
        model = dist.DataParallel(torch.nn.Linear(2, 1)) if sharded else torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for batch in loader:
            loss = model(batch["x"]).square().mean()
            (dist.weighted_mean(loss, len(batch["x"])) if sharded else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_close(ranks(3, "shm").run(train, True), [train(False)] * 3)


@pytest.mark.parametrize(
    ("rows", "is_weighed", "expected"), [(13, False, 1), (12, False, 0), (13, True, 0)]
)
def test_uneven_shares_that_are_not_weighed_are_pointed_out_once(ranks, rows, is_weighed, expected):
    def train():
        vars(uneven.SHARES).clear()  # as in a new process
        loader = dist.shard_dataloader(DataLoader(Numbers(rows), 6))
        model = dist.DataParallel(torch.nn.Linear(2, 1))
        with warnings.catch_warnings(record=True, action="always") as caught:
            for batch in itertools.chain(loader, loader):
                loss = model(batch["x"]).mean()
                (dist.weighted_mean(loss, len(batch["x"])) if is_weighed else loss).backward()
        return sum("weighted_mean" in str(each.message) for each in caught)

    assert ranks(3, "shm").run(train) == [expected] * 3


def seeded_apart(kind):
    """The ranks' own generators all differ."""
    random.seed(dist.get_rank())
    torch.manual_seed(dist.get_rank())
    loader = (
        DataLoader(Stream(), 4) if kind == "stream" else DataLoader(Numbers(13), 4, shuffle=True)
    )
    return dist.shard_dataloader(loader)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("stop", [0, 2, 4, 5])
def test_resuming_on_another_number_of_ranks(ranks, kind, stop):
    def unbroken():
        loader, batches = seeded_apart(kind), []
        states = [loader.state_dict()]
        for _ in range(3):
            for batch in loader:
                torch.rand(dist.get_rank() + 1)
                batches.append(batch)
                states.append(loader.state_dict())
        return ids(batches), states[stop]

    def resumed(state):
        torch.manual_seed(99)
        loader = seeded_apart(kind)
        loader.load_state_dict(state)
        return ids(batch for _ in range(loader.epoch, 3) for batch in loader)

    shares, states = zip(*ranks(2, "shm").run(unbroken), strict=True)
    everything = joined(shares)
    assert sorted(itertools.chain(*everything[:4])) == list(range(13))
    assert everything[:4] != everything[4:8]
    assert joined(ranks(3, "shm").run(resumed, states[1])) == everything[stop:]


def test_state_of_version_1_loads(ranks):
    def on_each_rank():
        loader = seeded_apart("indexed")
        expected = ids([*loader, *loader, *loader])[6:]
        loader.load_state_dict(state := torch.load(SAVED_BY_VERSION_1))
        assert ids([*loader, *loader]) == expected
        with pytest.raises(ValueError, match="saved with batch_size = 4, and now has 5"):
            dist.shard_dataloader(DataLoader(Numbers(13), 5)).load_state_dict(state)
        with pytest.raises(ValueError, match="version 1"):
            loader.load_state_dict(state | {"version": 2})

    ranks(2, "shm").run(on_each_rank)


def test_breaking_off_an_epoch_starts_the_next(ranks):
    def on_each_rank():
        loader = seeded_apart("indexed")
        return ids([next(iter(loader))]) != ids(loader)[:1], loader.epoch

    assert ranks(1, "shm").run(on_each_rank) == [(True, 2)]


def test_distributed_batches(ranks):
    def on_each_rank():
        mesh = ProcessMesh([[3, 1], [0, 2]], ["dp", "tp"])
        loader = dist.shard_dataloader(DataLoader(Numbers(7), 3), mesh, shard_dims="dp")
        for batch, expected in zip(loader, DataLoader(Numbers(7), 3), strict=True):
            assert batch["x"].placements == (Shard(0), Replicate())
            assert_close(whole(batch["x"]), expected["x"])
        return loader.dataset.read

    assert ranks(4, "shm").run(on_each_rank) == [[2, 5], [0, 1, 3, 4, 6]] * 2


def test_each_item_may_have_its_own_mesh(ranks):
    def on_each_rank():
        meshes = [ProcessMesh([0, 1]), ProcessMesh([1, 2])]
        loader = dist.shard_dataloader(DataLoader(Numbers(5), 4), meshes, ["x", "id"], [0, None])
        return [
            (batch["x"].to_local().numel(), batch["id"].to_local().tolist()) for batch in loader
        ]

    assert ranks(4, "shm").run(on_each_rank) == [
        [(4, []), (2, [])],
        [(4, [0, 1, 2, 3]), (0, [4])],
        [(0, [0, 1, 2, 3]), (0, [4])],
        [(0, []), (0, [])],
    ]


@pytest.mark.parametrize("mesh", [None, ProcessMesh([0, 1, 2])], ids=["plain", "distributed"])
def test_a_dataset_that_is_split_unevenly(ranks, mesh):
    def on_each_rank():
        own = DataLoader(
            [Numbers(9)[index] for index in [[0, 1, 2], [], [3, 4, 5, 6, 7]][dist.get_rank()]], 2
        )
        loader = dist.shard_dataloader(own, mesh, None, mesh and 0, is_dataset_splitted=True)
        return len(loader), [whole(batch["id"]).tolist() for batch in loader]

    lengths, shares = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert lengths == (3, 3, 3)
    assert (shares[1] if mesh else joined(shares)) == [[0, 1, 3, 4], [2, 5, 6], [7]]


def test_mistakes_are_explained(ranks):
    def on_each_rank():
        data, mesh = Numbers(4), ProcessMesh([0, 1])
        with pytest.raises(ValueError, match="shared out twice"):
            dist.shard_dataloader(DataLoader(data, sampler=DistributedSampler(data)))
        with pytest.raises(RuntimeError, match=r"have \[4, 2\] batches"):
            dist.shard_dataloader(DataLoader(data, 1 + dist.get_rank()))
        ragged = DataLoader([1, 2], 2, collate_fn=lambda sizes: torch.zeros(len(sizes), max(sizes)))
        with pytest.raises(ValueError, match="pad to a fixed length"):
            list(dist.shard_dataloader(ragged, mesh, shard_dims=0))
        with pytest.raises(ValueError, match="does not fit a batch"):
            list(dist.shard_dataloader(DataLoader(data, 2), [mesh, mesh]))

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("workers", [0, 1])
def test_augmentation_agrees_between_replicas_only(ranks, workers):
    def noisy(samples):
        return torch.rand(len(samples)) + random.random()

    def on_each_rank():
        torch.manual_seed(dist.get_rank() % 2)
        plain = DataLoader(range(4), 4, collate_fn=noisy, num_workers=workers)
        (batch,) = dist.shard_dataloader(plain, ProcessMesh([[0, 1], [2, 3]]), shard_dims=0)
        return batch.to_local().tolist()

    a, b, c, d = ranks(4, "shm").run(on_each_rank)
    assert a == b != c == d


def test_batches_that_are_not_tensors_of_rows(ranks):
    def on_each_rank():
        time_first = DataLoader(range(1), 2, collate_fn=lambda samples: torch.ones(5, len(samples)))
        if dist.get_rank():
            with pytest.raises(ValueError, match="one row for each sample"):
                list(dist.shard_dataloader(time_first))
        else:
            list(dist.shard_dataloader(time_first))
        return list(dist.shard_dataloader(DataLoader(range(3), 2, collate_fn=list)))

    assert ranks(2, "shm").run(on_each_rank) == [[[0], [2]], [[1], []]]
