"""Which samples each rank reads, and in what order."""

import itertools
import os
import queue
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import oarlock.distributed as dist
from oarlock import OarlockError
from oarlock.distributed import ProcessMesh, Replicate, Shard
from oarlock.distributed import unshard_dtensor as whole


class Numbers(Dataset):
    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return {"id": index, "x": torch.full((2,), float(index)), "name": str(index)}


def shuffled(**options):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return DataLoader(Numbers(13), 4, shuffle=True, generator=generator, **options)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def joined(by_rank):
    return [list(itertools.chain(*local_batches)) for local_batches in zip(*by_rank, strict=True)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"drop_last": True}], ids=str)
def test_the_local_batches_make_up_one_processes_batches(ranks, options):
    def on_each_rank():
        loader, plain = dist.shard_dataloader(shuffled(**options)), shuffled(**options)
        assert len(loader) == len(plain)
        batches = [*loader, *loader]
        assert all(each["x"].shape == (len(each["name"]), 2) for each in batches)
        if not options:
            assert loader.dataset.read == list(itertools.chain(*ids(batches)))
        return ids(batches), ids([*plain, *plain])

    local_batches, plain = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert joined(local_batches) == plain[0]
    assert [len(each[0]) for each in local_batches] == [2, 1, 1]


def test_breaking_off_an_epoch_starts_the_next(ranks):
    def on_each_rank():
        loader = dist.shard_dataloader(shuffled())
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

    lengths, local_batches = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert lengths == (3, 3, 3)
    assert (local_batches[1] if mesh else joined(local_batches)) == [[0, 1, 3, 4], [2, 5, 6], [7]]


def test_bad_arguments_are_explained(ranks):
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * each for each in super().__iter__())

    def on_each_rank():
        data, mesh = Numbers(4), ProcessMesh([0, 1])
        with pytest.raises(ValueError, match="sharded twice"):
            dist.shard_dataloader(DataLoader(data, sampler=DistributedSampler(data)))
        with pytest.raises(RuntimeError, match=r"have \[4, 2\] batches"):
            dist.shard_dataloader(DataLoader(data, 1 + dist.get_rank()))
        with pytest.raises(TypeError, match="Doubling has an __iter__ of its own"):
            dist.shard_dataloader(Doubling(data))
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


class Unseeded:
    def __len__(self):
        return 4

    def __iter__(self):
        return (
            each.tolist() for each in np.array_split(np.random.default_rng().permutation(30), 4)
        )


class SeededByRank(Unseeded):
    def __init__(self):
        self.random = random.Random(dist.get_rank())

    def __iter__(self):
        order = self.random.sample(range(30), 30)
        return (order[start : start + 8] for start in range(0, 30, 8))


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(30), batch_sampler=Unseeded()),
        lambda: DataLoader(range(30), batch_sampler=SeededByRank()),
        lambda: DataLoader(range(30), 8, sampler=random.Random().sample(range(30), 30)),
        lambda: DataLoader(Stream(lambda: random.Random().sample(range(30), 30)), 8),
        lambda: DataLoader(Stream(lambda: np.random.permutation(30)), 8),
    ],
    ids=["unseeded", "seeded by rank", "list", "unseeded stream", "stream"],
)
def test_ranks_that_would_draw_other_orders_are_brought_into_step(ranks, make):
    def on_each_rank():
        np.random.seed(dist.get_rank())
        loader = dist.shard_dataloader(make())
        return [torch.cat(list(loader)).tolist() for _ in range(2)]

    for epoch in joined(ranks(3, "shm").run(on_each_rank)):
        assert sorted(epoch) == list(range(30))


def test_draws_with_replacement_are_the_first_ranks(ranks):
    def on_each_rank():
        torch.manual_seed(dist.get_rank())
        plain = DataLoader(range(30), 8, sampler=WeightedRandomSampler(range(30), 20))
        local_batches = [each.tolist() for each in dist.shard_dataloader(plain)]
        torch.manual_seed(0)
        return local_batches, [each.tolist() for each in plain]

    local_batches, plain = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert joined(local_batches) == plain[0]


class ByEnvironment(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return 3 * index + int(os.environ["RANK"]), torch.rand(())


def own(count=18):
    return range(dist.get_rank(), count, 3)


PER_RANK = {
    "nested sampler": lambda: DataLoader(
        range(18), batch_sampler=BatchSampler(DistributedSampler(range(18)), 4, False)
    ),
    "own sampler": lambda: DataLoader(range(18), 4, sampler=SubsetRandomSampler(own())),
    "sliced dataset": lambda: DataLoader(list(own()), 4),
    "dataset that asks": lambda: DataLoader(
        ByEnvironment(), 4, collate_fn=lambda x: torch.tensor([i for i, _ in x])
    ),
    "stream": lambda: DataLoader(Stream(own), 4),
}


@pytest.mark.parametrize("kind", PER_RANK)
def test_data_that_is_per_rank_is_never_split_again(ranks, kind):
    def on_each_rank():
        with pytest.raises(OarlockError, match="is_dataset_splitted=True"):
            next(iter(dist.shard_dataloader(PER_RANK[kind]())))
        loader = dist.shard_dataloader(PER_RANK[kind](), is_dataset_splitted=True)
        return torch.cat(list(loader)).tolist()

    assert sorted(itertools.chain(*ranks(3, "shm").run(on_each_rank))) == list(range(18))


class FromFile(Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return int(Path(self.path).read_text()) + index


class Unpicklable(FromFile):
    def __getitem__(self, index):
        return super().__getitem__(index), threading.Lock()


class PartlyDamaged(FromFile):
    def __getitem__(self, index):
        return super().__getitem__(index) // index


def test_datasets_that_look_alike_are_compared_by_their_samples(ranks, tmp_path):
    def on_each_rank():
        start = 1000 * dist.get_rank()
        (path := tmp_path / f"part{start}").write_text(str(start))
        alike_at_first = {index: index + start * (index > 8) for index in range(64)}
        for data in (FromFile(path), Unpicklable(path), PartlyDamaged(path), alike_at_first):
            with pytest.raises(OarlockError, match="is_dataset_splitted=True"):
                next(iter(dist.shard_dataloader(DataLoader(data, 4, collate_fn=list))))

    ranks(3, "shm").run(on_each_rank)


def test_augmentation_that_cannot_be_seeded_is_not_taken_for_other_data(ranks):
    class Noisy(Numbers):
        def __getitem__(self, index):
            return index, random.SystemRandom().random()

    def on_each_rank():
        return [x.tolist() for x, _ in dist.shard_dataloader(DataLoader(Noisy(7), 7))]

    assert joined(ranks(3, "shm").run(on_each_rank)) == [list(range(7))]


class FromEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(self.epoch, self.epoch + 4))


@pytest.mark.parametrize(
    ("before_wrapping", "calls", "expected"),
    [
        (None, [None, None, None], [0, 1, 2]),
        (None, [5, None, 2], [5, 5, 2]),
        (None, [None, 0, 0], [0, 0, 0]),
        (5, [None, None, 7], [5, 5, 7]),
    ],
)
def test_the_scripts_own_set_epoch_holds(ranks, before_wrapping, calls, expected):
    def on_each_rank():
        sampler, batches = FromEpoch(), []
        if before_wrapping:
            sampler.set_epoch(before_wrapping)
        loader = dist.shard_dataloader(DataLoader(range(20), 4, sampler=sampler))
        for epoch in calls:
            if epoch is not None:
                sampler.set_epoch(epoch)
            batches += [each.tolist() for each in loader]
        return batches

    assert joined(ranks(3, "shm").run(on_each_rank)) == [[*range(x, x + 4)] for x in expected]


def test_per_rank_streams_of_few_distinct_values_are_noticed(ranks):
    def on_each_rank():
        labels = Stream(lambda: random.Random(dist.get_rank()).choices(range(5), k=200))
        with pytest.raises(OarlockError, match="is_dataset_splitted=True"):
            list(dist.shard_dataloader(DataLoader(labels, 8)))

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize(
    "options",
    [{}, {"collate_fn": torch.tensor}, {"num_workers": 1}],
    ids=["default", "custom", "workers"],
)
def test_a_bad_sample_raises_on_all_ranks_and_the_loop_goes_on(ranks, options):
    class Damaged(Numbers):
        def __getitem__(self, index):
            return {each: each for each in range(12) if each != 7}[index]

    def on_each_rank():
        batches = iter(dist.shard_dataloader(DataLoader(Damaged(12), 4, **options)))
        first = next(batches)
        with pytest.raises(KeyError, match="7"):
            next(batches)
        return [each.tolist() for each in (first, *batches)]

    assert joined(ranks(3, "shm").run(on_each_rank)) == [[0, 1, 2, 3], [8, 9, 10, 11]]


def test_a_thread_may_read_ahead_while_the_ranks_communicate(ranks, backend):
    def on_each_rank():
        loader, ready = dist.shard_dataloader(DataLoader(range(100), 4)), queue.Queue(2)
        threading.Thread(target=lambda: [*map(ready.put, itertools.chain(loader, [None]))]).start()
        totals = []
        while (batch := ready.get()) is not None:
            dist.all_reduce(total := batch.sum())
            totals.append(int(total))
        return totals

    assert ranks(3, backend).run(on_each_rank) == [list(range(6, 400, 16))] * 3


def test_a_sampler_that_is_its_own_iterator_is_not_rewound(ranks):
    class Rewinding:
        def __iter__(self):
            self.rest = iter([[0, 1, 2], [3, 4]])
            return self

        def __next__(self):
            return next(self.rest)

    def on_each_rank():
        loader = dist.shard_dataloader(DataLoader(range(5), batch_sampler=Rewinding()))
        return [each.tolist() for each in itertools.islice(loader, 3)]

    assert joined(ranks(3, "shm").run(on_each_rank)) == [[0, 1, 2], [3, 4]]
