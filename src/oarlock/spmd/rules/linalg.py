"""These are the rules of linear algebra on batches of matrices, and of pairwise distances."""

from typing import Any

from oarlock.graph.kernels import ops
from oarlock.spmd.rules.rule import Labels, Op, ShardingRule, aten, rule

#: So many dims follow the batch's, in each operand and then in each result.
_MATRIX_DIMS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys(aten("linalg_inv_ex linalg_cholesky_ex"), (2, 2, 0)),
    **dict.fromkeys(aten("linalg_matrix_exp cholesky_inverse"), (2, 2)),
    **dict.fromkeys(aten("linalg_solve_triangular cholesky_solve linalg_qr"), (2, 2, 2)),
    **dict.fromkeys(aten("_linalg_eigh"), (2, 1, 2)),
    **dict.fromkeys(aten("_linalg_svd"), (2, 2, 1, 2)),
    **dict.fromkeys(aten("linalg_lu_factor_ex"), (2, 2, 1, 0)),
    **dict.fromkeys(aten("linalg_lu_solve"), (2, 1, 2, 2)),
    ops.determinant: (2, 0, 2, 1),
    ops.log_determinant: (2, 0, 0, 2, 1),
}


def _batch_labels(op: Op, slot: int, matrix_dims: int) -> Labels:
    """The labels count back from the last of the batch's dims, as broadcasting aligns them."""
    return [*range(matrix_dims - len(op.shapes[slot]), 0), *[None] * matrix_dims]


def _batched(op: Op, matrix_dims: tuple[int, ...]) -> ShardingRule:
    labels = [_batch_labels(op, *each) for each in enumerate(matrix_dims)]
    return ShardingRule(
        dict(zip(op.names, labels, strict=False)), labels[len(op.names) :], broadcasts=True
    )


@rule(*_MATRIX_DIMS)
def _on_matrices(op: Op) -> ShardingRule:
    return _batched(op, _MATRIX_DIMS[op.target])


@rule(*aten("_linalg_solve_ex"))
def _solve(op: Op) -> ShardingRule | None:
    """PyTorch tells vectors from matrices by their shapes, and a shard's might tell otherwise."""
    left, right = op.shape("A"), op.shape("B")
    if len(right) == 1 or right == left[:-1]:
        return _batched(op, (2, 1, 1, 2, 1, 0))
    return None if len(right) == len(left) - 1 else _batched(op, (2, 2, 2, 2, 1, 0))


@rule(*aten("_cdist_forward _cdist_backward _euclidean_dist"))
def _distances(op: Op) -> ShardingRule:
    batch = op.labels()[:-2]
    first, second, pairs = [*batch, "m", None], [*batch, "n", None], [*batch, "m", "n"]
    inputs = {"x1": first, "x2": second, "grad": pairs, "cdist": pairs}
    return ShardingRule(
        inputs, [first if "grad" in op.names else pairs], summed="n", broadcasts=True
    )
