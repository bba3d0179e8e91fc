"""This module records a backward pass, and takes each gradient before it reaches a `.grad`.

`torch.autograd.grad` would be simpler, but reentrant checkpointing calls `backward` by itself.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from oarlock.graph import _torch
from oarlock.graph.capture.recorder import Recorder
from oarlock.graph.guards.watch import unwatched


def record_backward(
    outputs: Sequence[Tensor],
    seeds: Callable[[], Sequence[Tensor]],
    trained: Mapping[str, Tensor],
    recorder: Recorder,
) -> tuple[dict[str, fx.Node], set[Tensor]]:
    """Return the gradients of the tensors in `trained`, by their inputs' keys.

    `seeds` records the outputs' gradients. The second result holds all the real tensors that a
    gradient would have reached.
    """
    if not outputs:
        return {}, set()
    recorder.builder.begin_backward()
    # What a checkpoint reads is not in the loss's graph until it runs again.
    roots = [*outputs, *recorder.inputs.values(), *recorder.reached.values()]
    with (
        _intercepting_gradients(roots) as found,
        torch.enable_grad(),
        torch.autocast(outputs[0].device.type, enabled=False),
    ):
        _torch.backward_under_modes(outputs, seeds())
    gradients = {}
    for key, real in trained.items():
        # A tensor that no module holds, or that someone has kept, is reached as itself.
        if terms := [
            x for each in dict.fromkeys([recorder.inputs[key], real]) for x in found[each]
        ]:
            gradients[key] = recorder.node(sum(terms[1:], terms[0]))
    return gradients, {
        x for x, terms in found.items() if terms and type(x) is not _torch.FakeTensor
    }


@contextlib.contextmanager
def _intercepting_gradients(roots: Iterable[Tensor]) -> Iterator[Mapping[Tensor, list[Tensor]]]:
    """This context collects the terms of each leaf's gradient, by the leaf."""
    found = defaultdict[Tensor, list[Tensor]](list)

    def take(leaf: Tensor, gradients: Sequence[Tensor | None]) -> tuple[None]:
        found[leaf] += [each for each in gradients if each is not None]
        return (None,)

    with contextlib.ExitStack() as hooks:
        with unwatched(), _torch.with_real_tensors(), torch.enable_grad():
            accumulators = _accumulators_behind(roots)  # A leaf holds its own only weakly.
            for node in accumulators:
                hooks.enter_context(node.register_prehook(functools.partial(take, node.variable)))
        yield found


def _accumulators_behind(tensors: Iterable[Tensor]) -> list[Any]:
    frontier: list[Any] = [get_gradient_edge(each).node for each in tensors if each.requires_grad]
    met = set()
    while frontier:
        if (node := frontier.pop()) is not None and node not in met:
            met.add(node)
            frontier += [each for each, _ in node.next_functions]
    return [each for each in met if not each.next_functions and hasattr(each, "variable")]
