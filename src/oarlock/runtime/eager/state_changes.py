"""An eager step's writes to tensors that existed before it take effect only if it succeeds."""

from collections.abc import Mapping

import torch
from torch import Tensor, UntypedStorage

from oarlock.runtime.eager.operands import Operands
from oarlock.runtime.eager.weights import WeightPlacements
from oarlock.runtime.state.model_state import ModelState
from oarlock.runtime.values import Value
from oarlock.tensor._torch import local_of
from oarlock.tensor.patches import fill_from


class StateChanges:
    """A rank that fails stops sooner than the others, whose writes must then be taken back."""

    def __init__(
        self,
        state: ModelState,
        tensors: Mapping[str, Tensor],
        weights: WeightPlacements,
        operands: Operands,
    ) -> None:
        """`tensors` are the state's tensors, as the step finds them."""
        self._state, self._tensors = state, tensors
        self._weights, self._operands = weights, operands
        #: By id, this has each plain memory that has been written to, with its old bytes.
        self._overwritten: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}

    def before_write(self, plain: Tensor) -> None:
        if self._operands.is_given(plain):
            memory = plain.untyped_storage()
            if id(memory) not in self._overwritten:
                self._overwritten[id(memory)] = memory, memory.clone()

    def digest(self) -> int:
        return hash((*(self._operands.digest_of_memory(x) for x, _ in self._overwritten.values()),))

    def undo(self) -> None:
        for memory, before in self._overwritten.values():
            if memory.nbytes() == before.nbytes():
                memory.copy_(before)
        self._state.put_back(self._tensors)

    @torch.no_grad()
    def commit(self, written: Mapping[int, tuple[Tensor, Value]]) -> None:
        """Store the writes to distributed tensors, which so far only the step has seen."""
        state, operands = self._state, self._operands
        keys = {id(each): key for key, each in self._tensors.items()} if written else {}
        copies = []
        for tensor, value in written.values():
            if (key := keys.get(id(tensor))) is None:
                fill_from(tensor, operands.whole(value), "A tensor that the step writes to")
                continue
            new = operands.local(
                value, self._weights.on_every_stage(state.parameter_shardings[key].stored)
            )
            if not state.is_foreign(key):
                copies.append((local_of(tensor), new.clone()))  # two may have been swapped
        for target, new in copies:
            target.copy_(new)
        self._overwritten.clear()
