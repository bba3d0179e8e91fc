"""Multilevel partitioning divides a graph into parts of exact sizes, with a small edge cut."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from oarlock.cluster.placement.swaps import Indices, SwapSearch
from oarlock.cluster.routes import Matrix

#: An edge weight that reaches this share of the heaviest counts as a tie.
_NEARLY = 0.8


def partition(weights: Matrix, sizes: Sequence[int]) -> Indices:
    """Return each vertex's part. `weights` must be symmetric."""
    if len(sizes) == 1 or max(sizes) == 1:
        return np.repeat(np.arange(len(sizes)), sizes)
    candidates = [_grown(weights, sizes)]
    for factor in _prime_factors(math.gcd(*sizes)):
        if max(sizes) > factor:
            coarse_parts = _grown(weights, [factor] * (len(weights) // factor))
            coarse = contracted(weights, coarse_parts)
            np.fill_diagonal(coarse, 0)
            candidates.append(partition(coarse, [each // factor for each in sizes])[coarse_parts])
    parts = max(candidates, key=lambda each: contracted(weights, each).trace())
    is_cut = (parts[:, None] != parts).astype(float)
    return parts[SwapSearch(weights, is_cut, np.arange(len(parts))).descend()]


def contracted(weights: Matrix, parts: Indices) -> Matrix:
    """Return the weights between the parts, with those within each part on the diagonal."""
    members = sparse.csr_array((np.ones(len(parts)), (parts, np.arange(len(parts)))))
    return np.array(members @ (members @ weights.T).T)


def _grown(weights: Matrix, sizes: Sequence[int]) -> Indices:
    """Grow one part after another, each from beside the earlier ones along its heaviest edges.

    Of equal edges, it takes the one that borders on the same parts. That tiles a mesh regularly.
    """
    parts, degrees = np.full(len(weights), -1), weights.sum(1)
    pulls = np.zeros((len(sizes), len(weights)))
    # This is the share of a vertex's edges that are taken. At first a chain's end leads by a
    # little.
    taken = -1e-9 * np.count_nonzero(weights, axis=1)
    for part, size in enumerate(sizes):
        pull, borders = pulls[part], np.zeros(part)
        for _ in range(size):
            free = np.flatnonzero(parts < 0)
            ties = free[pull[free] >= _NEARLY * pull[free].max()]
            if len(ties) > 1 and pull[ties[0]]:
                near = np.flatnonzero(borders)
                shared = np.minimum(pulls[np.ix_(near, ties)], borders[near, None]).sum(0)
                ties = ties[pull[ties] + shared / 2 >= (pull[ties] + shared / 2).max() * (1 - 1e-9)]
            parts[vertex := ties[taken[ties].argmax()]] = part
            pull += weights[vertex]
            borders += pulls[:part, vertex]
            taken += weights[vertex] / np.maximum(degrees, 1e-300)
    return parts


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % each for each in range(2, factor)):
            yield factor
