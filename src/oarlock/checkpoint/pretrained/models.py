"""These functions recognise the models of transformers and PEFT, without importing either."""

import sys

from torch import nn

from oarlock.checkpoint.state import live


def is_pretrained(module: nn.Module) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_peft(module: nn.Module) -> bool:
    return _is_instance(module, "peft.peft_model", "PeftModel")


def has_adapters(model: nn.Module) -> bool:
    """A transformers model has them after its own `add_adapter`, without a `PeftModel` around."""
    return is_peft(model) or (is_pretrained(model) and bool(getattr(model, "peft_config", None)))


def base_of(model: nn.Module) -> nn.Module:
    return model.get_base_model() if is_peft(model) else model  # type: ignore[operator]


def model_in(module: nn.Module) -> nn.Module | None:
    """Return the transformers or PEFT model that the module is, or wraps without renaming it."""
    if "transformers" not in sys.modules:
        return None
    if is_pretrained(module := live.unwrapped(module)) or is_peft(module):
        return module
    children = list(module.children())
    inner = model_in(children[0]) if len(children) == 1 else None
    return inner if inner is not None and _names(inner) == _names(module) else None


def _names(module: nn.Module) -> list[str]:
    return [name for name, _, _ in live.module_state(module)]


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
