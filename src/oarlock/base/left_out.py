"""This module writes the error for a name of Paddle's that oarlock does not offer."""

import difflib
from collections.abc import Callable, Sequence
from typing import NoReturn

_TORCHS = "Tensors, layers and optimizers are PyTorch's: use {}."
_HYBRID = "Tensor and pipeline parallelism come from oarlock.distributed.to_static."
_IN_ITS_PLACE = {
    "oarlock.DataParallel": "It is oarlock.distributed.DataParallel.",
    "oarlock.amp": _TORCHS.format("torch.amp"),
    "oarlock.io": "Use torch.utils.data, and oarlock.distributed.shard_dataloader over it.",
    "oarlock.nn": _TORCHS.format("torch.nn"),
    "oarlock.optimizer": _TORCHS.format("torch.optim, or in a static program fluid.optimizer"),
    "oarlock.set_device": "Move the model and its inputs to distributed.ParallelEnv().device.",
    "oarlock.to_tensor": _TORCHS.format("torch.tensor"),
    "oarlock.distributed.sharding": "Its functions are in oarlock.distributed itself.",
    "oarlock.distributed.fleet.distributed_model": "Use oarlock.distributed.DataParallel.",
    "oarlock.distributed.fleet.get_hybrid_communicate_group": _HYBRID,
    "oarlock.distributed.fleet.meta_parallel": _HYBRID,
}


def left_out(module: str, name: str, names: Sequence[str], instead: str = "") -> AttributeError:
    """Make the error.

    `instead` is the advice for a name that is neither known nor close to one of `names`.
    """
    if f"{module}.{name}" in _IN_ITS_PLACE:
        instead = _IN_ITS_PLACE[f"{module}.{name}"]
    elif close := difflib.get_close_matches(name, names, n=1, cutoff=0.85):
        instead = f"Did you mean {close[0]!r}?"
    where = "docs/from-paddle.md lists what is left out, and what to use in its place."
    return AttributeError(" ".join(filter(None, (f"{module} has no {name!r}.", instead, where))))


def explaining(module: str, names: Sequence[str], instead: str = "") -> Callable[[str], NoReturn]:
    """Return a `__getattr__` for a module, which explains every missing name."""

    def refuse(name: str) -> NoReturn:
        raise left_out(module, name, names, instead)

    return refuse
