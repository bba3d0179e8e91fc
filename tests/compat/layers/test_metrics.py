"""Each expected figure is worked out by hand, or by scikit-learn."""

import numpy as np
import pytest
from building import started
from sklearn.metrics import roc_auc_score

import oarlock.fluid as fluid
from oarlock.fluid import layers, metrics


def sequences(*lists):
    return fluid.create_lod_tensor(list(lists), [[len(each) for each in lists]], "cpu")


def ids(*names):
    return [fluid.data(each, [None, 1], "int64", lod_level=1) for each in names]


def test_accuracy_and_auc():
    scores, labels = fluid.data("scores", [None, 2]), fluid.data("labels", [None, 1], "int64")
    fetches = layers.accuracy(scores, labels), *layers.auc(scores, labels)[:2]
    exe, random, outside = started(), np.random.default_rng(0), metrics.Auc("auc")
    truth = random.integers(2, size=(2, 200, 1))
    chance = (0.2 * truth + 0.8 * random.random(truth.shape)).astype("float32")
    for p, y in zip(np.concatenate([1 - chance, chance], 2), truth, strict=True):
        results = exe.run(feed={"scores": p, "labels": y}, fetch_list=fetches)
        outside.update(p, y)
    overall = roc_auc_score(truth.ravel(), chance.ravel())
    expected = [(p.argmax(1) == y.ravel()).mean(), overall, roc_auc_score(y, p[:, 1]), overall]
    assert [*map(float, results), outside.eval()] == pytest.approx(expected, abs=1e-3)


def test_accumulators():
    both, accuracy = metrics.CompositeMetric(), metrics.Accuracy()
    both.add_metric(metrics.Precision())
    both.add_metric(metrics.Recall())
    both.update(np.array([0.9, 0.8, 0.1, 0.2, 0.3]), np.array([1, 0, 1, 1, 0]))
    assert both.eval() == pytest.approx([1 / 2, 1 / 3])
    accuracy.update(np.array([0.5]), 30)
    accuracy.update(1.0, 10)
    assert accuracy.eval() == 0.625
    accuracy.reset()
    for empty in (accuracy, fluid.average.WeightedAverage()):
        with pytest.raises(ValueError, match="no data"):
            empty.eval()


def test_edit_distance():
    evaluator = fluid.evaluator.EditDistance(*(pair := ids("a", "b")), ignored_tokens=[0])
    fetches, exe, outside = (
        layers.edit_distance(*pair, normalized=False),
        started(),
        metrics.EditDistance(),
    )
    feed = {"a": sequences([*b"kitten"], [1, 0, 2]), "b": sequences([*b"sitting"], [1, 2])}
    outside.update(*exe.run(feed=feed, fetch_list=fetches))
    assert outside.eval() == (2, 1)
    assert np.ravel(evaluator.eval(exe)).tolist() == pytest.approx([3 / 7 / 2, 1 / 2])


@pytest.mark.parametrize(
    ("scheme", "said", "true", "counts"),
    [
        ("IOB", [0, 1, 4, 2, 2, 1], [0, 1, 4, 2, 3, 4], [4, 2, 1]),
        ("IOE", [0, 1, 1, 2, 3, 4], [0, 1, 4, 2, 3, 0], [3, 3, 2]),
        ("IOBES", [0, 1, 2, 3, 8, 7], [0, 2, 3, 3, 8, 7], [3, 4, 2]),
    ],
)
def test_chunks(scheme, said, true, counts):
    evaluator = fluid.evaluator.ChunkEvaluator(*(pair := ids("a", "b")), scheme, 2)
    fetches, exe, outside = (
        layers.chunk_eval(*pair, scheme, 2)[3:],
        started(),
        metrics.ChunkEvaluator(),
    )
    results = exe.run(feed={"a": sequences(said), "b": sequences(true)}, fetch_list=fetches)
    outside.update(*results)
    assert np.ravel(results).tolist() == counts
    expected = pytest.approx([counts[2] / counts[0], counts[2] / counts[1]])
    assert list(outside.eval()[:2]) == expected
    assert np.ravel(evaluator.eval(exe))[:2].tolist() == expected


def test_mean_average_precision():
    variables = [
        fluid.data(k, [None, n], lod_level=1) for k, n in {"found": 6, "kind": 1, "box": 4}.items()
    ]
    evaluator, feeder = metrics.DetectionMAP(*variables), fluid.DataFeeder(variables, "cpu")
    left, right, exe = [0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1], started()

    def after(*image):
        return np.ravel(
            exe.run(feed=feeder.feed([image]), fetch_list=evaluator.get_map_var())
        ).tolist()

    found = [[1, 0.9, *left], [1, 0.8, *left], [1, 0.7, *right]]
    assert after(found, [[1], [1]], [left, right]) == pytest.approx([(1 + 2 / 3) / 2] * 2)
    assert after([[1, 0.1, *left]], [[1]], [right]) == pytest.approx([0, (1 + 2 / 3) / 3])
    evaluator.reset(exe)
    assert after([[1, 0.1, *left]], [[1]], [left]) == [1, 1]
