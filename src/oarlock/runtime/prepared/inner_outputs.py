"""One output of a call may be computed from another, as a loss is from the logits.

In the script's graph both come from one node, so no gradient passes from the one to the other. The
weights' gradients are right all the same, but a script that looks at that gradient must be stopped.
"""

import functools
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from oarlock.base._torch import after_backward, ignoring_subclasses
from oarlock.base.errors import UsageError
from oarlock.runtime import _torch

_NOT_SHOWN = (
    "The model computes some of its outputs from others, and a captured call does not show the "
    "gradient between them to a hook, to retain_grad or to torch.autograd.grad. Prepare the model "
    'with Strategy({"full_graph": False}).'
)


class InnerOutputGuard:
    """Its hooks make backward raise if it would give a wrong gradient for an `inner` output."""

    def __init__(self, outputs: Mapping[int, Tensor], inner: Collection[int]) -> None:
        #: In the running backward, these outputs have got gradients.
        self._arrived: set[int] = set()
        #: The running backward only fills `.grad`, and so returns no output's gradient.
        self._only_accumulates = False
        with ignoring_subclasses():
            for index, output in outputs.items():
                hook: Any = functools.partial(self._note, index)
                hook.__torch_unserializable__ = True
                output.register_hook(hook)
            assert output.grad_fn is not None
            output.grad_fn.register_prehook(self._note_node)
            self._inner = {
                index: (weakref.ref(outputs[index]), _torch.gradient_hooks_of(outputs[index]))
                for index in inner
            }

    def _note(self, index: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if not self._arrived:
            after_backward(self._finish)
        self._arrived.add(index)
        for each, (reference, hooks) in self._inner.items():
            with ignoring_subclasses():
                is_observed = len(hooks) > 1 or getattr(reference(), "retains_grad", False)
            if is_observed and self._arrived - {each}:
                raise UsageError(_NOT_SHOWN)

    def _note_node(self, _: Any) -> None:
        self._only_accumulates = not _torch.is_for_chosen_inputs()

    def _finish(self) -> None:
        arrived, only_accumulates = self._arrived, self._only_accumulates
        self._arrived, self._only_accumulates = set(), False
        if len(arrived) > 1 and not (only_accumulates or arrived.isdisjoint(self._inner)):
            raise UsageError(_NOT_SHOWN)
