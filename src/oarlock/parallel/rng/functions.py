"""This module lists PyTorch's random functions, and finds out whether a model's code names any."""

import functools
import inspect
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock.parallel._torch import DISTRIBUTION_SAMPLERS

_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.dropout_, F.rrelu),
}
_ATTENTIONS = {F.scaled_dot_product_attention, F.multi_head_attention_forward}
_SAMPLERS = {
    *(torch.rand_like, torch.randn_like, torch.randint_like, torch.bernoulli, torch.multinomial),
    *(torch.normal, torch.poisson, torch.binomial, F.gumbel_softmax, *DISTRIBUTION_SAMPLERS),
    *(Tensor.bernoulli, Tensor.multinomial, Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_),
    *(Tensor.random_, Tensor.exponential_, Tensor.geometric_, Tensor.cauchy_, Tensor.log_normal_),
}
_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}

#: These functions draw numbers for the elements of a tensor that they are given.
TENSOR_DRAWS = _DROPOUTS | _ATTENTIONS | _SAMPLERS
RANDOM_FUNCTIONS = TENSOR_DRAWS | _FACTORIES

_NAMES = {each.__name__ for each in _SAMPLERS | _FACTORIES} | {"sample", "rsample"}
_CHOICES = {torch.multinomial, Tensor.multinomial}
_SIZE_READS = {Tensor.size, Tensor.__len__, Tensor.numel, torch.numel}


def shape_of_draw(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Size | None:
    """Return the shape that a random function will draw, or None if it is ragged."""
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if any(each.is_nested for each in tensors):
        return None
    tensors = tensors or [func(*args, **kwargs | {"device": "meta", "pin_memory": False})]
    shape = max((each.shape for each in tensors), key=lambda x: (x.numel() != 1, len(x)))
    if func in _CHOICES:
        return torch.Size([*shape[:-1], args[1] if args[1:] else kwargs["num_samples"]])
    return shape


def is_size_read(func: Any, result: object) -> bool:
    return isinstance(result, torch.Size) or func in _SIZE_READS


@functools.cache
def names_random_function(layer_class: type) -> bool:
    """Return whether `forward`, or a function that it names, may draw more than plain dropout."""
    pending, seen = [inspect.getattr_static(layer_class, "forward", None)], set()
    while pending:
        function = getattr(found := pending.pop(), "__func__", found)
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        pending.append(getattr(function, "__wrapped__", None))
        if function.__globals__.get("__name__", "").startswith("torch."):
            continue
        names = set(names_in(function.__code__))
        if names & _NAMES or names >= {"dropout", "weight"}:
            return True
        scopes = [function.__globals__, *map(vars, layer_class.__mro__)]
        scopes += [vars(x) for name in names if isinstance(x := scopes[0].get(name), ModuleType)]
        pending += [scope[name] for scope in scopes for name in names if name in scope]
    return False


def names_in(code: CodeType) -> list[str]:
    """Return the globals and attributes that the code reads, also in its comprehensions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]
