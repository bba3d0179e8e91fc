"""This operator is a projection onto classes and its cross-entropy, without the whole logits.

It takes a chunk of rows at a time. Given the loss's gradient, it turns the chunk's logits into
their own gradient and multiplies that out at once, so no matmul is done twice. A chunk holds one
class in each row, so that a tile of classes is contiguous, and is worked on within the cache.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from oarlock.graph.kernels import column_softmax, onednn
from oarlock.graph.program import TensorType
from oarlock.graph.sizes import symbolic

#: These are the positions of the operator's results.
LOSSES, SMOOTHING, OF_HIDDEN, OF_WEIGHT, OF_BIAS = range(5)

#: With fewer rows, matmuls would wait for the weight. Logits of so few bytes are not worth chunks.
_FEWEST_ROWS, _FEWEST_BYTES = 128, 2**23
#: Chunks are multiples of so many rows, because oneDNN compiles a kernel for each size.
_ROW_MULTIPLE = 16
#: A tile has so many classes: on a CPU to fit the cache, and on a GPU to outlast its launches.
_CPU_TILE, _GPU_TILE = 2**11, 2**14


class VocabularyGroup(Protocol):
    """The ranks of a group have the same rows, and each has some of the classes."""

    @property
    def size(self) -> int: ...

    def all_gather_single(self, output: Tensor, tensor: Tensor, sync: bool) -> Any: ...


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weights: Tensor | None,
    of_losses: Tensor | None,
    of_smoothing: Tensor | None,
    ignore_index: int | None,
    scale: float,
    cap: float | None,
    classes: int,
    dtype: torch.dtype,
    wanted: Sequence[int],
    first_class: int = 0,
    group: VocabularyGroup | None = None,
    out: Tensor | None = None,
) -> list[Tensor | None]:
    """Return those of the five results that are `wanted`, and None for the others.

    The scores are `scale * linear(hidden, weight, bias)`, or with a cap `cap * tanh` of that. A
    row's loss is its target's negative log-probability, and its smoothing term the sum of all
    classes'. Both are weighted by class, and are zero for a row that is ignored.

    Args:
        of_losses: This and `of_smoothing` are the gradients of those terms, by row or for all.
        dtype: Everything but the matmuls is computed in it. Only `hidden`'s gradient is narrower.
        first_class: `weight` and `bias` begin at this one of the `classes`. `group` has the rest.
        out: The weight's gradient is written here.
    """
    shape, hidden, target = target.shape, hidden.reshape(-1, weight.shape[1]), target.reshape(-1)
    counted = target != ignore_index if ignore_index is not None else target == target
    target = _checked((target * counted).long(), classes)
    ones = hidden.new_ones((), dtype=dtype).expand(classes)
    weights = ones if class_weights is None else class_weights.to(dtype)
    # On a GPU, it is this lookup that refuses a target which is out of range.
    by_row = [target - first_class, weights.gather(0, target), counted]
    for gradient in (of_losses, of_smoothing):
        given = ones[0] * 0 if gradient is None else gradient.to(dtype).reshape(-1)
        by_row.append(torch.where(counted, given, 0))

    results: dict[int, Tensor] = {
        each: hidden.new_zeros(len(hidden), dtype=dtype) for each in (LOSSES, SMOOTHING)
    }
    if OF_HIDDEN in wanted:
        results[OF_HIDDEN] = hidden.new_zeros(hidden.shape)
    if OF_WEIGHT in wanted:
        results[OF_WEIGHT] = torch.empty_like(weight, dtype=dtype) if out is None else out
        if not len(hidden):
            results[OF_WEIGHT].zero_()
    if OF_BIAS in wanted:
        results[OF_BIAS] = weight.new_zeros(len(weight), dtype=dtype)

    smooths = SMOOTHING in wanted or of_smoothing is not None
    own = weights[first_class : first_class + len(weight), None] if smooths else None
    head = _Head(weight, bias, scale, cap, dtype, own, weights.sum() if smooths else None, group)
    size = rows_at_a_time(len(hidden), classes, weight.shape[1], hidden.dtype.itemsize)
    chunks = _chunks(counted, hidden, size)
    memory = hidden.new_empty(len(weight) * max(map(len, chunks), default=0))
    for index, rows in enumerate(chunks):
        logits = memory[: len(weight) * len(rows)].view(len(weight), len(rows))
        chunk = _Chunk(head, logits, hidden[rows], *(each[rows] for each in by_row))
        chunk.write_losses(results, rows)
        if max(wanted) > SMOOTHING:
            chunk.add_gradients(results, rows, is_first=index == 0)
    for each in results.keys() & {LOSSES, SMOOTHING, OF_HIDDEN}:
        results[each] = results[each].view((*shape, *results[each].shape[1:]))
    return [results[each] if each in wanted else None for each in range(OF_BIAS + 1)]


@symbolic
def rows_at_a_time(rows: int, classes: int, width: int, itemsize: int) -> int:
    """Return the size of a chunk. It takes about a third of the memory of float32 logits, or less.

    Each chunk sweeps the weight's gradient, so chunks are few until they outgrow the weight.

    >>> rows_at_a_time(512, 100_000, 512, 4), rows_at_a_time(16_384, 128_256, 4096, 2)
    (176, 4096)
    """
    third = -(-rows * 4 // (3 * min(itemsize, 4)))
    most = max(min(third, max(width, 512)), _FEWEST_ROWS, _FEWEST_BYTES // (classes * itemsize))
    return min(_evenly(rows, most), rows)


def workspace(hidden: TensorType, weight: TensorType, classes: int, is_cpu: bool) -> int:
    """Count the bytes of a chunk's logits, and of the temporaries of a tile."""
    (own, width), itemsize = weight.shape, hidden.dtype.itemsize
    rows = rows_at_a_time(math.prod(hidden.shape[:-1]), classes, width, itemsize)
    tile = min(own, _CPU_TILE if is_cpu else _GPU_TILE)
    return rows * own * itemsize + (tile * (rows + width) + 2 * rows * width) * max(itemsize, 4)


def _evenly(rows: int, most: int) -> int:
    """Return the size that divides rows into as few chunks as `most` would, but into even ones."""
    size = -(-rows // max(-(-rows // most), 1))
    return size + -size % _ROW_MULTIPLE


def _checked(target: Tensor, classes: int) -> Tensor:
    if target.is_cpu and len(outside := target[(target < 0) | (target >= classes)]):
        raise IndexError(f"Target {int(outside[0])} is out of bounds.")
    return target


def _chunks(counted: Tensor, hidden: Tensor, size: int) -> Sequence[Tensor]:
    """Return the rows of each chunk. To count the ignored ones, a GPU would have to be awaited."""
    if not size:
        return ()
    if counted.is_cpu:
        # As in PyTorch, a NaN reaches the gradients even from a row that is ignored.
        needed = counted | ~hidden.sum(1).isfinite()
        count = max(int(needed.sum()), 1)
        rows = needed.argsort(descending=True, stable=True)[: count + -count % _ROW_MULTIPLE]
    else:
        rows = torch.arange(len(counted), device=counted.device)
    return torch.split(rows, _evenly(len(rows), size))


@dataclass(frozen=True)
class _Head:
    """This is what all chunks share."""

    weight: Tensor
    bias: Tensor | None
    scale: float
    cap: float | None
    dtype: torch.dtype
    #: With smoothing, these are the weights of this rank's classes, and the sum of all classes'.
    class_weights: Tensor | None
    total_weight: Tensor | None
    group: VocabularyGroup | None

    def tiles(self) -> Iterator[slice]:
        size = _CPU_TILE if self.weight.is_cpu else _GPU_TILE
        return (slice(start, start + size) for start in range(0, len(self.weight), size))

    def scores(self, logits: Tensor) -> Tensor:
        """Return the scores of some logits, which may be the logits themselves."""
        if self.scale == 1 and self.cap is None:
            return logits
        scaled = logits.to(self.dtype, copy=True).mul_(self.scale)
        return scaled if self.cap is None else scaled.tanh_().mul_(self.cap)

    def through_cap(self, gradient: Tensor, scores: Tensor) -> Tensor:
        """Multiply a gradient by the slope of the cap, in place."""
        if self.cap is None:
            return gradient
        return gradient.mul_(scores.square().div_(-self.cap).add_(self.cap))


class _Chunk:
    """A chunk computes its logits when it is made. Its vectors have one element for each row."""

    def __init__(
        self,
        head: _Head,
        logits: Tensor,
        hidden: Tensor,
        target: Tensor,
        target_weight: Tensor,
        counted: Tensor,
        of_losses: Tensor,
        of_smoothing: Tensor,
    ) -> None:
        self._head, self._logits, self._hidden = head, logits, hidden
        self._target_weight, self._counted = target_weight, counted
        self._of_losses, self._of_smoothing = of_losses * head.scale, of_smoothing * head.scale
        self._at = target.clamp(0, len(logits) - 1)[None]
        self._is_own = self._at[0] == target

        by_tile = [self._project(tile) for tile in head.tiles()]
        largest, total, weighted = _combined(torch.stack(by_tile))
        picked = torch.where(self._is_own, head.scores(logits.gather(0, self._at)[0]), 0)
        sums = torch.stack([largest, total, weighted, picked.to(head.dtype)])
        if head.group:
            by_rank = sums.new_empty(head.group.size, *sums.shape)
            head.group.all_gather_single(by_rank.flatten(0, 1), sums, True).wait()
            sums = _combined(by_rank)
        self._largest, self._total, self._weighted, self._picked = sums

    def write_losses(self, results: dict[int, Tensor], rows: Tensor) -> None:
        logarithm = self._total.log()
        losses = (self._largest - self._picked + logarithm) * self._target_weight
        results[LOSSES][rows] = torch.where(self._counted, losses, 0)
        if self._head.total_weight is not None:
            smoothing = (self._largest + logarithm) * self._head.total_weight - self._weighted
            results[SMOOTHING][rows] = torch.where(self._counted, smoothing, 0)

    def add_gradients(self, results: dict[int, Tensor], rows: Tensor, is_first: bool) -> None:
        head, hidden = self._head, self._hidden
        self._differentiate()
        # A CPU transposes a left operand slowly, so that is the smaller of the two.
        is_narrow = hidden.is_cpu and hidden.shape[1] < len(hidden)
        of_hidden = hidden.new_empty((hidden.T if is_narrow else hidden).shape, dtype=head.dtype)
        for tile in head.tiles():
            gradient, weight = self._logits[tile], head.weight[tile]
            if OF_HIDDEN in results:
                left, right = (weight, gradient) if is_narrow else (gradient, weight)
                _multiply(left.T, right, of_hidden, adds=tile.start > 0)
            if OF_WEIGHT in results:
                _multiply(gradient, hidden, results[OF_WEIGHT][tile], adds=not is_first)
            if OF_BIAS in results:
                results[OF_BIAS][tile].add_(gradient.sum(1, dtype=head.dtype))
        if OF_HIDDEN in results:
            results[OF_HIDDEN][rows] = (of_hidden.T if is_narrow else of_hidden).to(hidden.dtype)

    def _project(self, tile: slice) -> Tensor:
        """Compute a tile's logits, and return what `_combined` takes."""
        head, logits = self._head, self._logits[tile]
        _multiply(head.weight[tile], self._hidden.T, logits, adds=False)
        if head.bias is not None:
            logits.add_(head.bias[tile, None])
        scores = head.scores(logits)
        largest, total = column_softmax.sums(scores, head.dtype)
        weighted = torch.zeros_like(largest)
        if head.class_weights is not None:
            weighted = (scores * head.class_weights[tile]).sum(0)
        return torch.stack([largest, total, weighted])

    def _differentiate(self) -> None:
        """Overwrite the logits with their gradient."""
        head, logits = self._head, self._logits
        of_target = pull = self._of_losses * self._target_weight
        if head.total_weight is not None:
            pull = pull + self._of_smoothing * head.total_weight
            of_target = of_target + self._of_smoothing * self._target_weight
        share = pull / self._total
        for tile in head.tiles():
            scores = head.scores(logits[tile])
            if head.class_weights is None and head.cap is None:
                column_softmax.normalize(scores, self._largest, share, out=logits[tile])
                continue
            gradient = column_softmax.normalized(scores, self._largest, share)
            if head.class_weights is not None:
                gradient.addcmul_(head.class_weights[tile], self._of_smoothing, value=-1)
            logits[tile] = head.through_cap(gradient, scores)
        # A confident target's two terms nearly cancel, so they are added before they are rounded.
        exact = column_softmax.normalized(self._picked, self._largest, share) - of_target
        exact = head.through_cap(exact, self._picked)
        kept = logits.gather(0, self._at)
        logits.scatter_(0, self._at, torch.where(self._is_own, exact.to(logits.dtype), kept))


def _combined(parts: Tensor) -> Tensor:
    """Combine the sums over several ranges of classes, which are stacked.

    Each has the largest score, the sum of exponentials relative to that, and then any plain sums.
    """
    largest = parts[:, 0].amax(0)
    total = column_softmax.normalized(parts[:, 0], largest, parts[:, 1]).sum(0)
    return torch.cat([torch.stack([largest, total]), parts[:, 2:].sum(0)])


def _multiply(left: Tensor, right: Tensor, out: Tensor, adds: bool) -> None:
    """Write a product into `out`, or add it to what is there. That may have a wider dtype."""
    if onednn.is_onednn_faster() and onednn.suits(left, right):
        product = onednn.mm(left, right)
    elif out.dtype is left.dtype:
        out.addmm_(left, right, beta=int(adds))
        return
    else:
        product = torch.mm(left, right)
    (out.add_ if adds else out.copy_)(product)
