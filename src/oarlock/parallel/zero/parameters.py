"""Parameters that are cut by rows, and made whole only while they are in use.

While the model runs, reading `layer.weight` gathers that weight's block; the last few blocks stay.
Autograd saves a note of where a weight is in place of the weight, and gathers it again in backward.
So nothing depends on which module uses a weight, or in which order, and memory is only ever freed
by dropping references to it.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import Parameter

from oarlock.base._torch import after_backward, in_backward, version_of
from oarlock.base.errors import UsageError
from oarlock.parallel import _torch
from oarlock.parallel.zero import rows
from oarlock.parallel.zero.agenda import Milestone, agenda_of
from oarlock.parallel.zero.gradients import GradientScatterer
from oarlock.parallel.zero.sharding import Sharding
from oarlock.tensor._torch import local_of
from oarlock.tensor.layout import chunk

# Two, so that a module may go back and forth between its own weights and a child's.
_BLOCKS_KEPT = 2


class _Block:
    def __init__(
        self, parameters: Sequence[Parameter], sharding: Sharding, scatterer: GradientScatterer
    ) -> None:
        self.parameters = parameters
        self.scatterer = scatterer
        self.batch = scatterer.add_batch(parameters)
        self._transport = sharding.transport
        self._agenda = agenda_of(sharding.transport)
        self._number = self._agenda.add(self._gather)
        self._wholes: list[Tensor] = []
        self._tracked: Sequence[Tensor] = ()

    def wholes(self) -> list[Tensor]:
        if not self._wholes:
            self._agenda.carry_out(self._number)
        return self._wholes

    def weights(self) -> Sequence[Tensor]:
        """The whole parameters, with a way back for their gradients if one is wanted."""
        if not torch.is_grad_enabled():
            return self.wholes()
        if not self._tracked:
            self._tracked = _Gather.apply(self, *self.parameters)
            for index, weight in enumerate(self._tracked):
                weight._gathered_as = (self, index)  # type: ignore[attr-defined]
        return self._tracked

    def keep_changes(self) -> None:
        """A forward may write to a weight, as `max_norm` does, and leave no trace of it."""
        for index, (parameter, whole) in enumerate(
            zip(self.parameters, self._wholes, strict=False)
        ):
            if self._tracked and not self._tracked[index].is_set_to(whole):  # `.data` was assigned
                whole = self._tracked[index].detach()
            own = local_of(parameter)
            start = chunk(range(len(whole)), self._transport.size, self._transport.rank).start
            own.data.copy_(whole[start : start + len(own)])

    def release(self) -> None:
        self._wholes, self._tracked = [], ()

    def _gather(self, asked: bool) -> None:
        pieces = [local_of(each) for each in self.parameters]
        wholes = [
            piece.new_empty(p.shape) for piece, p in zip(pieces, self.parameters, strict=True)
        ]
        rows.all_gather(self._transport, pieces, wholes)
        if asked:
            self._wholes = wholes


class _Gather(torch.autograd.Function):
    """Forward, a block's whole parameters. Backward, their gradients go to be reduced.

    Autograd runs it once all that used this gathering is done, and gives None for what was unused.
    """

    @staticmethod
    def forward(ctx: Any, block: _Block, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.block = block
        ctx.set_materialize_grads(False)
        weights = tuple(whole.detach() for whole in block.wholes())
        frozen = (w for w, p in zip(weights, parameters, strict=True) if not p.requires_grad)
        ctx.mark_non_differentiable(*frozen)
        return weights

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        block = ctx.block
        if not _torch.backward_reaches_every_leaf():
            raise UsageError(
                "At level p_g_os, parameters get gradients from a plain backward() only."
            )
        block.release()
        pairs = zip(block.parameters, gradients, strict=True)
        block.scatterer.receive(block.batch, {p: g for p, g in pairs if g is not None})
        return (None,) * (1 + len(gradients))


class _SavedWeight(NamedTuple):
    block: _Block
    position: int
    view: tuple[Any, Any, Any]


class _SavedTensor(NamedTuple):
    tensor: Tensor
    version: int


class ParameterGatherer:
    def __init__(
        self,
        module: nn.Module,
        groups: Sequence[Sequence[Parameter]],
        sharding: Sharding,
        scatterer: GradientScatterer,
    ) -> None:
        self._scatterer = scatterer
        self._agenda = agenda_of(sharding.transport)
        self._agenda.losses_over.add(scatterer.ranks)
        self._places: dict[Tensor, tuple[_Block, int]] = {}
        self._recent: list[_Block] = []
        self._depth = 0
        self._in_forward = False
        self._saving = contextlib.ExitStack()
        for group in groups:
            block = _Block(group, sharding, scatterer)
            self._places.update({each: (block, index) for index, each in enumerate(group)})
        # Any module may be the first to be called: `generate` runs an encoder by itself.
        for each in module.modules():
            if any(parameter in self._places for parameter in each.parameters()):
                _torch.intercept_parameter_reads(each, self._read)
                each.register_forward_pre_hook(self._enter, prepend=True)
                each.register_forward_hook(self._leave, always_call=True)

    def __reduce__(self) -> Any:
        raise UsageError("A model at level p_g_os cannot be copied or pickled. Use its state_dict.")

    def _read(self, parameter: Tensor) -> Tensor:
        running = self._depth or (self._scatterer.in_progress and in_backward())
        if not running or parameter not in self._places:
            return parameter
        block, index = self._places[parameter]
        return self._using(block).weights()[index]

    def _using(self, block: _Block) -> _Block:
        if not self._recent and in_backward():
            after_backward(self._release_all)
        if block in self._recent:
            self._recent.remove(block)
        self._recent.append(block)
        if len(self._recent) > _BLOCKS_KEPT:
            self._release(self._recent.pop(0))
        return block

    def _release_all(self) -> None:
        while self._recent:
            self._release(self._recent.pop())

    def _release(self, block: _Block) -> None:
        if self._in_forward:
            block.keep_changes()
        block.release()

    def _enter(self, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1 and not in_backward():
            self._release_all()  # after a backward that raised, and perhaps a step since
            self._in_forward = True
            self._scatterer.before_forward()
            hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
            self._saving.enter_context(hooks)

    def _leave(self, _module: nn.Module, _inputs: Any, outputs: Any) -> None:
        self._depth -= 1
        if self._depth == 0 and not in_backward():
            self._saving.close()
            self._release_all()
            self._in_forward = False
            self._scatterer.after_forward(outputs)
            if sys.exception() is None or outputs is not None:  # or the forward has raised
                self._agenda.reach(Milestone.FORWARD)

    def _pack(self, tensor: Tensor) -> _SavedWeight | _SavedTensor:
        base = _torch.base_of(tensor)
        if (place := getattr(base, "_gathered_as", None)) and tensor.dtype is base.dtype:
            return _SavedWeight(*place, (tensor.shape, tensor.stride(), tensor.storage_offset()))  # type: ignore[call-arg]
        return _SavedTensor(tensor.detach(), version_of(tensor))

    def _unpack(self, saved: _SavedWeight | _SavedTensor) -> Tensor:
        if isinstance(saved, _SavedWeight):
            self._scatterer.begin()
            return self._using(saved.block).wholes()[saved.position].as_strided(*saved.view)
        # Autograd makes this check itself only for what it saves itself.
        if version_of(saved.tensor) != saved.version:
            raise UsageError(
                "A tensor that backward needs has been modified by an inplace operation."
            )
        return saved.tensor
