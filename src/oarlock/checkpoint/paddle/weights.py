"""`load_paddle_weights` loads a Paddle layer's state into a PyTorch model of the same structure."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.base.casts import check_casts
from oarlock.base.errors import ArgumentTypeError, CheckpointError
from oarlock.checkpoint.paddle.objects import File, load

# PyTorch's names, with Paddle's: batch norm, instance norm, and PReLU.
_RENAMED = {"running_mean": ["_mean"], "running_var": ["_variance"], "weight": ["scale", "_weight"]}
# Paddle lists a recurrent layer's weights twice: under PyTorch's names, and cell by cell.
_RECURRENT_CELL = re.compile(r"(.*\.)?\d+\.cell(_fw|_bw)?\.(weight|bias)_(ih|hh)")


def load_paddle_weights(model: nn.Module, path: File, *, strict: bool = True) -> None:
    """Load a `.pdparams` file into a PyTorch model whose layers have the same names.

    It transposes the weights of `Linear` layers, renames the norm layers' state, and joins the
    projections of `MultiheadAttention`. Nothing changes unless everything fits.

    Args:
        strict: Refuse a file that lacks a tensor of the model's, or has one that the model lacks.
    """
    from oarlock.checkpoint.state.live import module_state  # late: it imports DTensor

    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(stored := load(path), Mapping):
        raise CheckpointError(f"{path} holds a {type(stored).__name__}, not a layer's state.")
    state, used, found, problems = {}, set(), {}, []
    for key, own_key, own in module_state(model):
        state[key] = own
        prefix, _, name = key.rpartition(".")
        for names, transposed in _recipes(_layer_of(model, own_key), name):
            keys = [f"{prefix}.{each}" if prefix else each for each in names]
            if all(isinstance(stored.get(each), Tensor) for each in keys):
                parts = [stored[each].t() if transposed else stored[each] for each in keys]
                found[key] = torch.cat(parts) if parts[1:] else parts[0]
                used.update(keys)
                break
        if key not in found and strict and name != "num_batches_tracked":
            problems.append(f"The file lacks {key}.")
        if key in found and found[key].shape != own.shape:
            problems.append(
                f"{key} is {list(own.shape)} here, but {list(found[key].shape)} in the file, once "
                "it is in PyTorch's layout."
            )
    if strict:
        unused = (key for key in stored if key not in used and not _RECURRENT_CELL.fullmatch(key))
        problems += [f"The model has no place for {key}." for key in unused]
    if problems:
        raise CheckpointError("\n  ".join([f"Cannot load {path}. Nothing has changed.", *problems]))
    _copy(found, state)


def _layer_of(model: nn.Module, key: str) -> nn.Module:
    """Return the layer that has this key, even inside a wrapper that lists it as its own."""
    prefix, _, name = key.rpartition(".")
    outer = model.get_submodule(prefix)
    owners = (m for m in outer.modules() if name in dict(m.named_parameters(recurse=False)))
    return next(owners, outer)


def _recipes(layer: nn.Module, name: str) -> Iterator[tuple[list[str], bool]]:
    """Yield each list of Paddle names that may make up this tensor, and whether to transpose."""
    if isinstance(layer, nn.MultiheadAttention) and "proj" in name:
        which, _, kind = name.split("_")
        letters = "qkv" if which == "in" else which
        yield [f"{letter}_proj.{kind}" for letter in letters], kind == "weight"
    for each in (name, *_RENAMED.get(name, ())):
        yield [each], isinstance(layer, nn.Linear) and name == "weight"


def _copy(found: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    from oarlock.checkpoint.state.flatten import check_has_memory  # late: they import DTensor
    from oarlock.tensor.aliases import after_write
    from oarlock.tensor.patches import fill_from

    for key in found:
        check_has_memory(state[key], key)
    check_casts(found, state)
    for key, value in found.items():
        fill_from(state[key], value, key)
        after_write([state[key]])
