"""The operator that never holds the whole logits, against autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from oarlock.graph.kernels import linear_loss
from oarlock.graph.kernels.linear_loss import LOSSES, OF_BIAS, OF_HIDDEN, OF_WEIGHT

ROWS, CLASSES, WIDTH = 300, 20_001, 32


def operands(rows=ROWS):
    torch.manual_seed(0)
    hidden, weight = torch.randn(rows, WIDTH), torch.randn(CLASSES, WIDTH) / 4
    return hidden, weight, torch.randn(CLASSES), torch.randint(CLASSES, (rows,))


def fused(hidden, weight, bias, target):
    results = linear_loss.linear_cross_entropy(
        *(hidden, weight, bias, target, None, torch.tensor(0.5), None, -100, 1.0, None),
        *(CLASSES, torch.float32, [LOSSES, OF_HIDDEN, OF_WEIGHT, OF_BIAS]),
    )
    return [each for each in results if each is not None]


def plain(hidden, weight, bias, target):
    leaves = [each.double().requires_grad_() for each in (hidden, weight, bias)]
    losses = F.cross_entropy(F.linear(*leaves), target, reduction="none")
    return [x.float() for x in (losses, *torch.autograd.grad(losses.sum() / 2, leaves))]


@pytest.mark.parametrize(("rows", "ignored"), [(ROWS, 0), (ROWS, 140), (20, 20), (0, 0)])
def test_chunks_add_up_to_the_whole(rows, ignored):
    *given, target = operands(rows)
    target[torch.randperm(rows)[:ignored]] = -100
    assert linear_loss.rows_at_a_time(ROWS, CLASSES, WIDTH, 4) < ROWS - 140
    assert_close(fused(*given, target), plain(*given, target))


def test_classes_may_be_ruled_out_by_their_bias():
    hidden, weight, bias, target = operands(20)
    bias[5000:] = -torch.inf
    assert_close(
        fused(hidden, weight, bias, target % 5000), plain(hidden, weight, bias, target % 5000)
    )


def test_ignored_rows_are_not_multiplied():
    hidden, weight, _, target = operands(128)
    target[32:] = -100
    with FlopCounterMode(display=False) as counter:
        fused(hidden.bfloat16(), weight.bfloat16(), None, target)
    assert 0 < counter.get_total_flops() <= 3 * 2 * 32 * CLASSES * WIDTH


def test_a_nan_in_an_ignored_row_reaches_the_gradients_as_in_pytorch():
    hidden, weight, bias, target = operands(40)
    hidden[-1], target[16:] = torch.nan, -100
    given = hidden, weight, bias, target
    assert_close(fused(*given), plain(*given), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_a_confident_targets_gradient_survives_bfloat16():
    hidden, weight, bias, target = operands(16)
    hidden, weight, target = hidden.bfloat16() / 8, weight.bfloat16(), target * 0
    bias = torch.zeros(CLASSES).index_fill_(0, target[:1], 18).bfloat16()
    found, exact = (each(hidden, weight, bias, target)[-1][0] for each in (fused, plain))
    assert_close(found, exact, rtol=0.05, atol=0)


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_target_out_of_range_is_refused_as_pytorch_does(label):
    *given, target = operands(4)
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        fused(*given, target.fill_(label))
