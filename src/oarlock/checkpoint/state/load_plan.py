"""A load plan matches nested state with a checkpoint. Nothing changes until all of it fits."""

import difflib
import functools
import math
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.distributed.tensor import DTensor

from oarlock.base.errors import ArgumentTypeError, CheckpointError
from oarlock.base.words import excerpt, listed
from oarlock.checkpoint.manifest import KeyPath, TensorEntry, key_of
from oarlock.checkpoint.master_weights import MASTER
from oarlock.checkpoint.pretrained.reader import ModelReader
from oarlock.checkpoint.readers.reader import CheckpointReader
from oarlock.checkpoint.state import live, unexpected
from oarlock.checkpoint.state.flatten import check_has_memory
from oarlock.checkpoint.state.optimizers import OptimizerLoad
from oarlock.checkpoint.state.saved import Destination, Pending, SavedState, marker_of
from oarlock.checkpoint.streamed import Streamed
from oarlock.comm.describe import describe_tensor

_MOST_KEYS_LISTED = 100
_RENAMED_ADVICE = (
    "The folder seems to have these under other names, so strict=False does not skip them. Pass "
    "the transformers or PEFT model itself, of the class that the folder is for. To skip them all "
    "the same, pass the part of the model's state_dict() that the folder has."
)
_CONVERSION_ADVICE = (
    "If transformers converts this folder's tensors, pass its model itself, and not a state_dict() "
    "or a module around it. Otherwise "
)
# An object's smaller tensors are replaced, not overwritten, as it may share them with others.
_SMALLEST_REUSED_BYTES = 2**20


class LoadPlan:
    def __init__(
        self,
        state: Any,
        reader: CheckpointReader,
        position: int,
        size: int,
        fallback_rank: int | None,
    ) -> None:
        live.checked_state(state)
        self._reader = reader = ModelReader.for_state(state, reader)
        self.saved = SavedState(reader, position, size, fallback_rank)
        self._is_bare_model = reader.is_bare_model
        self._extra: dict[str, TensorEntry] = {}
        #: For a Hugging Face model, this maps a key to the top-level part that it belongs to.
        self._parts: dict[str, tuple[KeyPath, str]] = {}
        #: The checkpoint has nothing for these parts of a `DistModel`, such as its optimizer.
        self.skipped: dict[str, Any] = {}
        self.tensors: list[Tensor] = []
        self._state, self._position, self._size = state, position, size
        self._streams: list[tuple[Streamed, Mapping[str, Any]]] = []
        self._names = live.TensorNames()
        self._absent: list[tuple[str, Tensor | None]] = []
        self._mismatches: list[str] = []
        self._refilled: set[int] = set()
        self._optimizers: list[OptimizerLoad] = []
        # `{"model": model}` finds its weights in a folder that has no word for the model.
        self._has_one_model = not isinstance(state, Mapping) or (
            sum(map(live.may_be_model, state.values())) == 1
        )
        self.apply = self._match((), state)
        for each in self._optimizers:  # last, when all parameters have names
            each.match(self.saved, self._names)
            self._absent += [(key, None) for key in each.missing]
            self._mismatches += each.mismatches
        #: A tied tensor is not missing if it was saved under any of its names.
        self.missing = [k for k, t in self._absent if t is None or not self.saved.loader.has(t)]

    def unexpected(self) -> list[str]:
        """Return the keys that the checkpoint has for a module and this rank does not load."""
        # A tied weight is not lost if it is loaded under another of its names.
        loaded = {x.pieces for x in self.saved.used.values() if isinstance(x, TensorEntry)}
        return [key for key, entry in self._extra.items() if entry.pieces not in loaded]

    def check(self, strict: bool) -> None:
        problems = list(self._mismatches[:_MOST_KEYS_LISTED])
        if self._mismatches[_MOST_KEYS_LISTED:]:
            problems.append(f"{len(self._mismatches) - _MOST_KEYS_LISTED} more do not fit.")
        renamed = self._renamed() if self._is_bare_model else []
        if missing := self.missing if strict else renamed:
            close = difflib.get_close_matches(missing[0], list(self.saved), n=1, cutoff=0.5)
            problems.append(
                f"The checkpoint lacks {listed(missing, _MOST_KEYS_LISTED)}. "
                + (f"Nearest to {missing[0]}, it has {excerpt(close[0])}. " if close else "")
                + (_RENAMED_ADVICE if renamed else self._advice_for_missing())
            )
        if ambiguous := [key for key in self.saved.used if key in self.saved.ambiguous]:
            problems.append(
                f"{listed(ambiguous, _MOST_KEYS_LISTED)} differed between the ranks that saved the "
                "checkpoint, and this job has another number of ranks. Load it on as many, leave "
                "these keys out of the state, or pass fallback_rank=0 to give all rank 0's values."
            )
        if problems:
            raise CheckpointError("\n  ".join(["Nothing has been changed.", *problems]))
        self.saved.loader.check()

    def fill(self) -> None:
        self.saved.loader.fill()
        for stream, saved in self._streams:
            stream.prepare_load(saved, self._position)

    def _advice_for_missing(self) -> str:
        is_unconverted = self._is_bare_model and not isinstance(self._reader, ModelReader)
        has_others = any(key not in self.saved.used for key in self.saved)
        return (
            _CONVERSION_ADVICE * (is_unconverted and has_others)
            + "strict=False skips missing keys."
        )

    def _renamed(self) -> list[str]:
        """Return the missing keys that a Hugging Face folder seems to have under other names.

        A new head needs `strict=False`, which would otherwise leave these weights random too.
        """
        if not self.saved.used:
            return self.missing
        with_extra = {self._parts[key] for key in self.unexpected() if key in self._parts}
        return [key for key in self.missing if self._parts.get(key) in with_extra]

    def _match(self, path: KeyPath, value: Any) -> Pending:
        if isinstance(value, Tensor) and not value.is_sparse:
            self._match_tensor(path, value)
            return lambda: value
        if isinstance(value, optim.Optimizer):
            self._optimizers.append(load := OptimizerLoad(self._optimizer_path(path), value))
            return load.apply
        if isinstance(value, live.HasParts):
            return self._match_parts(path, value)
        if isinstance(value, live.ExposesState):
            pending = self._match(path, value.live_state())
            return lambda: (pending(), value)[1]
        if isinstance(value, nn.Module):
            return self._match_module(path, value)
        if (branches := live.branches_of(value)) is not None:
            return self._match_branches(path, value, branches)
        if not self.saved.has(path):
            self._absent.append((key_of(path), None))
            return lambda: value
        if isinstance(value, torch.Generator):
            data = self.saved.value(path)
            return lambda: value.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        if isinstance(value, Streamed):
            return self._match_stream(path, value)
        if live.is_stateful(value):
            return self._match_object(path, value)
        if id(value) in self._refilled:  # one placeholder under several keys
            return self.saved.rebuild(path)
        self._refilled.add(id(value))
        return functools.partial(_refilled, value, self.saved.rebuild(path))

    def _optimizer_path(self, path: KeyPath) -> KeyPath:
        """Return where it was saved. A `DistModel`'s optimizer and a plain one load alike."""

        def is_so_named(each: KeyPath) -> bool:
            return key_of(each).rpartition(".")[2] == "optimizer"

        if self.saved.has(path) or not is_so_named(path):
            return path
        saved = [each for each in self.saved.parents_of("hyperparameters") if is_so_named(each)]
        return saved[0] if len(saved) == 1 else path

    def _match_parts(self, path: KeyPath, whole: live.HasParts) -> Pending:
        parts = []
        for inner, part in live.parts_of(whole, path, self._state, is_saving=False).items():
            if inner == path or self.saved.has(self._optimizer_path(inner)):
                parts.append(self._match(inner, part))
            elif not self._is_bare_model:
                self.skipped[key := key_of(inner)] = part
                # A flat `state_dict()` has the part's tensors among the model's.
                beside = self.saved.tensors_in(path).items()
                self._extra |= {name: x for name, x in beside if name.startswith(f"{key}.")}

        def apply() -> live.HasParts:
            for pending in parts:
                pending()
            return whole

        return apply

    def _match_tensor(self, path: KeyPath, tensor: Tensor, prefix: str = "") -> None:
        self.tensors.append(tensor)
        check_has_memory(tensor, key := key_of(path))
        self._names.add(tensor, path)
        found = next((k for k in self._spellings(path, prefix) if self.saved.entry(k)), None)
        if found is None:
            is_derived = key.endswith(f".{MASTER}") and "optimizer." in key  # from its parameter
            self._absent += [(key, tensor)] * (not is_derived)
        elif not isinstance(entry := self.saved.entry(found), TensorEntry):
            self._mismatches.append(f"{key} is a tensor here, but not in the checkpoint.")
        elif self._fits(key, entry, tensor):
            self.saved.loader.add(found, entry, tensor)

    def _spellings(self, path: KeyPath, prefix: str) -> Sequence[str]:
        if not self._is_bare_model:
            return [key_of(path)]
        name = key_of(path[1:] if self._has_one_model and path[1:] else path)
        # Hugging Face saves some models with their head, and others without.
        return [key_of(path), name, name.removeprefix(prefix), prefix + name]

    def _fits(self, key: str, entry: TensorEntry, tensor: Tensor) -> bool:
        dtype = tensor.dtype if entry.dtype is None else entry.torch_dtype
        if entry.shape == tensor.shape and torch.can_cast(dtype, tensor.dtype):
            return True
        self._mismatches.append(
            f"{key} is {describe_tensor(tensor.dtype, tensor.shape)} here, but "
            f"{describe_tensor(dtype, entry.shape)} in the checkpoint."
        )
        return False

    def _match_module(self, path: KeyPath, wrapped: nn.Module) -> Pending:
        module = live.unwrapped(wrapped)
        in_place = {*map(id, module.parameters()), *map(id, module.buffers())}
        via_hooks: dict[str, Pending] = {}
        subject, items = module, list(live.module_state(module))
        if isinstance(self._reader, ModelReader):  # a PEFT model's folder has only a part of it
            subject, names = self._reader.subject, self._reader.names
            items = [(names[name], key, value) for name, key, value in items if name in names]
        prefix = unexpected.base_prefix(subject)
        self._find_extra(path, subject, {name for name, _, _ in items}, prefix)
        for name, key, value in items:
            if id(value) in in_place and not value.is_sparse:
                self._match_tensor((*path, name), value, prefix)
            elif name.endswith("_extra_state") and self.saved.has((*path, name)):
                via_hooks[key] = self.saved.rebuild((*path, name))
            else:  # made by a hook, which has a counterpart that must see it
                via_hooks[key] = self._match((*path, name), value)

        def apply() -> nn.Module:
            if via_hooks:
                loaded = {key: pending() for key, pending in via_hooks.items()}
                module.load_state_dict({**module.state_dict(), **loaded}, strict=False)
            return wrapped

        return apply

    def _find_extra(self, path: KeyPath, module: nn.Module, own: set[str], prefix: str) -> None:
        """Record the checkpoint's tensors for this module whose names are not among `own`."""
        starts = [key_of((*path, ""))]
        if self._is_bare_model and self._has_one_model:
            starts.append(key_of((*path[1:], "")))
        tensors = self.saved.tensors_in(() if self._is_bare_model else path)
        keys = {}
        for key in tensors:
            if (start := next(filter(key.startswith, starts), None)) is not None:
                keys[key.removeprefix(start)] = key
        saved = {name: tensors[key] for name, key in keys.items()}
        extra = {keys[x]: x for x in unexpected.names(module, own, saved, self._is_bare_model)}
        self._extra |= {key: tensors[key] for key in extra}
        if self._is_bare_model and prefix:
            names = {key_of((*path, name)): name for name in own} | extra
            self._parts |= {key: (path, unexpected.part_of(x, prefix)) for key, x in names.items()}

    def _match_branches(
        self, path: KeyPath, container: Any, branches: Mapping[Any, Any]
    ) -> Pending:
        entry = self.saved.entry(key_of(path)) if isinstance(container, list | tuple) else None
        if entry and (marker := marker_of(entry)) and marker["size"] != len(container):
            self._mismatches.append(
                f"{key_of(path)} has {len(container)} items here, but {marker['size']} in the "
                "checkpoint."
            )
        if not isinstance(container, MutableMapping | list | tuple) and any(
            live.is_plain(each) or isinstance(each, np.ndarray) for each in branches.values()
        ):
            raise ArgumentTypeError(f"{key_of(path) or 'The state'} cannot be changed. Use a dict.")
        items = {name: self._match((*path, name), item) for name, item in branches.items()}

        def apply() -> Any:
            loaded = {name: pending() for name, pending in items.items()}
            changed = {name: new for name, new in loaded.items() if new is not branches[name]}
            if changed and isinstance(container, tuple):
                return getattr(container, "_make", tuple)(loaded.values())
            for name, new in changed.items():
                container[name] = new
            return container

        return apply

    def _match_stream(self, path: KeyPath, stream: Streamed) -> Pending:
        self._streams.append((stream, saved := self.saved.deferred(path)))
        if mismatch := stream.mismatch(saved):
            self._mismatches.append(f"{key_of(path)} {mismatch}")

        def apply() -> Streamed:
            stream.load_shard(saved, self._position, self._size)
            return stream

        return apply

    def _match_object(self, path: KeyPath, stateful: Any) -> Pending:
        """Give the object its state as it was saved, which may have grown. The object checks it."""
        current = stateful.state_dict()

        def destination_for(inner: KeyPath, entry: TensorEntry) -> Destination:
            like = _item_at(current, inner[len(path) :])
            if isinstance(like, DTensor):
                return Destination(like if self._fits(key_of(inner), entry, like) else None)
            if not isinstance(like, Tensor) or entry.dtype is None or entry.is_numpy:
                return Destination()
            is_large = math.prod(entry.shape) * like.itemsize >= _SMALLEST_REUSED_BYTES
            if is_large and (like.shape, like.dtype) == (entry.shape, entry.torch_dtype):
                return Destination(like)
            new = torch.empty(entry.shape, dtype=entry.torch_dtype, device=like.device)
            return Destination(new, like.dtype if like.shape == entry.shape else None)

        pending = self.saved.rebuild(path, destination_for)

        def apply() -> Any:
            stateful.load_state_dict(pending())
            return stateful

        return apply


def _item_at(tree: Any, path: KeyPath) -> Any:
    for name in path:
        tree = (live.branches_of(tree) or {}).get(name)
    return tree


def _can_hold(own: np.ndarray, loaded: np.ndarray) -> bool:
    return own.flags.writeable and (own.shape, own.dtype) == (loaded.shape, loaded.dtype)


def _refilled(own: Any, pending: Pending) -> Any:
    """Refill a list, dict, set or array in place, because the user may hold a reference to it."""
    match own, (loaded := pending()):
        case list(), list():
            own[:] = loaded
        case (MutableMapping(), Mapping()) | (set(), set()):
            own.clear()
            own.update(loaded)
        case np.ndarray(), np.ndarray() if _can_hold(own, loaded):
            own[...] = loaded
        case _:
            return loaded
    return own
