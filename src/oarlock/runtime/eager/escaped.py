"""Sharded tensors that outlive a step are made whole, so that each rank may read them alone."""

import contextlib
from collections import Counter

import torch

from oarlock.comm.pickles import all_gather_objects
from oarlock.comm.transport import Transport
from oarlock.runtime.eager.interpreter import Interpreter
from oarlock.runtime.eager.operands import Operands
from oarlock.runtime.values import GlobalTensor


def gather_escaped(operands: Operands, interpreter: Interpreter, job: Transport) -> None:
    """Gather the tensors that every rank has kept. Ranks may differ in their uncollected garbage.

    A view of a sharded weight is left out, since a copy would not follow the weight's updates.
    """
    weights = {id(alias.base) for _, alias in operands.distributed.values()}
    named, occurrences = {}, Counter[int]()
    for tensor in _alive(operands):
        if (alias := tensor.alias) is not None and id(alias.base) not in weights:
            digest = hash((alias.value.digest, alias.base.value.digest))
            occurrences[digest] += 1
            named[digest, occurrences[digest]] = tensor
    for name in sorted(set.intersection(*all_gather_objects(job, set(named)))):
        named[name].whole = interpreter.whole(named[name]).clone()


def release(operands: Operands) -> None:
    """End the step's tensors. Each becomes plain where PyTorch allows, and otherwise acts so."""
    tensors = _alive(operands)
    operands.made.clear()  # a weak reference would forbid the swap
    for tensor in tensors:
        tensor.alias = None
    for tensor in reversed(tensors):  # a view holds on to its base
        if tensor.whole is not None:
            with contextlib.suppress(RuntimeError):  # autograd still refers to it
                torch.utils.swap_tensors(tensor, tensor.whole.detach())


def _alive(operands: Operands) -> list[GlobalTensor]:
    return [tensor for each in operands.made if (tensor := each()) is not None]
