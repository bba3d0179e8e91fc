"""Gives values to a model that was built on the meta device, one layer at a time."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from oarlock.base._torch import version_of
from oarlock.base.errors import UsageError
from oarlock.comm import world
from oarlock.program._torch import tensor_tables
from oarlock.runtime.state import ModelState
from oarlock.tensor._torch import local_of
from oarlock.tensor.mesh import ProcessMesh
from oarlock.tensor.patches import fill_from


class DeferredValues:
    """The tensors that still need values. One that a checkpoint has written to no longer does."""

    def __init__(self, state: ModelState, seed: int) -> None:
        self._state, self._seed = state, seed
        #: Their versions when they got their memory, once they have.
        self._unset: dict[str, int | None] = {
            k: None for k, x in state.tensors().items() if x.is_meta
        }

    @property
    def is_done(self) -> bool:
        return not self._unset

    def allocate(self) -> None:
        """Gives memory to what no plan has placed yet, for a checkpoint to be loaded into."""
        state, mesh = self._state, ProcessMesh(range(world.get_world_size()))
        with self.moving():
            for key, tensor in state.tensors().items():
                if tensor.is_meta:
                    state.place(key, mesh, state.by_rows(tensor, mesh))

    def initialize(self) -> None:
        if self._unset:
            self._forget_loaded()
            _initialize(self._state, list(self._unset), self._seed)
            self._unset = {}

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """Laying the tensors out anew must not count as writing to them."""
        self._forget_loaded()
        yield
        tensors = self._state.tensors()
        self._unset = {key: _version(tensors[key]) for key in self._unset}

    def _forget_loaded(self) -> None:
        tensors = self._state.tensors()
        self._unset = {k: x for k, x in self._unset.items() if x in (None, _version(tensors[k]))}


def _version(tensor: Tensor) -> int:
    """A write to a distributed tensor is not counted on its local one, nor the other way round."""
    return version_of(tensor) + version_of(local_of(tensor))


def _initialize(state: ModelState, keys: Collection[str], seed: int) -> None:
    """Each layer is made whole from a seed of its own, so the values do not depend on the plan.

    Its own initialiser runs, and then those of the layers around it, which may rescale it.
    """
    tensors, names = state.tensors(), {each: name for name, each in state.model.named_modules()}
    layers: dict[nn.Module, list[str]] = {}
    for key in keys:
        layers.setdefault(state.holders[key][0][0], []).append(key)
    with torch.no_grad(), torch.random.fork_rng([]), _all_on_meta(state) as put:
        for number, layer in enumerate(names):
            if layer not in layers:
                continue
            torch.default_generator.manual_seed(hash((seed, number)) % 2**63)
            own = [key for key, holders in state.holders.items() if holders[0][0] is layer]
            for key in own:
                like = tensors[key]
                put(key, torch.full(like.shape, _unset(like), dtype=like.dtype, device="cpu"))
            for initializer in _initializers(state.model, names[layer]):
                initializer()
            values = state.tensors()
            for key in layers[layer]:
                if _has_unset(values[key]):
                    raise UsageError(
                        f"{key} is on the meta device, and no reset_parameters() of "
                        f"{type(layer).__name__} or of a layer around it sets it. Add one, or load "
                        "a checkpoint that has it before the first step."
                    )
                fill_from(tensors[key], values[key], key)
            for key in own:
                put(key, values[key].to("meta"))


def _unset(tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return 0 if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max


def _has_unset(tensor: Tensor) -> bool:
    if tensor.dtype is torch.bool:  # a mask that nothing has set
        return bool(tensor.numel()) and not tensor.any()
    return bool((tensor.isnan() | (tensor == _unset(tensor))).any())


def _initializers(model: nn.Module, path: str) -> Iterator[Callable[[], object]]:
    parts = path.split(".") if path else []
    outwards = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
    for layer in outwards:
        public = getattr(layer, "reset_parameters", None)
        if reset := public or getattr(layer, "_reset_parameters", None):
            yield reset
    # Hugging Face's way: the nearest model around a layer knows how to set it.
    for depth, layer in enumerate(outwards):
        owners = (each for each in outwards[depth:] if hasattr(each, "_init_weights"))
        if owner := next(owners, None):
            yield lambda owner=owner, layer=layer: owner._init_weights(layer)  # type: ignore[misc]


@contextlib.contextmanager
def _all_on_meta(state: ModelState) -> Iterator[Callable[[str, Tensor], None]]:
    """An initialiser can then touch any tensor, and changes only those that are put back."""
    originals = {key: x for key, x in state.tensors().items() if key in state.holders}

    def put(key: str, tensor: Tensor) -> None:
        is_parameter = isinstance(originals[key], nn.Parameter)
        if is_parameter and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        for module, name in state.holders[key]:
            tensor_tables(module)[not is_parameter][name] = tensor

    try:
        for key, each in originals.items():
            put(key, torch.empty(each.shape, dtype=each.dtype, device="meta"))
        yield put
    finally:
        for key, each in originals.items():
            put(key, each)
