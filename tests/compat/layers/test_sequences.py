"""LoD, and feeding it. The layers' numbers are in test_curves.py."""

import numpy as np
import pytest
from building import started

import oarlock
import oarlock.fluid as fluid
from oarlock.fluid import layers


def test_offsets_and_lengths():
    tensor = fluid.create_lod_tensor(np.arange(5)[:, None], [[1, 2], [2, 0, 3]], fluid.CPUPlace())
    assert (tensor.lod(), tensor.shape()) == ([[0, 1, 3], [0, 2, 2, 5]], [5, 1])
    assert tensor.recursive_sequence_lengths() == [[1, 2], [2, 0, 3]]
    tensor.set_lod([[0, 4]])
    assert not tensor.has_valid_recursive_sequence_lengths()
    with pytest.raises(ValueError, match="do not fit"):
        fluid.create_lod_tensor(np.ones((5, 1)), [[2, 2]], "cpu")
    assert set(np.array(fluid.create_random_int_lodtensor([[90]], [1], "cpu", 1, 2)).flat) == {1, 2}


def test_row_wise_layers_pass_the_lod_on_and_a_pool_drops_a_level(exe):
    x = layers.data("x", [1], lod_level=2)
    inner = layers.sequence_pool(rows := layers.scale(x, 2.0) + 1, "max", pad_value=-1)
    outer = layers.sequence_pool(inner, "sum")
    feed = fluid.DataFeeder([x], "cpu").feed([([[1, 2]],), ([[], [3, 5, 4]],)])
    results = exe.run(feed=feed, fetch_list=[rows, inner, outer], return_numpy=False)
    assert [each.lod() for each in results] == [[[0, 1, 3], [0, 2, 2, 5]], [[0, 1, 3]], []]
    assert [np.array(each).ravel().tolist() for each in results[1:]] == [[5, -1, 11], [5, 10]]
    with pytest.raises(RuntimeError, match="return_numpy=False"):
        exe.run(feed=feed, fetch_list=[rows])


def test_a_batch_of_empty_sequences_trains():
    words = layers.data("words", [1], dtype="int64", lod_level=1)
    rows = layers.sequence_conv(layers.embedding(words, [5, 3]), 12)
    states = layers.dynamic_lstm(rows, 12)[0], layers.dynamic_gru(rows, 4)
    pooled = layers.concat([*map(layers.sequence_last_step, states)], 1)
    fluid.optimizer.SGD(0.1).minimize(layers.mean(pooled))
    (result,) = started().run(
        feed=fluid.DataFeeder([words], "cpu").feed([([],)] * 2), fetch_list=[pooled]
    )
    assert result.tolist() == [[0] * 7] * 2


def test_lod_reset_and_masks(exe):
    x = fluid.data("x", [None, 1])
    sums = [
        layers.sequence_pool(layers.lod_reset(x, target_lod=y), "sum") for y in ([0, 1, 3], [1, 2])
    ]
    mask = layers.sequence_mask(layers.cast(x[:, 0], "int64"))
    results = [
        each.tolist() for each in exe.run(feed={"x": [[1], [2], [0]]}, fetch_list=[*sums, mask])
    ]
    assert results == [[[1], [2]], [[1], [2]], [[1, 0], [1, 1], [0, 0]]]


def test_a_missing_lod_is_explained(exe):
    with pytest.raises(ValueError, match="has no LoD"):
        layers.sequence_pool(fluid.data("plain", [None, 1]), "sum")
    pooled = layers.sequence_pool(fluid.data("x", [None, 1], lod_level=1), "sum")
    with pytest.raises(ValueError, match="x has lod_level 1, but its feed has 0"):
        exe.run(feed={"x": [[1.0]]}, fetch_list=[pooled])


def test_a_feeder_casts_and_reshapes():
    feeder = fluid.DataFeeder(
        [layers.data("image", [1, 2, 2]), layers.data("label", [1], dtype="int64")], "cpu"
    )
    feed = {k: np.array(x) for k, x in feeder.feed([(np.ones(4), 1), ([0, 1, 2, 3], 2)]).items()}
    assert [(x.shape, x.dtype) for x in feed.values()] == [
        ((2, 1, 2, 2), "float32"),
        ((2, 1), "int64"),
    ]
    with pytest.raises(ValueError, match="do not fit image"):
        feeder.feed([(np.ones(5), 1)])
    with pytest.raises(ValueError, match="Sample 0 has 1 fields"):
        feeder.feed([(np.ones(4),)])


def test_readers():
    io, five = fluid.io, lambda: range(5)
    assert list(oarlock.batch(io.chain(five, io.firstn(five, 2)), 3, drop_last=True)()) == [
        [0, 1, 2],
        [3, 4, 0],
    ]
    assert sorted(list(oarlock.reader.shuffle(five, 3)())[:3]) == [0, 1, 2]
    pairs = io.compose(io.cache(five), io.xmap_readers(str, io.map_readers(pow, five, five), 2, 2))
    assert list(io.buffered(pairs, 1)())[3] == (3, "27")
    with pytest.raises(ZeroDivisionError):
        list(io.buffered(lambda: (1 / each for each in (1, 0)), 4)())


def test_a_loader_gives_feeds(exe):
    x = layers.data("x", [1])
    loader = fluid.io.DataLoader.from_generator(feed_list=[x], capacity=2)
    loader.set_sample_generator(lambda: ([each] for each in range(5)), 2, drop_last=False)
    total = layers.reduce_sum(x)
    assert [exe.run(feed=each, fetch_list=[total])[0] for each in loader()] == [1, 5, 4]
