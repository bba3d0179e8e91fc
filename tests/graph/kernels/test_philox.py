"""The generator gives the published values, in any shard and from every kernel."""

import functools
import itertools

import pytest
import torch
from torch.testing import assert_close

from oarlock._native import philox as native
from oarlock.graph.kernels import philox
from oarlock.graph.kernels.philox import Window
from oarlock.spmd.placement import REPLICATED, GroupedShard, MeshCoordinate

CPU, SEED = torch.device("cpu"), 0x299F31D0A4093822
#: These are the counters, keys and blocks of Philox4x32-10 in Random123's `kat_vectors`.
PUBLISHED = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]
KERNELS = {
    **{
        f"mask of {dtype}": functools.partial(philox.dropout_mask, keep=0.7, value=3, dtype=dtype)
        for dtype in (torch.bool, torch.bfloat16, torch.float32, torch.float64)
    },
    **{
        f"uniform {dtype}": functools.partial(philox.uniform, dtype=dtype)
        for dtype in (torch.float32, torch.float64, torch.int64)
    },
}
SHARDS = [
    (0, []),
    (1, []),
    (4099, []),
    (60, [Window(24, 4, 12)]),
    (90, [Window(50, 7, 30), Window(10, 1, 3)]),
    (64, [Window(2**40, 2**34 - 24, 64)]),  # The block's index carries into its second word.
]


@pytest.fixture(params=["portable", "avx2", "avx512"])
def each_processor(request):
    if not native.select_kernels(request.param):
        pytest.skip("This processor lacks the instructions.")
    yield
    assert any(map(native.select_kernels, ["avx512", "avx2", "portable"]))


def drawn(kernel, size, seed=SEED, draw=3, **others):
    return kernel(size=size, device=CPU, seed=seed, draw=draw, **others)


def words_in(text):
    return [int(each, 16) for each in text.split()]


@pytest.mark.parametrize(("counter", "key", "block"), PUBLISHED)
def test_the_published_vectors(counter, key, block):
    words = torch.tensor(words_in(f"{counter} {key}"))
    index, draw, seed = words[::2] | words[1::2] << 32
    assert [*map(int, philox.block(seed, draw, index))] == words_in(block)


@pytest.mark.usefixtures("each_processor")
def test_the_c_core_gives_the_first_published_vector():
    words = torch.empty(4, dtype=torch.uint32)
    native.words(words.data_ptr(), 4, 0, 0, [])
    assert words.tolist() == words_in(PUBLISHED[0][2])


@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("name", KERNELS)
def test_the_c_core_and_the_operators_give_the_same_bits(name, monkeypatch):
    def shards():
        return [drawn(KERNELS[name], [n], draw=2**33 + 5, windows=each) for n, each in SHARDS]

    expected = shards()
    monkeypatch.setattr(philox, "_native_memory", lambda *_: None)
    assert_close(shards(), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask of torch.bfloat16", "uniform torch.float32"])
def test_inductor_compiles_the_operators_to_the_same_bits(name, monkeypatch):
    shards = [(60, [Window(24, 4, 12)]), (90, [Window(50, 7, 30)]), (4096, [Window(64, 32, 32)])]
    expected = [drawn(KERNELS[name], [n], SEED + n, windows=each) for n, each in shards]
    monkeypatch.setattr(philox, "_native_memory", lambda *_: None)
    compiled = torch.compile(philox.elements, dynamic=True, fullgraph=True)
    monkeypatch.setattr(philox, "elements", compiled)
    got = [drawn(KERNELS[name], [n], SEED + n, windows=each) for n, each in shards]
    assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["mask of torch.float32", "uniform torch.float64"])
def test_a_shard_is_that_part_of_the_whole(name):
    shape, mesh = (5, 84, 3), (2, 3)
    whole, rows, last = drawn(KERNELS[name], shape), GroupedShard(0, 1, 5), GroupedShard(2, 1, 3)
    outer, inner, grouped = GroupedShard(1, 1, 4), GroupedShard(1, 12, 7), GroupedShard(1, 3, 7)
    layouts = [(rows, last), (outer, inner), (inner, outer), (REPLICATED, grouped), (last, rows)]
    for placements, indices in itertools.product(layouts, itertools.product(*map(range, mesh))):
        coordinate = MeshCoordinate(mesh, indices)
        size, windows = coordinate.shape(shape, placements), coordinate.windows(shape, placements)
        assert drawn(KERNELS[name], size, windows=windows).equal(coordinate.take(whole, placements))


@pytest.mark.parametrize("keep", [0, 0.001, 0.5, 0.9, 1])
def test_the_keep_rate(keep):
    count = 2**18
    mask = drawn(philox.dropout_mask, [count], keep=keep, value=1, dtype=torch.float64)
    assert abs(mask.mean() - keep) <= 4 * (keep * (1 - keep) / count) ** 0.5


def test_draws_seeds_and_neighbours_are_independent():
    count, uniform = 2**16, KERNELS["uniform torch.float32"]
    rows = [drawn(uniform, [count + 64], *key) for key in [(0, 0), (0, 1), (1, 0), (2**32, 0)]]
    series = [*(x[:count] for x in rows), *(rows[0][at : at + count] for at in (1, 2, 3, 4, 64))]
    correlations = torch.stack(series).corrcoef() - torch.eye(len(series))
    assert correlations.abs().max() < 4 / count**0.5
    pairs = (rows[0][:count].view(-1, 2) * 16).long() @ torch.tensor([16, 1])
    expected = len(pairs) / 256
    assert ((pairs.bincount() - expected) ** 2 / expected).sum() < 255 + 4 * 510**0.5


def test_a_window_outside_its_period_is_refused():
    for window in (Window(4, 2, 3), Window(4, 0, 0), Window(4, -1, 2)):
        with pytest.raises(ValueError, match="within its period"):
            drawn(KERNELS["uniform torch.float32"], [4], windows=[window])
