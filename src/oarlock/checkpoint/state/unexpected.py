"""This module finds the tensors that a checkpoint has for a module and that the module lacks.

Such a tensor usually means that the model has lost a layer or a bias, so that it would compute
something else than the one that was saved. The harmless kinds are told apart here.
"""

import re
from collections.abc import Collection, Iterable, Mapping

from torch import nn

from oarlock.checkpoint.manifest import TensorEntry

#: `DistModel.state_dict()` lists these beside the model's own tensors.
_TRAINING_STATE = ("optimizer.", "merging.")
#: Old Hugging Face folders hold attention masks, their fill value, and positions.
_LEGACY_DTYPES, _LEGACY_NAME = ("bool", "uint8", "int64"), ".masked_bias"


def base_prefix(module: nn.Module) -> str:
    """Return what a Hugging Face model with a head puts before its base model's keys, or ""."""
    name = getattr(module, "base_model_prefix", "")
    return f"{name}." if name else ""


def part_of(name: str, prefix: str) -> str:
    """Return the top-level part of a Hugging Face model, such as "layers", that has this key."""
    return name.removeprefix(prefix).partition(".")[0]


def names(
    module: nn.Module, own: Collection[str], saved: Mapping[str, TensorEntry], is_bare_model: bool
) -> list[str]:
    """Return the names in `saved` that matter if nothing loads them. `own` are the module's."""
    prefix = base_prefix(module)
    patterns: Iterable[str] = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    base = [name for name in own if name.startswith(prefix)] or own
    base_parts = {part_of(name, prefix) for name in base}
    layers = {name.rpartition(".")[0] for name in own}
    # The module computes a non-persistent buffer itself, but an older class may have saved it.
    computed = {_ending(name) for name, _ in module.named_buffers()} - set(map(_ending, own))

    def is_harmless(name: str, entry: TensorEntry) -> bool:
        if name.startswith(_TRAINING_STATE) or _ending(name) in computed:
            return True
        if any(re.search(pattern, name) for pattern in patterns):
            return True
        # As under `from_pretrained`, the class chooses its heads, and whether it has a pooler.
        is_other_part = part_of(name, prefix) not in base_parts
        is_other_part &= name.rpartition(".")[0] not in layers
        is_legacy = entry.dtype in _LEGACY_DTYPES or name.endswith(_LEGACY_NAME)
        return bool(is_bare_model and prefix) and (is_other_part or is_legacy)

    return [name for name, entry in saved.items() if not (name in own or is_harmless(name, entry))]


def _ending(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])
