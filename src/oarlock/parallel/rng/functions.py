"""This module lists PyTorch's random functions, and finds out whether a model's code names any."""

import functools
import inspect
import weakref
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock.base.errors import UsageError
from oarlock.parallel._torch import DISTRIBUTION_SAMPLERS, forward_hooks

_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(torch.dropout, torch.dropout_, F.rrelu),
}
_ATTENTIONS = {F.scaled_dot_product_attention, F.multi_head_attention_forward}
_TENSOR_SAMPLERS = {
    *(torch.rand_like, torch.randn_like, torch.randint_like, torch.bernoulli, torch.multinomial),
    *(torch.normal, torch.poisson, torch.binomial, F.gumbel_softmax, *DISTRIBUTION_SAMPLERS),
    *(Tensor.bernoulli, Tensor.multinomial, Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_),
    *(Tensor.random_, Tensor.exponential_, Tensor.geometric_, Tensor.cauchy_, Tensor.log_normal_),
    # These can be overridden themselves, which hides the draws inside them.
    *(nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_),
}
FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm}
SAMPLERS = _TENSOR_SAMPLERS | FACTORIES
#: These functions draw numbers for the elements of a tensor that they are given.
TENSOR_DRAWS = _DROPOUTS | _ATTENTIONS | _TENSOR_SAMPLERS
_RANDOM_FUNCTIONS = TENSOR_DRAWS | FACTORIES

NAMES_OF_DRAWS = {each.__name__ for each in SAMPLERS} | {"sample", "rsample"}
_CHOICES = {torch.multinomial, Tensor.multinomial}
_SIZE_READS = {Tensor.size, Tensor.__len__, Tensor.numel, torch.numel}
NUMBER_READS = {Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}
ARRAY_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
#: These hand a tensor's values to code that no mode sees.
VALUE_READS = {
    *(*NUMBER_READS, *ARRAY_READS, Tensor.data_ptr, Tensor.untyped_storage, Tensor.__contains__),
    *(Tensor.equal, torch.equal, Tensor.allclose, torch.allclose, Tensor.__reduce_ex__),
}
#: These take nothing but the dtype and the device from their first operand.
LIKE_FACTORIES = {Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}
_ASSIGNMENTS = {f"__{x}__" for x in ("setitem", "iadd", "isub", "imul", "iand", "ior", "ixor")}


def is_draw(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether the call may draw from a default generator."""
    if func not in _RANDOM_FUNCTIONS or kwargs.get("generator") is not None:
        return False
    if func is F.scaled_dot_product_attention:
        return bool(args[4] if args[4:] else kwargs.get("dropout_p"))
    return bool(kwargs.get("training", True)) and kwargs.get("device") != "meta"


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += tensors_among(each)
    return found


def operands_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors whose values or shapes a call's result depends on."""
    if func in (Tensor.to, Tensor.type_as):
        return [args[0]]
    return tensors_among([*args[func in LIKE_FACTORIES :], *kwargs.values()])


def target_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Return the tensor that a call overwrites, if any."""
    name = getattr(func, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_in_place or name in _ASSIGNMENTS or kwargs.get("inplace"):
        target = args[0] if args else kwargs.get("tensor")
    else:
        target = kwargs.get("out")
    return target if isinstance(target, Tensor) else None


def undecidable(line: str, reason: str) -> UsageError:
    return UsageError(
        f"The random draw at {line} {reason}. Say whom it is for: make it inside `with "
        'dist.rng_state("local_seed")` if it is for this rank\'s samples, or inside `with '
        'dist.rng_state("global_seed")` if all ranks must share it.'
    )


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


def names_random_function(layer: nn.Module) -> bool:
    """Return whether a layer, its hooks or the functions it keeps may draw more than dropout."""
    kept = (each for each in vars(layer).values() if callable(each))
    codes = (_code_of(each) for each in (*forward_hooks(layer), *kept))
    own = inspect.getattr_static(type(layer), "forward", None)
    return any(_names_a_draw(each, type(layer)) for each in (own, *codes))


def _code_of(function: Any) -> Any:
    """Return the plain function that runs when this is called."""
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    function = getattr(function, "__func__", function)
    if isinstance(function, FunctionType):
        return function
    return inspect.getattr_static(type(function), "__call__", None)


#: A function that is kept by a layer must not be kept alive here, as it may refer to the layer.
_verdicts = weakref.WeakKeyDictionary[FunctionType, dict[type, bool]]()


def _names_a_draw(function: Any, layer_class: type) -> bool:
    if not isinstance(function := getattr(function, "__func__", function), FunctionType):
        return False
    by_class = _verdicts.setdefault(function, {})
    if layer_class not in by_class:
        by_class[layer_class] = _reaches_a_draw(function, layer_class)
    return by_class[layer_class]


def _reaches_a_draw(start: FunctionType, layer_class: type) -> bool:
    pending, seen = list[Any]([start]), set()
    while pending:
        function = getattr(found := pending.pop(), "__func__", found)
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        pending.append(getattr(function, "__wrapped__", None))
        if function.__globals__.get("__name__", "").startswith("torch."):
            continue
        names = set(names_in(function.__code__))
        if names & NAMES_OF_DRAWS or names >= {"dropout", "weight"}:
            return True
        scopes = [function.__globals__, *map(vars, layer_class.__mro__)]
        scopes += [vars(x) for name in names if isinstance(x := scopes[0].get(name), ModuleType)]
        pending += [scope[name] for scope in scopes for name in names if name in scope]
    return False


def names_in(code: CodeType) -> list[str]:
    """Return the globals and attributes that the code reads, also in its comprehensions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]
