"""The C core's softmax, against PyTorch's in float64."""

import pytest
import torch
from torch.testing import assert_close

from oarlock.graph.kernels import column_softmax


def softmax(scores, threads=1):
    before, scores = torch.get_num_threads(), scores.clone()
    torch.set_num_threads(threads)
    try:
        largest, totals = column_softmax.sums(scores, torch.float32)
        column_softmax.normalize(scores, largest, 1 / totals, out=scores)
    finally:
        torch.set_num_threads(before)
    return scores, largest + totals.log()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (63, 5), (1001, 83), (5, 0)])
def test_it_is_exact_and_the_same_on_any_number_of_threads(shape, dtype):
    torch.manual_seed(0)
    scores = (torch.randn(shape) * torch.logspace(-1, 2, shape[1])).to(dtype)
    shares, logarithms = softmax(scores)
    rounding = 2e-5 if dtype is torch.float32 else 2**-8
    assert_close(shares.double(), scores.double().softmax(0), rtol=rounding, atol=1e-37)
    assert_close(logarithms, scores.double().logsumexp(0).float())
    assert_close(softmax(scores, threads=3), (shares, logarithms), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_that_are_not_finite_give_what_pytorch_gives(dtype):
    scores = torch.zeros(200, 20, dtype=dtype)
    scores[:136, 0], scores[70, 1], scores[70, 2] = -torch.inf, torch.inf, torch.nan
    scores[:, 3], scores[3, 4] = -3e38, 3e38
    assert_close(softmax(scores)[0], scores.softmax(0), equal_nan=True)
