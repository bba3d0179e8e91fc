"""This test shows whether a hook may be given each rank's gradient in place of their average."""

from collections.abc import Callable

import torch
from torch import Tensor


@torch.no_grad()
def is_affine(function: Callable[[Tensor], Tensor], at: Tensor) -> bool:
    """Return whether the function commutes with an average, as a mask, a factor or noise does.

    >>> is_affine(lambda x: x.tril() + torch.randn(2, 2), torch.ones(2, 2))
    True
    >>> is_affine(lambda x: x.clamp(-0.5, 0.5), torch.ones(2, 2))
    False
    """
    results = []
    for factor in (1, 2, -3):  # They add up to zero, in case a hook keeps a total.
        with torch.random.fork_rng([at.device] if at.is_cuda else []):
            result = function(at * factor).to_dense()
        results.append(result.to(torch.promote_types(result.dtype, torch.float32)))
    once, twice, opposite = results
    slack = max(1e-4, 16 * torch.finfo(at.dtype).eps) * opposite.abs().max()
    return not ((5 * once - 4 * twice - opposite).abs() > slack).any()
