"""These functions update lists of tensors in place, with PyTorch's code wherever the formula
agrees.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adadelta import adadelta as torchs_adadelta
from torch.optim.adagrad import adagrad as torchs_adagrad
from torch.optim.adam import adam as torchs_adam
from torch.optim.sgd import sgd as torchs_sgd

from oarlock.graph._torch import uncoalesced_rows, without_autograd
from oarlock.sparse.ids import add_rows

Tensors = list[Tensor]
#: After this many steps PyTorch corrects no bias. Paddle's state holds the corrections themselves.
_LATE = 1e9


def update(
    rule: Callable[..., None],
    parameters: Tensors,
    gradients: Tensors,
    learning_rate: Tensor | float,
    factor: float,
    l2: float,
    states: Sequence[Tensors],
    powers: Sequence[Tensors],
    settings: Mapping[str, Any],
    is_lazy: bool,
) -> None:
    """Apply a rule.

    `states` have their parameters' shapes, and a lazy rule sees only a sparse gradient's rows.

    `l2` is the coefficient of weight decay, which a fused kernel adds in passing.
    """
    with without_autograd():
        if rule is sgd and not l2:  # a sparse gradient is added as it is, unsorted
            sgd(parameters, gradients, float(learning_rate) * factor, l2)
            return
        wholes, dense, gathered = [parameters, *states], [], []
        pieces = [list(each) for each in wholes]
        for index, gradient in enumerate(gradients):
            if gradient.is_sparse and is_lazy and not l2:
                rows, gradient = (sparse := gradient.coalesce()).indices()[0], sparse.values()
                for whole, piece in zip(wholes, pieces, strict=True):
                    piece[index] = whole[index].index_select(0, rows)
                    gathered.append((whole[index], rows, piece[index]))
            dense.append(_dense(gradient))
        rule(pieces[0], dense, float(learning_rate) * factor, l2, *pieces[1:], *powers, **settings)
        for tensor, rows, changed in gathered:
            tensor.index_copy_(0, rows, changed)


def _dense(gradient: Tensor) -> Tensor:
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        zeros = gradient.new_zeros(gradient.shape, layout=torch.strided)
        return add_rows(zeros, *uncoalesced_rows(gradient))
    return gradient.to_dense().contiguous()


def _steps(parameters: Tensors) -> Tensors:
    return [parameters[0].new_full((), _LATE, dtype=torch.float32)] * len(parameters)


def sgd(parameters: Tensors, gradients: Tensors, rate: float, l2: float) -> None:
    if l2:
        torch._foreach_mul_(parameters, 1 - rate * l2)
    dense: tuple[Tensors, Tensors] = [], []
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            add_rows(parameter, *uncoalesced_rows(gradient), -rate)
        else:
            dense[0].append(parameter)
            dense[1].append(gradient)
    if dense[0]:
        torch._foreach_add_(*dense, alpha=-rate)


def momentum(
    parameters: Tensors,
    gradients: Tensors,
    rate: float,
    l2: float,
    velocities: Any,
    mu: float,
    nesterov: bool,
) -> None:
    fixed: dict[str, Any] = {
        "weight_decay": l2,
        "dampening": 0,
        "maximize": False,
        "foreach": False,
    }
    torchs_sgd(parameters, gradients, velocities, lr=rate, momentum=mu, nesterov=nesterov, **fixed)


def adam(
    parameters: Tensors,
    gradients: Tensors,
    rate: float,
    l2: float,
    means: Tensors,
    squares: Tensors,
    powers1: Tensors,
    powers2: Tensors,
    beta1: float,
    beta2: float,
    epsilon: float,
    decay: float = 0.0,
) -> None:
    if decay:
        torch._foreach_mul_(parameters, 1 - rate * decay)
    root = math.sqrt(1 - float(powers2[0]))
    settings: dict[str, Any] = {"lr": rate * root / (1 - float(powers1[0])), "eps": epsilon * root}
    settings |= {
        "beta1": beta1,
        "beta2": beta2,
        "weight_decay": l2,
        "amsgrad": False,
        "maximize": False,
    }
    torchs_adam(
        parameters, gradients, means, squares, [], _steps(parameters), fused=True, **settings
    )
    torch._foreach_mul_(powers1, beta1)
    torch._foreach_mul_(powers2, beta2)


def adagrad(
    parameters: Tensors, gradients: Tensors, rate: float, l2: float, sums: Tensors, epsilon: float
) -> None:
    fixed: dict[str, Any] = {"weight_decay": l2, "lr_decay": 0, "maximize": False}
    fixed["fused"] = parameters[0].is_cpu
    torchs_adagrad(parameters, gradients, sums, _steps(parameters), lr=rate, eps=epsilon, **fixed)


def adadelta(
    parameters: Tensors,
    gradients: Tensors,
    rate: float,
    l2: float,
    squares: Tensors,
    updates: Tensors,
    rho: float,
    epsilon: float,
) -> None:
    settings: dict[str, Any] = {"lr": rate, "rho": rho, "eps": epsilon, "weight_decay": l2}
    torchs_adadelta(
        parameters, gradients, squares, updates, _steps(parameters), maximize=False, **settings
    )


def rmsprop(
    parameters: Tensors,
    gradients: Tensors,
    rate: float,
    l2: float,
    *states: Tensors,
    rho: float,
    epsilon: float,
    mu: float,
    centered: bool,
) -> None:
    """Step with epsilon inside the root and the rate inside the velocity, unlike PyTorch."""
    for parameter, gradient, velocity, square, mean in zip(
        parameters, gradients, *states, strict=True
    ):
        gradient = gradient.add(parameter, alpha=l2) if l2 else gradient
        variance = square.mul_(rho).addcmul_(gradient, gradient, value=1 - rho) + epsilon
        if centered:
            variance.addcmul_(mean.lerp_(gradient, 1 - rho), mean, value=-1)
        parameter.sub_(velocity.mul_(mu).addcdiv_(gradient, variance.sqrt_(), value=rate))


def adamax(
    parameters: Tensors,
    gradients: Tensors,
    rate: float,
    l2: float,
    *states: Tensors,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    """Step with epsilon added to the old norm, unlike PyTorch."""
    for parameter, gradient, mean, norm, power in zip(parameters, gradients, *states, strict=True):
        gradient = gradient.add(parameter, alpha=l2) if l2 else gradient
        torch.maximum(norm.mul_(beta2).add_(epsilon), gradient.abs(), out=norm)
        parameter.addcdiv_(mean.lerp_(gradient, 1 - beta1), norm, value=-rate / (1 - float(power)))
        power.mul_(beta1)
