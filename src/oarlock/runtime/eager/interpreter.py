"""Runs each operator that PyTorch dispatches on this rank's shards of its operands."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from oarlock.base.errors import UnsupportedError, UsageError
from oarlock.base.random import forked
from oarlock.program import _torch, ops
from oarlock.program._torch import OpOverload, pytree
from oarlock.program.decompositions import DECOMPOSITIONS, FILLS
from oarlock.program.program import name_of
from oarlock.runtime._torch import below_dispatch, restride, returns_list
from oarlock.runtime.eager.kernels import Kernel, Kernels, Result
from oarlock.runtime.eager.operands import Operands
from oarlock.runtime.eager.values import Alias, GlobalTensor, Spec, Value
from oarlock.runtime.eager.views import View, Views
from oarlock.spmd.collectives import reseed
from oarlock.spmd.placement import PARTIAL, REPLICATED, Cut, Placements

aten = torch.ops.aten

NO_COLLECTIVES = (
    "A step is written for one device, and its tensors are the whole batch's, so it cannot call a "
    "collective itself. Remove the call; use BatchNorm in place of SyncBatchNorm."
)


class _Kind(Enum):
    COMPUTES = auto()
    DECOMPOSED = auto()
    FILLS = auto()
    IDENTITY = auto()
    VIEW = auto()
    WRITES = auto()
    COLLECTIVE = auto()
    #: It has nothing to do with values.
    OTHER = auto()


@functools.cache
def _kind_of(func: Any) -> _Kind:
    if func.namespace in ("prim", "profiler"):
        return _Kind.OTHER
    if func.namespace in ("c10d", "_c10d_functional"):
        return _Kind.COLLECTIVE
    if func in (aten.detach.default, aten.alias.default, aten.lift_fresh.default):
        return _Kind.IDENTITY
    signature = _torch.signature_of(func)
    if signature.written:
        return _Kind.WRITES
    if signature.is_view:
        return _Kind.VIEW
    if (func in FILLS and "self" in signature.names) or func is aten.bernoulli.p:
        return _Kind.FILLS
    return _Kind.DECOMPOSED if func in DECOMPOSITIONS else _Kind.COMPUTES


class Interpreter(_torch.TorchDispatchMode):
    """For one step."""

    def __init__(
        self,
        kernels: Kernels,
        operands: Operands,
        before_write: Callable[[Tensor], None],
        on_allocation: Callable[[Tensor], None] | None,
    ) -> None:
        """`before_write` is told of each plain tensor that is about to be written to."""
        super().__init__()
        self._kernels, self._operands, self._views = kernels, operands, Views(kernels, operands)
        self._before_write, self._on_allocation = before_write, on_allocation
        self.has_drawn = False
        #: The operators that ran on whole operands for want of a rule.
        self.without_rules: set[str] = set()

    def value_of(self, tensor: Tensor) -> Value:
        if (alias := self._operands.alias_of(tensor)) is None:
            return self._operands.plain_value(tensor)
        return alias.value if alias.version == alias.writes[0] else self._views.current(alias)

    def last_digest(self, tensor: GlobalTensor) -> int:
        """It tells the tensor's value from others, and takes no communication to find."""
        assert tensor.alias is not None
        return hash((tensor.alias.value.digest, tensor.alias.base.value.digest))

    def digest_of(self, tensor: Tensor) -> int:
        with below_dispatch():
            return self.value_of(tensor).digest

    def whole(self, tensor: Tensor) -> Tensor:
        """Its value as a plain tensor, outside autograd."""
        with below_dispatch():
            return self._operands.whole(self.value_of(tensor)).detach()

    def resharded(self, tensor: Tensor, placements: Placements) -> Tensor:
        """The same value, outside autograd."""
        with below_dispatch():
            value = self.value_of(tensor)
            local = self._operands.local(value, placements)
            local = local.clone() if value.spec.is_plain else local
            like = Result.of(_dense(tensor))
            spec = self._operands.spec(like, local.device, placements, value.spec.source)
            return self._operands.wrap(Alias(Value(local, spec, value.digest)))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kind, kwargs = _kind_of(func), kwargs or {}
        if kind is _Kind.COMPUTES:
            return self._compute(func, args, kwargs)
        if kind is _Kind.VIEW or kind is _Kind.IDENTITY:
            return self._view(func, kind, args, kwargs)
        if kind is _Kind.WRITES:
            return self._write(func, args, kwargs)
        if kind is _Kind.FILLS:
            return self._fill(func, args, kwargs)
        if kind is _Kind.DECOMPOSED:
            with self:
                result = DECOMPOSITIONS[func](
                    self._compute_own, **_torch.by_name(func, args, kwargs)
                )
            return self._compute(func, args, kwargs) if result is NotImplemented else result
        if kind is _Kind.COLLECTIVE:
            raise UsageError(NO_COLLECTIVES)
        return func(*args, **kwargs)

    def _kernel(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any = None
    ) -> tuple[Kernel, list[Value]]:
        """With the values of the tensors among the arguments."""
        values: list[Value] = []
        key = (
            target,
            self._key(args, values),
            *kwargs,
            (kwargs and self._key(kwargs.values(), values)) or None,
        )
        if (kernel := self._kernels.by_call.get(key)) is None:
            specs = iter([each.spec for each in values])
            args, kwargs = _with_tensors(args, kwargs, specs)
            named = (
                _torch.by_name(target, args, kwargs) if isinstance(target, OpOverload) else kwargs
            )
            kernel = self._kernels.by_call[key] = self._kernels.build(target, named, results)
        return kernel, values

    def _key(self, arguments: Any, values: list[Value]) -> tuple[Any, ...]:
        parts: list[Any] = []
        for each in arguments:
            kind = type(each)
            if kind is int:
                parts.append(each)
            elif isinstance(each, Tensor):
                values.append(value := self.value_of(each))
                parts.append(value.spec)
            elif kind is list or kind is tuple:
                parts.append(self._key(each, values))
            else:  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
                parts.append(repr(each))
        return tuple(parts)

    def _compute(
        self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any = None
    ) -> Any:
        kernel, values = self._kernel(target, args, kwargs, results)
        digest = hash((kernel.digest, *[each.digest for each in values]))
        if kernel.function is None:
            made = self._run_whole(kernel, target, args, kwargs, values)
            for index, each in enumerate(_listed(made)):
                if isinstance(each, Tensor):
                    self._declare(each, digest + index >> 1, kernel, kwargs)
            return made
        local = self._operands.local
        tensors = [local(*each) for each in zip(values, kernel.inputs, strict=True)]
        if kernel.is_random:
            with self._seeded_by_shard(kernel.outputs[0], tensors[0].device):
                made = kernel.function(tensors)
        else:
            made = kernel.function(tensors)
        if not kernel.specs:
            kernel.specs = [
                *map(
                    functools.partial(self._spec, kernel),
                    _listed(made),
                    kernel.results,
                    kernel.outputs,
                )
            ]
        if isinstance(made, Tensor):
            return self._result(made, kernel.specs[0], digest)
        pairs = enumerate(zip(made, kernel.specs, strict=True))
        return type(made)(self._result(x, spec, digest + i >> 1) for i, (x, spec) in pairs)

    def _compute_own(self, target: Any, type: Any, _: torch.device, /, **arguments: Any) -> Any:
        """For decompositions: a call of one of our own operators, whose results have that type."""
        with below_dispatch():
            results = [*map(_dense, type)] if isinstance(type, list) else _dense(type)
            return self._compute(target, (), arguments, results)

    def _run_whole(
        self,
        kernel: Kernel,
        target: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        values: Sequence[Value],
    ) -> Any:
        self.has_drawn |= kernel.is_random
        if not all(each.spec.is_plain for each in values):
            purpose = "" if kernel.has_rule else kernel.name
            self.without_rules.update(filter(None, [purpose]))
            wholes = (self._operands.whole(each, purpose) for each in values)
            args, kwargs = _with_tensors(args, kwargs, wholes)
        return self._kernels.as_it_came(target)(*args, **kwargs)

    def _declare(
        self, tensor: Tensor, digest: int, kernel: Kernel, kwargs: Mapping[str, Any]
    ) -> None:
        if kwargs.get("generator") is not None:  # which the ranks may not have seeded alike
            self._operands.forget(tensor)
        else:
            self._operands.declare(tensor, digest, kernel.source)
        if self._on_allocation:
            self._on_allocation(tensor)

    def _spec(
        self, kernel: Kernel, local: Any, like: Result | None, placements: Placements
    ) -> Spec | None:
        if like is None or not isinstance(local, Tensor):
            return None
        like = like._replace(dtype=local.dtype)
        return self._operands.spec(like, local.device, placements, kernel.source)

    def _result(self, local: Any, spec: Spec | None, digest: int) -> Any:
        if spec is None:
            return local
        if self._on_allocation:
            self._on_allocation(local)
        value, shape = Value(local, spec, digest), spec.shape
        # One rank alone may want to print a number, and C++ reads lengths straight from memory.
        is_small = not shape or (len(shape) == 1 and spec.dtype in (torch.int64, torch.int32))
        if not (is_small or spec.placements == self._kernels.whole):
            return self._operands.wrap(Alias(value))
        whole = self._operands.local(value, self._kernels.whole)
        self._operands.declare(whole, digest, spec.source)
        return whole

    @contextlib.contextmanager
    def _seeded_by_shard(self, placements: Placements, device: torch.device) -> Iterator[None]:
        """From the default generator, which checkpointing rewinds to repeat a draw."""
        self.has_drawn, seed = True, int(torch.randint(2**62, (), device="cpu"))
        place = zip(self._kernels.seat.place, placements, strict=True)
        with forked([device]):
            reseed(seed, hash(tuple(i for i, each in place if isinstance(each, Cut))), device)
            yield

    def _fill(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """These take only a tensor's shape, dtype or device, so nothing of it is gathered."""
        like, named = self.value_of(args[0]), _torch.by_name(func, args, kwargs)
        if like.spec.is_plain or named.get("generator") is not None:
            return self._compute(func, args, kwargs)
        kernel, _ = self._kernel(func, args, kwargs)
        result, placements = kernel.results[0], self._kernels.whole
        assert result is not None
        device = named.get("device") or like.local.device
        if "size" not in named:
            placements = tuple(REPLICATED if x is PARTIAL else x for x in like.spec.placements)
        shape = self._kernels.seat.shape(result.shape, placements)
        if func is aten.bernoulli.p:
            with self._seeded_by_shard(placements, device):
                draw = self._kernels.as_it_came(ops.dropout_mask)
                local = draw(
                    size=shape, keep=named["p"], value=1, dtype=result.dtype, device=device
                )
        else:
            number = named.get(FILLS[func], FILLS[func])
            local = torch.full((), number, dtype=result.dtype, device=device).expand(shape)
        spec = self._operands.spec(result, local.device, placements, like.spec.source)
        # Not a plain tensor, even if it is replicated: what is written into it may stay sharded.
        return self._operands.wrap(Alias(Value(local, spec, kernel.digest)))

    def _view(self, func: Any, kind: _Kind, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operands = self._operands
        if (parent := operands.alias_of(args[0])) is None:
            return func(operands.plain_value(args[0]).local, *args[1:], **kwargs)
        if kind is _Kind.IDENTITY:
            return operands.wrap(parent)
        taken = self._take_view(parent, func, args, kwargs)
        return [*map(operands.wrap, taken)] if isinstance(taken, list) else operands.wrap(taken)

    def _take_view(self, parent: Alias, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if func is aten.as_strided.default:  # which counts from the start of the base's memory
            named = _torch.by_name(func, args, kwargs)
            offset = (
                parent.value.spec.offset
                if named["storage_offset"] is None
                else named["storage_offset"]
            )
            parent = parent.base
            args, kwargs = (self._operands.wrap(parent), named["size"], named["stride"], offset), {}
        kernel, _ = self._kernel(func, args, kwargs)
        index = 0 if returns_list(func) else None
        return self._views.take(parent, View(func, tuple(args[1:]), kwargs, kernel, index))

    def _write(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        named = _torch.by_name(func, args, kwargs)
        written = [named[name] for name in _torch.signature_of(func).written]
        first, functional = written[0], _torch.out_of_place(func)
        alias = self._operands.alias_of(first) if isinstance(first, Tensor) else None
        if alias is not None and torch.Tag.inplace_view in func.tags:
            return self._change_view(func, functional, alias, args, kwargs)
        if alias is not None and functional is not None and len(written) == 1:
            names, _, positional, *_ = _torch.signature_of(functional)
            with self:
                new = functional(
                    *[named[x] for x in names[:positional]],
                    **{x: named[x] for x in names[positional:]},
                )
                fits = new.shape == first.shape and torch.can_cast(new.dtype, first.dtype)
                new = (
                    aten._to_copy.default(new, dtype=first.dtype)
                    if fits and new.dtype is not first.dtype
                    else new
                )
            if fits:
                self._views.write(alias, self.value_of(new))
                return first
        return self._write_whole(func, args, kwargs, pytree.tree_leaves(written))

    def _write_whole(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Any]
    ) -> Any:
        """The operator itself runs, on whole operands, and on copies of those that are sharded."""
        operands, given = self._operands, _tensors_in(args, kwargs)
        kernel, values = self._kernel(func, args, kwargs, results=())
        digest = hash((kernel.digest, *[each.digest for each in values]))
        targets = {id(each): each for each in written if isinstance(each, Tensor)}
        stand_ins: dict[int, Tensor] = {}
        for tensor, value in zip(given, values, strict=True):
            whole = stand_ins.get(id(tensor))
            whole = operands.whole(value) if whole is None else whole
            if id(tensor) in targets and value.spec.is_plain:
                self._before_write(whole)
            elif id(tensor) in targets:
                whole = whole.clone()
            stand_ins[id(tensor)] = whole
        self.has_drawn |= kernel.is_random
        args, kwargs = _with_tensors(args, kwargs, (stand_ins[id(each)] for each in given))
        made = func(*args, **kwargs)
        for key, tensor in targets.items():
            self._declare(new := stand_ins[key], digest, kernel, kwargs)
            if (alias := operands.alias_of(tensor)) is not None:
                if new.shape != tensor.shape:
                    raise UnsupportedError(f"{name_of(func)} cannot resize a sharded tensor.")
                self._views.write(alias, operands.plain_value(new))
        originals = {id(stand_ins[key]): tensor for key, tensor in targets.items()}
        return pytree.tree_map_only(Tensor, lambda x: originals.get(id(x), x), made)

    def _change_view(
        self, func: Any, functional: Any, alias: Alias, args: Sequence[Any], kwargs: Any
    ) -> Tensor:
        """As `unsqueeze_` does."""
        tensor = args[0]
        if functional is None or not (
            _torch.signature_of(functional).is_view and type(tensor) is GlobalTensor
        ):
            raise UnsupportedError(f"{name_of(func)} cannot change the memory of a sharded tensor.")
        if _kind_of(functional) is _Kind.VIEW:
            tensor.alias = alias = self._take_view(alias, functional, args, kwargs)
            spec = alias.value.spec
            restride(tensor, spec.shape, spec.stride, spec.offset)
        return tensor


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


def _dense(like: Any) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


def _tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return [x for each in (*args, *kwargs.values()) for x in _listed(each) if isinstance(x, Tensor)]


def _with_tensors(
    args: Sequence[Any], kwargs: Mapping[str, Any], others: Iterator[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with those in the places of their tensors."""

    def one(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(one, value)]
        return next(others) if isinstance(value, Tensor) else value

    return [*map(one, args)], {name: one(each) for name, each in kwargs.items()}
