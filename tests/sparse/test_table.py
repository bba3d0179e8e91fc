"""A table in one process, against plain dicts and PyTorch's own embeddings and optimizers."""

import copy
import io
import random

import numpy as np
import pytest
import torch
from torch import nn, optim

import oarlock.distributed as dist
import oarlock.fluid as fluid
from oarlock import OarlockError
from oarlock._native import ids as native
from oarlock.sparse.ids import IdIndex, add_rows, places_by_server
from oarlock.sparse.rows import Matrix

IDS = torch.tensor([0, -1, 2**63 - 1, -(2**63), 2**32, 7, 2**40 + 7])


def rows_of(table, ids=IDS):
    reader = copy.deepcopy(table).eval()
    reader.mode = None
    return reader(ids)


def twins(mode=None, **settings):
    """A table, and an ordinary embedding whose row i starts as that of `IDS[i]`."""
    table = dist.SparseEmbedding(3, init=("normal", 0, 1), **settings)
    weight = table(IDS).detach().clone()
    table.mode = mode
    if mode:
        return table, nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode=mode)
    return table, nn.Embedding.from_pretrained(weight, freeze=False)


@pytest.mark.parametrize("seed", range(6))
def test_the_index_numbers_ids_as_a_dict_does(seed):
    draw, index, expected = random.Random(seed), IdIndex(), {}
    stride = draw.choice([1, 2**20, 2**32, 2**47 + 1])
    for _ in range(30):
        size, adds = draw.choice([0, 1, 17, 3000]), draw.random() < 0.7
        ids = [draw.randint(-(2**14), 2**14) * stride for _ in range(size)]
        found = [
            expected.setdefault(x, len(expected)) if adds else expected.get(x, -1) for x in ids
        ]
        assert index.find(torch.tensor(ids, dtype=torch.int64), adds).tolist() == found
    assert index.ids().tolist() == list(expected)


def test_the_c_core_refuses_buffers_that_do_not_fit():
    index, ids, rows = native.Index(), np.arange(4), np.zeros((4, 2), "float32")
    for call in (
        lambda: index.find(ids, ids[:3].copy(), True),
        lambda: index.find(ids.astype("int32"), ids.copy(), True),
        lambda: index.read(0, ids),
        lambda: index.read(-1, ids[:0]),
        lambda: native.add_rows(rows, ids + 1, rows.copy(), 1.0),
        lambda: native.add_rows(rows, ids - 1, rows.copy(), 1.0),
        lambda: native.add_rows(rows, ids, rows[:, :1].copy(), 1.0),
        lambda: native.add_rows(rows, ids, rows.astype("float64"), 1.0),
        lambda: native.visit_rows(np.zeros((4, 5), "float32"), ids + 1, rows, rows.copy()),
        lambda: native.visit_rows(np.zeros((4, 4), "float32"), ids, rows, rows.copy()),
        lambda: native.visit_rows(rows, ids, rows.copy(), rows.copy()),
    ):
        with pytest.raises((ValueError, TypeError, IndexError)):
            call()


def test_rows_are_added_as_index_add_does():
    target, source, places = torch.randn(5, 9), torch.randn(40, 4), torch.randint(5, [40])
    expected = target[:, 2:6].index_add(0, places, source, alpha=-2)
    torch.testing.assert_close(add_rows(target[:, 2:6], places, source, -2), expected)


def test_ids_are_shared_out_evenly_and_as_in_every_release():
    assert [each.tolist() for each in places_by_server(IDS, 3)] == [[0, 1, 3], [2, 4, 5], [6]]
    sizes = [len(each) for each in places_by_server(torch.arange(30_000) * 3, 3)]
    assert max(sizes) < 1.05 * min(sizes)


def test_a_first_value_depends_on_the_seed_and_the_id_alone():
    first, second, other = (dist.SparseEmbedding(4, seed=each) for each in (1, 1, 2))
    second(torch.arange(1000))
    assert torch.equal(first(IDS), second(IDS.flip(0)).flip(0))
    assert (first(IDS) != other(IDS)).all()
    values = dist.SparseEmbedding(8, init=("normal", 3, 2))(torch.arange(5000)).detach()
    assert (values.mean(), values.std()) == pytest.approx((3, 2), abs=0.05)
    assert (values.T.corrcoef() - torch.eye(8)).abs().max() < 0.06


@pytest.mark.parametrize(
    "make",
    [
        lambda x: optim.SGD(x, 0.1),
        lambda x: optim.SGD(x, 0.1, weight_decay=0.1, maximize=True),
        lambda x: optim.Adagrad(x, 0.1, initial_accumulator_value=0.3),
        lambda x: optim.Adam(x, 0.1, (0.8, 0.9), weight_decay=0.1),
        lambda x: optim.AdamW(x, 0.1, weight_decay=0.1),
    ],
)
def test_each_row_is_trained_as_a_parameter_of_its_own(make):
    table, plain = twins()
    rows = [nn.Parameter(each.clone()) for each in plain.weight.detach()]
    optimizers = make(table.parameters()), make(rows)
    schedules = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    torch.manual_seed(0)
    for _ in range(6):
        for places in torch.randint(len(IDS), [2, 3]):  # two backward passes to a step
            table(IDS[places]).sin().sum().backward()
            torch.stack([rows[each] for each in places]).sin().sum().backward()
        norms = [nn.utils.clip_grad_norm_(each, 1.5) for each in (table.parameters(), rows)]
        torch.testing.assert_close(*norms)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    torch.testing.assert_close(rows_of(table), torch.stack(rows))


@pytest.mark.parametrize("to_none", [True, False])
def test_zero_grad_drops_the_gradient(to_none):
    table, plain = twins()
    for model, ids in (table, IDS), (plain, torch.arange(len(IDS))):
        optimizer = optim.SGD(model.parameters(), 1)
        model(ids[:4]).sum().backward()
        optimizer.zero_grad(to_none)
        model(ids[3:]).sum().backward()
        optimizer.step()
    torch.testing.assert_close(rows_of(table), plain.weight)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("form", ["offsets", "lod", "list", "padded"])
def test_pooling_is_embedding_bags(mode, form):
    table, plain = twins(mode, padding_idx=99)
    places, offsets = torch.tensor([1, 2, 2, 5, 0]), torch.tensor([0, 3, 3, 4])
    lod = fluid.LoDTensor(IDS[places, None], [[0, 3, 3, 4, 5]])
    padded = nn.utils.rnn.pad_sequence(list(IDS[places].split([3, 0, 1, 1])), True, 99)
    pooled = {
        "offsets": lambda: table(IDS[places], offsets),
        "lod": lambda: table(lod),
        "list": lambda: table([IDS[None, :2], lod])[1],
        "padded": lambda: table(padded),
    }[form]()
    torch.testing.assert_close(pooled, expected := plain(places, offsets))
    for model, result in (table, pooled), (plain, expected):
        result.sin().sum().backward()
        optim.SGD(model.parameters(), 1).step()
    torch.testing.assert_close(rows_of(table), plain.weight)
    assert table.num_rows == len(IDS)


def test_evaluation_changes_nothing_and_reads_unknown_ids_as_zeros():
    table = dist.SparseEmbedding(2, entry=dist.CountFilterEntry(2))
    table(torch.tensor([5, 5, 6]))
    for _ in range(3):
        rows = table.eval()(torch.tensor([5, 6, 7]))
    assert rows.any(1).tolist() == [True, False, False]
    assert not rows.requires_grad
    assert table.train()(torch.tensor([6, 7])).any(1).tolist() == [True, False]


def test_an_id_that_waits_has_no_row_and_its_gradient_is_dropped():
    table, free = dist.SparseEmbedding(2, entry=dist.CountFilterEntry(3)), dist.SparseEmbedding(2)
    optimizer = optim.SGD(table.parameters(), 1)
    for _ in range(2):
        (rows := table(IDS)).sum().backward()
        optimizer.step()
        assert (table.num_rows, rows.any()) == (0, False)
    torch.testing.assert_close(table(IDS), free(IDS))


def test_probability_is_the_chance_to_be_admitted_each_time():
    table, ids = dist.SparseEmbedding(1, entry=dist.ProbabilityEntry(0.2)), torch.arange(20_000)
    for lookups in (1, 2):
        table(ids)
        assert table.num_rows / len(ids) == pytest.approx(1 - 0.8**lookups, abs=0.015)


def test_clicks_admit_at_once_and_outlast_a_shrink():
    table = dist.SparseEmbedding(1, entry=dist.ShowClickEntry("show", "click"))
    ids = torch.arange(10_000)
    table(ids, show=torch.ones(10_000), click=ids < 100)
    assert table.num_rows == pytest.approx(100 + 990, abs=100)
    table.shrink(threshold=0.5)
    assert sorted(table.ids().tolist()) == list(range(100))
    with pytest.raises(TypeError, match="lacks click"):
        table(ids, show=torch.ones(10_000))


def test_shrink_by_score_and_age_keeps_the_rest_as_it_was():
    table, twin = dist.SparseEmbedding(2), dist.SparseEmbedding(2)
    optimizers = [optim.Adam(each.parameters(), 0.1) for each in (table, twin)]

    def step(ids):
        for model, optimizer in zip((table, twin), optimizers, strict=True):
            model(torch.tensor(ids)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    step([1, 2, 2, 2, 3, 3, 3, 3, 3, 4, 4, 4, 4, 4])
    assert table.shrink(threshold=0.2) == 1
    assert table.shrink(threshold=0.2, decay=0.5) == 1
    step([4])
    assert table.shrink(max_age=2) == 1
    step([4])
    assert table.ids().tolist() == [4]
    assert torch.equal(rows_of(table, torch.tensor([4])), rows_of(twin, torch.tensor([4])))


def test_a_step_finds_the_rows_that_a_shrink_has_moved_since_their_lookup():
    table = dist.SparseEmbedding(2, init=("uniform", 0, 0))
    table(torch.tensor([1, 2, 3, 3]))
    table(torch.tensor([2, 3])).sum(1).dot(torch.tensor([1.0, 2.0])).backward()
    assert table.shrink(threshold=0.15) == 1
    torch.optim.SGD(table.parameters(), 1).step()
    assert table.eval()(torch.tensor([2, 3])).tolist() == [[-1, -1], [-2, -2]]


def test_a_table_grows_across_many_reallocations():
    table, ids = dist.SparseEmbedding(3), torch.arange(200_000) * -7919
    rows = torch.cat([table(each) for each in ids.split(9000)])
    assert torch.equal(table.eval()(ids), rows)


def test_copies_and_torchs_own_files_have_the_rows():
    table, _ = twins()
    torch.save(table.state_dict(), file := io.BytesIO())
    (loaded := dist.SparseEmbedding(3)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    twin, before = copy.deepcopy(table), rows_of(table)
    table(IDS).sum().backward()
    optim.SGD(table.parameters(), 1).step()
    assert torch.equal(loaded.eval()(IDS), before)
    assert torch.equal(twin.eval()(IDS), before)


def stepped(make):
    (table := dist.SparseEmbedding(2))(IDS).sum().backward()
    make(table.parameters()).step()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: dist.SparseEmbedding(0), "width"),
        (lambda: dist.SparseEmbedding(10**6, 16), "mode"),
        (lambda: dist.SparseEmbedding(2, "summ"), "sum"),
        (lambda: dist.SparseEmbedding(2, init=("xavier", 0, 1)), "uniform"),
        (lambda: dist.SparseEmbedding(2)(torch.ones(2)), "integers"),
        (lambda: dist.SparseEmbedding(2, "sum")(IDS), "offsets"),
        (lambda: dist.SparseEmbedding(2, "sum")(IDS, torch.tensor([0, 9])), "must rise"),
        (lambda: dist.CountFilterEntry(-1), "from 0"),
        (lambda: dist.ProbabilityEntry(1.0), "between 0 and 1"),
        (lambda: dist.ShowClickEntry("show", 1), "text"),
        (lambda: dist.SparseEmbedding(2).shrink(decay=2), "decay"),
        (lambda: stepped(lambda x: optim.SGD(x, 1, momentum=0.9)), "SGD with momentum"),
        (lambda: stepped(optim.RMSprop), "RMSprop cannot"),
    ],
)
def test_bad_input_is_named(mistake, words):
    with pytest.raises(OarlockError, match=words):
        mistake()


def test_entries_read_as_paddles():
    entries = dist.CountFilterEntry(10), dist.ProbabilityEntry(0.1), dist.ShowClickEntry("a", "b")
    assert [each._to_attr() for each in entries] == (
        ["count_filter_entry:10", "probability_entry:0.1", "show_click_entry:a:b"]
    )


def test_a_large_matrix_keeps_its_rows_and_grows_by_zeros():
    matrix = Matrix(13, torch.device("cpu"), 100_000)
    matrix.tensor.fill_(1)
    matrix.resize(99_990)
    matrix.resize(400_000)
    assert matrix.tensor[:99_990].all()
    assert not matrix.tensor[99_990:].any()
