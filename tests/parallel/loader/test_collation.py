"""Whatever `collate_fn` does, the ranks' batches make up the one that one process would have."""

import dataclasses
import itertools
import random

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset

import oarlock.distributed as dist
from oarlock.parallel.loader.api import first_batch
from oarlock.parallel.trees import leaves, map_leaves

# In batches of 7, 7 and 2, so three ranks' local batches are uneven, and the last is empty.
TEXTS = [torch.arange(1, 2 + index * 5 % 7) + 10 * index for index in range(16)]


class Texts(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return len(TEXTS)

    def __getitem__(self, index):
        self.read.append(index)
        return TEXTS[index]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TEXTS)


@dataclasses.dataclass
class Padded:
    ids: torch.Tensor
    width: int


def padded(texts):
    return pad_sequence(texts, batch_first=True)


def counted(texts):
    return {"ids": (ids := padded(texts)), "tokens": (ids > 0).sum()}


def end_to_end(texts):
    return torch.cat(texts), torch.tensor([0, *map(len, texts)]).cumsum(0)


def in_rows(local_batches, dim=0):
    return torch.cat(local_batches, dim)


def in_lists(local_batches):
    return list(itertools.chain(*local_batches))


def with_counts_added(local_batches):
    assert all(each["tokens"] == (each["ids"] > 0).sum() for each in local_batches)
    return {
        "ids": in_rows([x["ids"] for x in local_batches]),
        "tokens": sum(x["tokens"] for x in local_batches),
    }


def by_offsets(local_batches):
    texts = [ids[a:b] for ids, offsets in local_batches for a, b in itertools.pairwise(offsets)]
    return end_to_end(texts)


#: Each with the way to put the ranks' plain local batches together again.
COLLATIONS = {
    "padding": (padded, in_rows),
    "time first": (pad_sequence, lambda local_batches: in_rows(local_batches, 1)),
    "token count": (counted, with_counts_added),
    "dropped samples": (lambda texts: padded([x for x in texts if len(x) % 3 != 0]), in_rows),
    "sorted": (lambda texts: padded(sorted(texts, key=len)), in_rows),
    "normalised": (lambda texts: (ids := padded(texts)) / ids.max(), in_rows),
    "random masks": (lambda texts: (x := padded(texts)) * torch.rand(x.shape), in_rows),
    "images": (lambda texts: [each.expand(3, 2, -1) for each in texts], in_lists),
    "dicts": (lambda texts: [{"ids": each} for each in texts], in_lists),
    "detection": (
        lambda texts: tuple(zip(*((x.expand(3, -1), {"boxes": x}) for x in texts), strict=True)),
        lambda local_batches: tuple(
            tuple(in_lists(each)) for each in zip(*local_batches, strict=True)
        ),
    ),
    "dataclass": (
        lambda texts: Padded(ids := padded(texts), ids.shape[1]),
        lambda local_batches: Padded(
            in_rows([each.ids for each in local_batches]), local_batches[-1].width
        ),
    ),
    "offsets": (end_to_end, by_offsets),
}
SOURCES = {"indexed": Texts, "stream": Stream}


def plain_loader(source, name, **options):
    torch.manual_seed(0)
    return DataLoader(SOURCES[source](), 7, collate_fn=COLLATIONS[name][0], **options)


def gathered(batch):
    return map_leaves(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, batch)


def assert_same(batches, expected):
    assert [type(each) for each in batches] == [type(each) for each in expected]
    assert_close(list(leaves(batches)), list(leaves(expected)), rtol=0, atol=0)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", COLLATIONS)
def test_plain_local_batches_make_up_the_batch(ranks, source, name):
    def on_each_rank():
        return list(dist.shard_dataloader(plain_loader(source, name)))

    local_batches = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert_same([*map(COLLATIONS[name][1], local_batches)], list(plain_loader(source, name)))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", COLLATIONS)
@pytest.mark.parametrize("is_for_to_static", [False, True])
@pytest.mark.quick_with(source="indexed", is_for_to_static=True)
def test_on_a_mesh_it_is_the_whole_batch(ranks, source, name, is_for_to_static):
    def on_each_rank():
        expected, mesh = list(plain_loader(source, name)), dist.ProcessMesh([0, 1, 2])
        if is_for_to_static:
            loader = dist.shard_dataloader(plain_loader(source, name))
            loader._distribute_over(mesh)
        else:
            loader = dist.shard_dataloader(plain_loader(source, name), mesh, shard_dims=0)
        if source == "indexed":
            assert_same([gathered(first_batch(loader))], expected[:1])
        assert_same([*map(gathered, loader)], expected)

    ranks(3, "shm").run(on_each_rank)


def test_each_sample_is_read_by_one_rank(ranks):
    def on_each_rank():
        list(loader := dist.shard_dataloader(plain_loader("indexed", "token count")))
        return loader.dataset.read

    reads = ranks(3, "shm").run(on_each_rank)
    assert reads == [[0, 1, 2, 7, 8, 9, 14], [3, 4, 10, 11, 15], [5, 6, 12, 13]]


@pytest.mark.parametrize("source", SOURCES)
def test_workers_change_nothing(ranks, source):
    def on_each_rank():
        loader = dist.shard_dataloader(plain_loader(source, "padding", num_workers=1))
        return list(loader)

    local_batches = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert_close([*map(in_rows, local_batches)], list(plain_loader(source, "padding")))


def test_a_split_dataset_is_collated_as_one_on_a_mesh(ranks):
    def on_each_rank():
        own = DataLoader([TEXTS[:3], [], TEXTS[3:8]][dist.get_rank()], 4, collate_fn=counted)
        loader = dist.shard_dataloader(own, dist.ProcessMesh([0, 1, 2]), None, 0, True)
        assert_close([*map(gathered, loader)], [counted(TEXTS[:7]), counted(TEXTS[7:8])])

    ranks(3, "shm").run(on_each_rank)


def test_an_unseeded_collation_is_the_first_ranks(ranks):
    def on_each_rank():
        noisy = DataLoader(range(4), 4, collate_fn=lambda _: torch.tensor(random.Random().random()))
        return float(next(iter(dist.shard_dataloader(noisy, dist.ProcessMesh([0, 1, 2])))))

    assert len(set(ranks(3, "shm").run(on_each_rank))) == 1


def test_samples_that_cannot_be_sent_are_read_by_all(ranks):
    def on_each_rank():
        calls = [lambda each=each: each for each in TEXTS]
        plain = DataLoader(calls, 7, collate_fn=lambda x: padded([each() for each in x]))
        return list(dist.shard_dataloader(plain))

    local_batches = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert_close([*map(in_rows, local_batches)], list(plain_loader("indexed", "padding")))


def test_batches_that_the_dataset_makes_are_sharded_or_refused(ranks):
    def on_each_rank():
        images = DataLoader([[torch.ones(3, 2), torch.ones(3, 4)]], None)
        with pytest.raises(ValueError, match="may be its samples or its fields"):
            list(dist.shard_dataloader(images))
        pairs = DataLoader([(torch.arange(4), {"name": list("abcd")})], None)
        return [(x.tolist(), y["name"]) for x, y in dist.shard_dataloader(pairs)]

    assert ranks(3, "shm").run(on_each_rank) == [
        [([0, 1], ["a", "b"])],
        [([2], ["c"])],
        [([3], ["d"])],
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("masks", [False, True], ids=["padding", "masking"])
def test_transformers_collators(ranks, masks):
    def make():
        import tokenizers
        import transformers

        words = {"<pad>": 0, "<mask>": 1} | {str(each): each for each in range(2, 200)}
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>")),
            pad_token="<pad>",
            mask_token="<mask>",
        )
        collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm=masks, mlm_probability=0.5
        )
        torch.manual_seed(0)
        samples = [{"input_ids": each.tolist()} for each in TEXTS]
        return DataLoader(samples, 7, shuffle=True, collate_fn=collator)

    def on_each_rank():
        loader = dist.shard_dataloader(make())
        return [dict(batch) for _ in range(2) for batch in loader]

    local_batches = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    batches = [{key: in_rows([x[key] for x in each]) for key in each[0]} for each in local_batches]
    plain = make()
    assert_close(batches, [dict(batch) for _ in range(2) for batch in plain])


@pytest.mark.parametrize("way", ["to_static", "DataParallel"])
def test_padding_and_a_token_count_train_as_in_one_process(ranks, way):
    class Model(torch.nn.Embedding):
        def forward(self, ids, tokens):
            rows = super().forward(ids)
            # The mean runs over the padding too, so its width matters.
            return ((rows - rows.mean(1, keepdim=True)).square().sum(2) * (ids > 0)).sum() / tokens

    def train(way):
        loader = plain_loader("indexed", "token count")
        loader = dist.shard_dataloader(loader) if way else loader
        optimizer = torch.optim.SGD((model := Model(200, 3)).parameters(), 0.5)
        if way == "to_static":
            step = dist.to_static(model, loader, lambda loss: loss, optimizer)
            return [step(**batch) for batch in loader], dist.unshard_dtensor(model.weight).detach()
        losses, wrapped = [], dist.DataParallel(model) if way else model
        for batch in loader:
            loss = wrapped(**batch)
            losses.append(loss := dist.weighted_mean(loss, batch["tokens"]) if way else loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return [each.detach() for each in losses], model.weight.detach()

    assert_close(ranks(3, "shm").run(train, way), [train(None)] * 3)
