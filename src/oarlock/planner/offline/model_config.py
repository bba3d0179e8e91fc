"""This module reads a Hugging Face `config.json`, and raises a ValueError for an absurd size.

transformers itself takes a negative number of layers for none, and sets out to build a billion.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from oarlock.base import limited

_MOST_BYTES, _MOST_MODULES = 2**24, 100_000
#: The first pattern that matches a field's name gives its range. Elsewhere -1 often means none.
_RANGES = {
    re.compile(r"^(num_hidden_layers|n_layers?)$"): (1, 1024),
    re.compile(r"^(hidden_size|vocab_size|d_model|n_embd)$"): (1, 2**31),
    re.compile(r"((^|_)(n|num)_\w*(layer|block)s?|coder_layers|(^|_)depths?)$"): (0, 1024),
    re.compile(r"(^|_)(n|num)_\w*heads?$|_attention_heads$"): (1, 2**16),
    re.compile(r"(^|_)(n|num)_\w*experts$"): (-1, 2**16),
    re.compile(r"^num_labels$"): (0, 2**20),
    re.compile(r"(^|_)(size|dim|channels|positions|position_embeddings)$|^[dn]_"): (-1, 2**31),
}


def read(path: Path) -> Any:
    """Read the file in whichever Unicode encoding it was saved, which `from_pretrained` cannot."""
    from transformers import CONFIG_MAPPING

    fields = limited.read_json(path / "config.json" if path.is_dir() else path, _MOST_BYTES)
    if not isinstance(fields, dict) or str(fields.get("model_type")) not in CONFIG_MAPPING:
        raise ValueError('its "model_type" is missing, or unknown to this release of transformers.')
    _check_sizes(fields)
    return CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def fetch(name: str) -> Any:
    import transformers

    _check_sizes(transformers.PretrainedConfig.get_config_dict(name)[0])
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


@contextlib.contextmanager
def limiting_modules() -> Iterator[None]:
    """Stop a model whose counts go by unknown names, or are each in range but multiply."""
    made = itertools.count(1)

    def count(*_: Any) -> None:
        if next(made) > _MOST_MODULES:
            raise ValueError(f"it has more modules than the limit of {_MOST_MODULES:,}.")

    with register_module_module_registration_hook(count):
        yield


def _check_sizes(value: Any, name: str = "") -> None:
    if isinstance(value, dict):
        for key, each in value.items():
            _check_sizes(each, str(key))
    elif isinstance(value, list):
        for each in value:
            _check_sizes(each, name)
    elif type(value) in (int, float) and len(name) < 100:
        found = next((each for pattern, each in _RANGES.items() if pattern.search(name)), None)
        if found and not found[0] <= value <= found[1]:
            least, most = max(found[0], 0), found[1]
            raise ValueError(f"its {name} must be from {least} to {most:,}, not {value}.")
