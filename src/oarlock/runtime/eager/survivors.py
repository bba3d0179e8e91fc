"""The sharded tensors that the model keeps after a step. Each rank may then read them alone."""

import contextlib

import torch

from oarlock.comm.pickles import everyones
from oarlock.comm.transport import Transport
from oarlock.runtime.eager.interpreter import Interpreter
from oarlock.runtime.eager.operands import Operands
from oarlock.runtime.eager.values import GlobalTensor


def _survivors_of(operands: Operands) -> list[GlobalTensor]:
    return [tensor for each in operands.made if (tensor := each()) is not None]


def make_whole(operands: Operands, interpreter: Interpreter, job: Transport) -> None:
    """Those that every rank has kept. Which have yet to be collected as garbage may differ too."""
    tensors = _survivors_of(operands)
    digests = [interpreter.last_digest(each) for each in tensors]
    common = set.intersection(*everyones(job, set(digests)))
    wholes: dict[int, torch.Tensor] = {}
    for digest, tensor in sorted(zip(digests, tensors, strict=True), key=lambda pair: pair[0]):
        if digest in common and digest not in wholes:
            wholes[digest] = interpreter.whole(tensor)
        if digest in wholes:
            tensor.whole = wholes[digest].clone()


def release(operands: Operands) -> None:
    """Each becomes a plain tensor where PyTorch allows that, and otherwise acts as one."""
    tensors = _survivors_of(operands)
    operands.made.clear()  # a weak reference would forbid the swap
    for tensor in tensors:
        tensor.alias = None
    for tensor in reversed(tensors):  # a view holds on to its base
        if tensor.whole is not None:
            with contextlib.suppress(RuntimeError):  # autograd still refers to it
                torch.utils.swap_tensors(tensor, tensor.whole.detach())
