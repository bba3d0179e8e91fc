"""These metrics accumulate inside a program, in variables of the scope."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.base.errors import unknown_name
from oarlock.compat.graph import names
from oarlock.compat.graph.appending import kernel, overwrite
from oarlock.compat.graph.free_size import FREE
from oarlock.compat.graph.program import held_in
from oarlock.compat.graph.record import apply
from oarlock.compat.graph.scope import global_scope
from oarlock.compat.graph.sequences import Sequences
from oarlock.compat.graph.state import lod_of, persistable
from oarlock.compat.graph.variable import Value, Variable
from oarlock.compat.layers.creation import assign, fill_constant
from oarlock.compat.layers.metrics.operators import chunk_eval, chunk_scores, edit_distance
from oarlock.graph.program import TensorType

__all__ = ["ChunkEvaluator", "DetectionMAP", "EditDistance"]

#: A row of `DetectionMAP`'s records is a class, a score, and one of these.
_MISS, _HIT, _TRUTH = range(3)


class _Evaluator:
    #: These are the results for the current batch, which a run can fetch.
    metrics: list[Variable]

    def reset(self, executor: Any, reset_program: Any = None) -> None:
        """Forget all runs so far."""
        self._held().value = torch.zeros(self._empty, dtype=torch.float64)

    def _keep(self, shape: tuple[int, ...]) -> Variable:
        self._empty, name = [max(each, 0) for each in shape], names.generate(type(self).__name__)
        type_ = TensorType(shape, torch.float64)
        self._state = persistable(
            Variable, name, type_, lambda: fill_constant(self._empty, "float64", 0)
        )
        self._state.tensor_type = type_
        return self._state

    def _add_up(self, terms: Sequence[Value]) -> None:
        state = self._keep((len(terms),))
        assign(state + torch.stack([each.sum().double() for each in terms]), state)

    def _held(self) -> Any:
        return held_in(global_scope(), self._state.name)


class ChunkEvaluator(_Evaluator):
    """This evaluator accumulates `layers.chunk_eval` over all runs since `reset`."""

    def __init__(self, input: Variable, label: Variable, *args: Any, **kwargs: Any) -> None:
        results = chunk_eval(input, label, *args, **kwargs)
        self.metrics = list(results[:3])
        self._add_up(results[3:])

    def eval(self, executor: Any, eval_program: Any = None) -> tuple[np.ndarray, ...]:
        """Return precision, recall and F1."""
        return tuple(np.array([x], "float32") for x in chunk_scores(*self._held().whole().tolist()))


class EditDistance(_Evaluator):
    """This evaluator accumulates `layers.edit_distance` over all runs since `reset`."""

    def __init__(self, input: Variable, label: Variable, ignored_tokens: Any = None) -> None:
        distances, count = edit_distance(input, label, ignored_tokens=ignored_tokens)
        self.metrics = [distances.sum(), (distances != 0).sum()]
        self._add_up([*self.metrics, count])

    def eval(self, executor: Any, eval_program: Any = None) -> tuple[np.ndarray, ...]:
        """Return the mean distance, and the share of wrong sequences."""
        *totals, count = self._held().whole().tolist()
        return tuple(np.array([each / max(count, 1)], "float32") for each in totals)


class DetectionMAP(_Evaluator):
    """This evaluator gives the mean average precision, of the batch and of all runs since `reset`.

    Each image is a sequence. A row of `input` is a class, a score and a box's corners.
    """

    def __init__(
        self,
        input: Variable,
        gt_label: Variable,
        gt_box: Variable,
        gt_difficult: Variable | None = None,
        class_num: int | None = None,
        background_label: int = 0,
        overlap_threshold: float = 0.5,
        evaluate_difficult: bool = True,
        ap_version: str = "integral",
    ) -> None:
        if ap_version not in ("integral", "11point"):
            raise unknown_name("ap_version", str(ap_version), ("integral", "11point"))
        skipped: Any = gt_label * 0 if gt_difficult is None or evaluate_difficult else gt_difficult  # type: ignore[operator]
        truths = torch.cat([each.astype(gt_box.dtype) for each in (gt_label, skipped, gt_box)], 1)  # type: ignore[misc]
        state = self._keep((FREE, 3))
        sides = {"found": input, "truths": truths, "lods": [lod_of(input), lod_of(gt_label)]}
        records = apply(
            _match_detections, state.tensor_type, least_overlap=overlap_threshold, **sides
        )
        overwrite(state, torch.cat([state, records]))  # type: ignore[arg-type,list-item]
        settings = {"background": background_label, "is_integral": ap_version == "integral"}
        type = TensorType((1,), torch.float32)
        self.metrics = [
            apply(_mean_precision, type, records=x, **settings) for x in (records, state)
        ]

    def get_map_var(self) -> tuple[Variable, ...]:
        """Return the variables to fetch: the batch's precision, and the running one."""
        return tuple(self.metrics)


@kernel
def _match_detections(
    found: Tensor, truths: Tensor, lods: Sequence[Sequences], least_overlap: float
) -> Tensor:
    """Match detections to true boxes.

    The best one of a box is a hit, and those of a skipped box do not count.
    """
    records: list[Any] = [
        (kind, 0, _TRUTH) for kind, is_skipped in truths[:, :2].tolist() if not is_skipped
    ]
    images = (
        x.detach().split(lod.lengths.tolist()) for x, lod in zip((found, truths), lods, strict=True)
    )
    for detections, boxes in zip(*images, strict=True):
        taken = set()
        for row in detections[detections[:, 1].argsort(descending=True, stable=True)]:
            overlaps = _overlaps(row[2:].clamp(0, 1), boxes[:, 2:]) * (boxes[:, 0] == row[0])
            if not len(boxes) or overlaps.max() <= least_overlap:
                records.append((*row[:2].tolist(), _MISS))
            elif not boxes[best := int(overlaps.argmax()), 1]:
                records.append((*row[:2].tolist(), _MISS if best in taken else _HIT))
                taken.add(best)
    return found.new_tensor(records, dtype=torch.float64).view(-1, 3)


def _overlaps(box: Tensor, boxes: Tensor) -> Tensor:
    shared = (boxes[:, 2:].minimum(box[2:]) - boxes[:, :2].maximum(box[:2])).clamp(min=0).prod(1)
    return shared / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared)


@kernel
def _mean_precision(records: Tensor, background: int, is_integral: bool) -> Tensor:
    averages = []
    for kind in {*records[records[:, 2] == _TRUTH, 0].tolist()} - {background}:
        own = records[records[:, 0] == kind]
        outcomes = own[own[:, 1].argsort(descending=True, stable=True), 2]
        is_hit, truths = outcomes[outcomes != _TRUTH] == _HIT, int((outcomes == _TRUTH).sum())
        precision = (hits := is_hit.cumsum(0)) / torch.ones_like(hits).cumsum(0)
        at_each_tenth = (
            max(precision[10 * hits >= n * truths].tolist(), default=0) for n in range(11)
        )
        averages.append(
            float(precision[is_hit].sum()) / truths if is_integral else sum(at_each_tenth) / 11
        )
    return records.new_tensor([sum(averages) / max(len(averages), 1)], dtype=torch.float32)
