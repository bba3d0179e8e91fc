"""These metrics accumulate what runs have fetched. Each has `update`, `eval` and `reset`."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from oarlock.base.errors import ArgumentError, ArgumentTypeError, unknown_name
from oarlock.compat.layers.metrics.evaluator import DetectionMAP
from oarlock.compat.layers.metrics.operators import area_under_roc, chunk_scores

__all__ = ["Accuracy", "Auc", "ChunkEvaluator", "CompositeMetric", "DetectionMAP", "EditDistance"]
__all__ += ["MetricBase", "Precision", "Recall"]


def _array(value: Any) -> np.ndarray:
    return np.asarray(value.numpy(force=True) if isinstance(value, Tensor) else value, np.float64)


class MetricBase(ABC):
    """This is the base of the metrics.

    Call `update` with each batch, `eval` to read, and then `reset`.
    """

    def __init__(self, name: str | None = None) -> None:
        self._name, self._totals = name or type(self).__name__, np.zeros(())

    def __str__(self) -> str:
        return self._name

    @abstractmethod
    def eval(self) -> Any:
        """Return the metric over all batches since the last `reset`."""

    def reset(self) -> None:
        """Forget all batches.

        This also zeroes a subclass's public numbers and arrays, as in Paddle.
        """
        self._totals = np.zeros(())
        for name, value in vars(self).items():
            if not name.startswith("_") and isinstance(value, int | float | np.ndarray):
                setattr(self, name, value * 0)

    def _add(self, *terms: Any) -> None:
        self._totals = self._totals + np.stack([*map(_array, terms)])

    def _sums(self, count: int) -> Any:
        return self._totals if self._totals.ndim else np.zeros(count)

    def _check_updated(self) -> None:
        if not self._totals.ndim or not np.any(self._totals[-1]):
            raise ArgumentError(f"{self._name} has no data yet. Call update first.")


class WeightedAverage(MetricBase):
    """This metric is a running weighted mean of numbers or arrays."""

    def add(self, value: Any, weight: float) -> None:
        """Count `value` with that weight, which may not be negative."""
        if np.any((weights := _array(weight)) < 0):
            raise ArgumentError(f"A weight cannot be negative, as {weight} is.")
        self._add(*np.broadcast_arrays(_array(value) * weights, weights))

    def eval(self) -> Any:
        self._check_updated()
        return self._totals[0] / self._totals[1]


class Accuracy(WeightedAverage):
    """This metric is the mean of batches' accuracies, weighted by their sizes."""

    def update(self, value: Any, weight: float) -> None:
        """Count a batch's accuracy. `weight` is usually its size."""
        self.add(_array(value).mean(), _array(weight).sum())


class Precision(MetricBase):
    """Precision is the share of predicted positives that are right. Probabilities are rounded."""

    def update(self, preds: Any, labels: Any) -> None:
        """Count a batch: the probabilities that the label is 1, and the labels."""
        said, true = np.rint(_array(preds)).ravel() == 1, _array(labels).ravel() == 1
        self._add((said & true).sum(), said.sum(), true.sum())

    def eval(self) -> float:
        return float(chunk_scores(*self._sums(3)[[1, 2, 0]])[0])


class Recall(Precision):
    """Recall is the share of true positives that were found. Probabilities are rounded."""

    def eval(self) -> float:
        return float(chunk_scores(*self._sums(3)[[1, 2, 0]])[1])


class Auc(MetricBase):
    """This metric is the area under the ROC curve, of probabilities `[N, 2]`."""

    def __init__(
        self, name: str | None = None, curve: str = "ROC", num_thresholds: int = 4095
    ) -> None:
        if curve != "ROC":
            raise unknown_name("curve", str(curve), ["ROC"])
        super().__init__(name)
        self._thresholds = num_thresholds

    def update(self, preds: Any, labels: Any) -> None:
        """Count a batch: probabilities whose last column is the positive's, and labels."""
        scores, is_positive = _array(preds)[:, -1], _array(labels).ravel() > 0
        buckets = (scores * self._thresholds).astype(int).clip(0, self._thresholds)
        self._add(
            *(np.bincount(buckets, x, self._thresholds + 1) for x in (is_positive, ~is_positive))
        )

    def eval(self) -> float:
        return float(area_under_roc(*self._totals)) if self._totals.ndim else 0.0


class CompositeMetric(MetricBase):
    """This metric holds several others, which take the same `update(preds, labels)`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._metrics: list[Any] = []

    def add_metric(self, metric: MetricBase) -> None:
        """Add a metric, whose result comes last in `eval`."""
        if not isinstance(metric, MetricBase):
            raise ArgumentTypeError(
                f"Expected one of fluid.metrics, not a {type(metric).__name__}."
            )
        self._metrics.append(metric)

    def update(self, preds: Any, labels: Any) -> None:
        """Pass the batch to each metric."""
        for each in self._metrics:
            each.update(preds, labels)

    def eval(self) -> list[Any]:
        """Return each metric's result, in the order in which they were added."""
        return [each.eval() for each in self._metrics]

    def reset(self) -> None:
        for each in self._metrics:
            each.reset()


class ChunkEvaluator(MetricBase):
    """This metric gives precision, recall and F1, from the counts of `layers.chunk_eval`."""

    def update(self, num_infer_chunks: Any, num_label_chunks: Any, num_correct_chunks: Any) -> None:
        """Count a batch's predicted, labelled and correct chunks."""
        self._add(
            *(_array(x).sum() for x in (num_infer_chunks, num_label_chunks, num_correct_chunks))
        )

    def eval(self) -> tuple[float, float, float]:
        return chunk_scores(*self._sums(3).tolist())


class EditDistance(MetricBase):
    """This metric gives the mean distance and the share of wrong sequences, from
    `layers.edit_distance`.
    """

    def update(self, distances: Any, seq_num: Any) -> None:
        """Count a batch's distances, and its number of sequences."""
        distances, count = _array(distances), _array(seq_num).sum()
        self._add(distances.sum(), count - (distances == 0).sum(), count)

    def eval(self) -> tuple[float, ...]:
        self._check_updated()
        return tuple((self._totals[:2] / self._totals[2]).tolist())
