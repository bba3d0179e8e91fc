"""Follows a batch from the loader to the loss, so that backward knows whose gradient it finds.

A loop may read ahead, skip batches, evaluate in between or add up several batches' losses, so the
batch that was yielded last says nothing. Its tensors carry its `Deal` instead, and pass it on to
what is computed from them. A wrapper takes it off its inputs and puts it on its outputs, so the
model itself runs on plain tensors.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.base._torch import in_backward
from oarlock.parallel import _torch, deals, uneven
from oarlock.parallel.deals import Deal
from oarlock.parallel.trees import leaves, map_leaves
from oarlock.parallel.uneven import Term

_CONCATENATIONS = {torch.cat, torch.concat, torch.concatenate, torch.vstack, torch.hstack}
_BACKWARDS = {Tensor.backward, torch.autograd.backward}
# These look at the class, or would store it.
_AS_PLAIN = {Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__}


class Origin(NamedTuple):
    #: The batches that a tensor may come from: several if its inputs could not be traced, and
    #: none if it is weighted already.
    deals: tuple[Deal, ...]
    is_traced: bool = True
    #: Of a number that combines several batches' losses: those, each with its own deals.
    terms: tuple[Term, ...] = ()
    #: Whether it has been through a model, as a state that is carried to the next batch has.
    is_output: bool = False


class ShareTensor(Tensor):
    """A tensor that was computed from this rank's share of a batch. It acts as any other."""

    _origin: Origin

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():  # a decorator would import the compiler for everyone
            return torch.compiler.disable(_call)(func, types, args, kwargs or {})
        return _call(func, types, args, kwargs or {})


def dealt(batch: Any, deal: Deal) -> Any:
    """The batch, with tensors that carry `deal`."""

    def marked(leaf: Any) -> Any:
        if type(leaf) not in (Tensor, ShareTensor):
            return leaf
        with _torch.ignoring_subclasses():
            alias = leaf if leaf.requires_grad else leaf.detach()  # it may be the dataset's own
        _mark([alias], Origin((deal,)))
        return alias

    return map_leaves(marked, batch)


def has_tensors(batch: Any) -> bool:
    return any(isinstance(each, ShareTensor) for each in leaves(batch))


def run_model(model: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Origin | None]:
    """Its outputs, and the origin that `pass_on` must give them."""
    shares = [each for each in leaves((args, kwargs)) if isinstance(each, ShareTensor)]
    origin = _leading(shares)._replace(terms=()) if shares else None
    if origin is None and (candidates := deals.candidates()):
        origin = Origin(candidates, is_traced=False)
    if origin and origin.deals:
        deals.claim(origin.deals[0])
    with as_plain(shares):
        return model(*args, **kwargs), origin


def pass_on(origin: Origin, outputs: Any) -> None:
    _mark(leaves(outputs), origin._replace(is_output=True))


def mark_weighted(result: Tensor, loss: Tensor) -> None:
    """So that it keeps its own weight, whatever is added to it."""
    if isinstance(loss, ShareTensor):
        _mark([result], Origin(()))


@contextlib.contextmanager
def as_plain(tensors: Iterable[Any]) -> Iterator[None]:
    """Inside, they are of class `Tensor`. They stay the same objects, in the same containers."""
    origins = {each: each._origin for each in tensors if isinstance(each, ShareTensor)}
    for each in origins:
        each.__class__ = Tensor  # type: ignore[assignment]
        del each._origin
    try:
        yield
    finally:
        for each, origin in origins.items():
            each._origin, each.__class__ = origin, ShareTensor


def _call(func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    shares = _shares_in((*args, *kwargs.values()))
    if func in _BACKWARDS:
        terms = [] if in_backward() else [x for each in _shares_in(args[:1]) for x in _terms(each)]
        with as_plain(shares), uneven.weighting(terms):
            return func(*args, **kwargs)
    origin = _leading(shares) if shares else None
    if origin and shares[1:] and func in _CONCATENATIONS:
        origin = _concatenated(shares, origin)
    if shares[1:] and len(losses := _losses_of_several_batches(shares)) > 1:
        args, kwargs, origin = _with_terms(func, args, kwargs, losses)
    # Other subclasses must get their turn, which they take only among classes that they know.
    is_with_others = any(each not in (ShareTensor, Tensor) for each in types)
    has_plain_turn = shares and (is_with_others or func in _AS_PLAIN)
    with as_plain(shares) if has_plain_turn else _torch.ignoring_subclasses():
        result = func(*args, **kwargs)
    if origin is not None and not _is_kept_by_script(result, args):
        _mark(result if isinstance(result, tuple | list) else [result], origin)
    return result


def _is_kept_by_script(result: Any, args: Sequence[Any]) -> bool:
    """`mask.to(x)` and `total.add_(x)` return a tensor that outlives the batch."""
    return bool(args) and result is args[0] and type(result) is Tensor and result.grad_fn is None


def _shares_in(arguments: Iterable[Any]) -> list[ShareTensor]:
    found = []
    for each in arguments:
        if isinstance(each, ShareTensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _shares_in(each)
    return found


def _mark(values: Iterable[Any], origin: Origin) -> None:
    with _torch.ignoring_subclasses():
        for each in values:
            # A count or a logged loss outlives its batch, and says nothing of the next.
            if type(each) in (Tensor, ShareTensor) and (
                each.ndim or each.requires_grad or _torch.is_in_custom_function()
            ):
                each._origin, each.__class__ = origin, ShareTensor


def _leading(shares: Sequence[ShareTensor]) -> Origin:
    """What is carried over from an earlier batch, as a running mean is, yields to the new one."""
    if all(each._origin is shares[0]._origin for each in shares):
        return shares[0]._origin
    return max(_foremost(shares), key=lambda x: max((y.serial for y in x.deals), default=-1))


def _foremost(shares: Sequence[ShareTensor]) -> list[Origin]:
    """Of those that say most surely which batch a loss will be of."""
    with _torch.ignoring_subclasses():
        ranks = [
            (x._origin.is_traced, x.grad_fn is not None, not x._origin.is_output) for x in shares
        ]
    best = max(ranks)
    return [each._origin for each, rank in zip(shares, ranks, strict=True) if rank == best]


def _concatenated(shares: Sequence[ShareTensor], leading: Origin) -> Origin:
    origins = _foremost(shares)
    if not all(each.is_traced and len(each.deals) == 1 for each in origins):
        return leading
    distinct = {each.deals[0].serial: each.deals[0] for each in origins}
    if len(distinct) == 1:
        return leading
    return leading._replace(deals=(Deal.of_all([*distinct.values()]),))


def _losses_of_several_batches(shares: Sequence[ShareTensor]) -> list[ShareTensor]:
    """The numbers among them, if one weight would not do for all."""
    with _torch.ignoring_subclasses():
        losses = [each for each in shares if each.grad_fn is not None and _is_number(each)]
    origins = [each._origin for each in losses]
    differ = any(each.terms or each.deals != origins[0].deals for each in origins)
    return losses if differ else []


def _is_number(share: ShareTensor) -> bool:
    return share.ndim == 0 or bool(share._origin.terms)


def _with_terms(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], losses: Sequence[ShareTensor]
) -> tuple[Sequence[Any], dict[str, Any], Origin]:
    """Gives each loss a node that only this operator reads, at which it can be weighted."""
    name = func.__name__
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    terms: list[Term] = []
    copies: dict[int, Tensor] = {}
    with _torch.ignoring_subclasses():
        for loss in losses:
            if loss._origin.terms or (is_in_place and loss is args[0]):
                terms += _terms(loss)
            elif id(loss) not in copies:
                copies[id(loss)] = loss.clone()
                terms.append(Term(copies[id(loss)].grad_fn, loss._origin.deals))
    args, kwargs = map_leaves(lambda each: copies.get(id(each), each), (args, kwargs))
    return args, kwargs, Origin((), terms=tuple(dict.fromkeys(terms)))


def _terms(loss: ShareTensor) -> tuple[Term, ...]:
    with _torch.ignoring_subclasses():
        node = loss.grad_fn
    return loss._origin.terms or (() if node is None else (Term(node, loss._origin.deals),))
