"""This module keeps tensors equal that share memory in one process, but not once sharded.

A view along a sharded dim lies in a gathered copy of its base. So does a plain tensor after
`parameter.data = plain`. Each such pair is linked for as long as both live, and a write to either
is carried to the other.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from oarlock.comm.reduce_op import ReduceOp
from oarlock.tensor._torch import is_traced, local_of
from oarlock.tensor.bits import bits_of
from oarlock.tensor.dtensors import laid_out, layout_of, wrap
from oarlock.tensor.gather import can_read, is_staged, readers_of
from oarlock.tensor.layout import Layout
from oarlock.tensor.move import transport_over
from oarlock.tensor.overlap import overlapping, tied_by_data
from oarlock.tensor.scatter import shard_like, store


class _WeakTensor:
    """This refers weakly to a tensor's memory, which `.data` and views may keep alive."""

    def __init__(self, tensor: Tensor) -> None:
        local = local_of(tensor)
        self.storage = weakref.ref(local.untyped_storage())
        self.layout = layout_of(tensor) if isinstance(tensor, DTensor) else None
        self.shape, self.dtype, self.device = tensor.shape, local.dtype, local.device
        self.geometry = local.storage_offset(), local.shape, local.stride()

    def get(self) -> Tensor:
        """Return the tensor. If its memory is gone, a blank lets this rank join the transfers."""
        local = torch.empty(self.geometry[1], dtype=self.dtype, device=self.device)
        if (storage := self.storage()) is not None:
            local.set_(storage, *self.geometry)
        return local if self.layout is None else wrap(local, self.layout, self.shape)


class _AliasLink:
    """A link joins a distributed base to a copy that must stay equal to it."""

    def __init__(self, base: DTensor, copy: Tensor, is_for_view: bool) -> None:
        self.is_for_view = is_for_view
        self.base, self.copy = _WeakTensor(base), _WeakTensor(copy)
        self.meshes = [readers_of(each) for each in (base, copy) if isinstance(each, DTensor)]
        #: Nothing reports a write to a plain copy, so it is compared with these earlier bits.
        self.last_seen: Tensor | None = None
        #: A plain copy is kept alive, since the script may write to it and drop it before we look.
        self.kept: Tensor | None = None
        if not isinstance(copy, DTensor):
            self.last_seen, self.kept = bits_of(shard_like(copy, base)).clone(), copy.detach()

    def ends_from(self, tensor: Tensor) -> tuple[_WeakTensor, _WeakTensor]:
        """Return the end in whose memory the tensor lies, and then the other end."""
        is_base = self.base.storage() is local_of(tensor).untyped_storage()
        return (self.base, self.copy) if is_base else (self.copy, self.base)


@dataclass
class _Survivor:
    """A survivor is a link whose far end is still alive on some rank."""

    link: _AliasLink
    #: The tensor in question lies at the near end.
    near: _WeakTensor
    far: _WeakTensor
    is_on_all_ranks: bool


_FEW_LINKS = 16
_links: weakref.WeakKeyDictionary[UntypedStorage, list[_AliasLink]] = weakref.WeakKeyDictionary()
#: After `a.data = b.data.t()`, the two are linked through a gathered copy. It is kept here, under
#: the memory of `a`.
_bridges: weakref.WeakKeyDictionary[UntypedStorage, Tensor] = weakref.WeakKeyDictionary()


def link(base: DTensor, copy: Tensor, is_for_view: bool = False) -> None:
    """Keep two equal tensors equal from now on. All ranks that can read them must call it."""
    if can_read(base) and can_read(copy) and not (base.is_meta or is_traced(base)):
        new = _AliasLink(base, copy, is_for_view)
        for each in (base, copy) if isinstance(copy, DTensor) else (base,):
            _links.setdefault(local_of(each).untyped_storage(), []).append(new)


def link_assigned(new: DTensor, value: Tensor) -> None:
    """Link `new` to the `value` that it was made from, for an assignment to `.data`."""
    if isinstance(value, DTensor) and _is_gathered(value):
        _bridges[local_of(new).untyped_storage()] = local_of(value)
        link(value, new)
    else:
        link(new, value)


def linked_copy(tensor: DTensor, layout: Layout) -> DTensor:
    """Return a linked copy of the tensor in another layout, in which a view can lie."""
    if (count := len(_links_of(tensor))) >= _FEW_LINKS and count.bit_count() == 1:
        _survivors(tensor)  # this drops dead links, which pile up if nobody writes
    link(tensor, copy := laid_out(tensor, layout), is_for_view=True)
    return copy


@contextlib.contextmanager
def kept_equal_if_shared(new: Tensor, old: Tensor) -> Iterator[None]:
    """Link `new` to the memory of `old`, if that outlives the block in which `old` drops it."""
    if (
        isinstance(new, DTensor)
        and not old.is_meta
        and old.nbytes == old.untyped_storage().nbytes()
    ):
        _link_to_sibling(new, old)
        link(new, old)
    for each in _links_of(new):
        each.kept = None
    yield
    _survivors(new)


def _link_to_sibling(new: DTensor, old: Tensor) -> None:
    """Link `new` to any tensor that was sharded out of the same memory, which will not last."""
    for each in (each for links in _links.values() for each in links):
        if each.copy.storage() is old.untyped_storage() and each.base.storage() is not None:
            # A stage keeps its weight in that memory, so its ranks would see other links.
            if is_staged(new) or each.copy.geometry != _WeakTensor(old).geometry:
                raise tied_by_data(old)
            link(each.base.get(), new)  # type: ignore[arg-type]
            return


def after_write(*groups: Iterable[Tensor]) -> None:
    """Carry what was written to these tensors to their aliases. All ranks that wrote call it.

    Whichever tensor goes first overwrites its aliases. So earlier groups go first, then trained
    tensors, and then bases, whose copies may lie in one vector with others.
    """
    if _links:
        ordered = (sorted(x, key=lambda x: (not x.requires_grad, _is_copy(x))) for x in groups)
        for tensor in dict.fromkeys(itertools.chain(*ordered)):
            _spread(tensor, None, towards_bases=True)


def check_apart(parameters: Iterable[Tensor]) -> None:
    """Raise if two of them are linked, since only one of their updates would survive."""
    if not _links:
        return
    updated = [each for each in parameters if each.requires_grad]
    memory: dict[Any, Tensor] = {each: local_of(each) for each in updated}
    owners = {}
    for parameter in updated:
        for each in _links_of(parameter):
            near, far = each.ends_from(parameter)
            is_its_own = near is each.base or near.storage() in _bridges
            if is_its_own and far.storage() not in (None, near.storage()):
                memory[far], owners[far] = local_of(far.get()), parameter
    for far in overlapping(memory) & owners.keys():
        raise tied_by_data(owners[far])


def before_read(tensors: Iterable[Tensor]) -> None:
    """Take in what the script wrote to the tensors' plain aliases. Nothing is sent."""
    if _links:
        for each in _plain_links(tensors):
            base = each.base.get()
            shard = shard_like(each.copy.get(), base)
            if not torch.equal(bits := bits_of(shard), each.last_seen):  # type: ignore[arg-type]
                local_of(base).copy_(shard)
                each.last_seen = bits.clone()


def before_step(tensors: Iterable[Tensor]) -> None:
    """Do as `before_read`, and also release the plain aliases that the script has dropped."""
    if _links:
        before_read(tensors := list(tensors))
        for each in list(_plain_links(tensors)):
            each.kept = None


def _spread(written: Tensor, source: _AliasLink | None, towards_bases: bool) -> None:
    for each in _links_of(written):
        each.kept = None
    for survivor in _survivors(written, source):
        is_to_base = survivor.far is survivor.link.base
        if is_to_base and not towards_bases:
            continue
        store(far := survivor.far.get(), near := survivor.near.get())
        if not isinstance(far, DTensor):
            survivor.link.last_seen = bits_of(shard_like(far, near)).clone()
        elif survivor.is_on_all_ranks:
            _spread(far, survivor.link, towards_bases=is_to_base)
            if is_to_base and not _is_gathered(far):  # such a bridge leads nowhere
                _bridges.pop(local_of(written).untyped_storage(), None)


def _survivors(tensor: Tensor, but: _AliasLink | None = None) -> list[_Survivor]:
    """Return the tensor's links whose other end lives on some rank, and forget the rest.

    The ranks have to agree on that, since each frees its garbage at its own time.
    """
    survivors, links = [], _links_of(tensor)
    for each in [each for each in links if each is not but]:
        near, far = each.ends_from(tensor)
        transport = transport_over(*each.meshes)
        # A stage keeps its weight where it was, and is then no reason to keep that memory equal.
        is_held = far.storage() is not None and far.storage() is not near.storage()
        holders = torch.tensor(int(is_held), device=transport.control_device)
        transport.all_reduce(holders, ReduceOp.SUM, sync=True)
        if count := int(holders):
            survivors.append(_Survivor(each, near, far, count == transport.size))
        else:
            links.remove(each)
            if not links:
                del _links[local_of(tensor).untyped_storage()]
    return survivors


def _is_gathered(tensor: Tensor) -> bool:
    """Return whether it lies in a copy from `linked_copy` that is still linked to its base."""
    return any(x.is_for_view and x.ends_from(tensor)[0] is x.copy for x in _links_of(tensor))


def _is_copy(tensor: Tensor) -> bool:
    return any(
        x.base.storage() is not local_of(tensor).untyped_storage() for x in _links_of(tensor)
    )


def _links_of(tensor: Tensor) -> list[_AliasLink]:
    if not isinstance(tensor, DTensor) or is_traced(tensor):
        return []
    return _links.get(local_of(tensor).untyped_storage(), [])


def _plain_links(tensors: Iterable[Tensor]) -> Iterator[_AliasLink]:
    for tensor in tensors:
        for each in _links_of(tensor):
            if each.last_seen is not None and each.copy.storage() is not None:
                yield each
