"""An export writes a checkpoint's model as the safetensors files that `from_pretrained` loads."""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from oarlock.base import durable
from oarlock.base.dtypes import dtype_name
from oarlock.base.errors import ArgumentError, CheckpointError, unknown_name
from oarlock.base.words import listed
from oarlock.checkpoint.manifest import TensorEntry, key_of
from oarlock.checkpoint.pretrained_files import CONFIG, PretrainedFiles
from oarlock.checkpoint.readers.hugging_face import INDEX, WEIGHTS
from oarlock.checkpoint.readers.reader import CheckpointReader
from oarlock.checkpoint.tensor_file import ShapeAndDtype, TensorFile, TensorWriter

_MOST_NAMES_LISTED = 20
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export(
    reader: CheckpointReader,
    output: Path,
    key: str | None,
    config_of: str | None,
    dtype: torch.dtype | None,
    shard_bytes: int,
    overwrite: bool,
) -> dict[str, ShapeAndDtype]:
    """Write the model one tensor at a time. No file appears until all have been written."""
    tensors = _model_tensors(reader, key)
    if differing := sorted(reader.per_rank_keys() & {each for each, _ in tensors.values()}):
        raise CheckpointError(
            f"{listed(differing, _MOST_NAMES_LISTED)} differed between the ranks that saved "
            f"{reader.folder}, so it holds no single model. To export one rank's, load it in one "
            "process with load_state_dict(..., fallback_rank=...), and save that."
        )
    earlier = [each for each in output.glob("model*") if _WEIGHT_FILE.fullmatch(each.name)]
    if earlier and not overwrite:
        raise ArgumentError(f"{earlier[0]} exists. Pass --overwrite to replace it.")
    base = None if config_of is None else PretrainedFiles.find(config_of)
    specs = {name: _exported_spec(reader, *each, dtype) for name, each in tensors.items()}
    files = _files(specs, shard_bytes)
    texts = {} if base is None else base.companions_missing_from(output)
    if len(files) > 1:
        weight_map = {name: file for file, names in files.items() for name in names}
        size = sum(each.nbytes for each in specs.values())
        texts[INDEX] = _json({"metadata": {"total_size": size}, "weight_map": weight_map})
    if base is not None:
        texts[CONFIG] = _json(_with_dtype(base.config, specs))
    with contextlib.ExitStack() as drafts:
        for name, content in texts.items():  # entered first, so that they appear last
            drafts.enter_context(durable.replacing(output / name)).write(content)
        for file, names in files.items():
            layout = TensorFile({name: specs[name] for name in names})
            writer = TensorWriter(drafts.enter_context(durable.replacing(output / file)), layout)
            for name in layout.starts:
                writer.append(reader.whole(*tensors[name], specs[name].dtype))
    for path in earlier:
        if path.name not in (*files, *texts):
            path.unlink()
    return specs


def _model_tensors(reader: CheckpointReader, key: str | None) -> dict[str, tuple[str, TensorEntry]]:
    """Map each of the model's own names to its key in the checkpoint and its entry."""
    tensors = {name: e for name, e in reader.entries.items() if isinstance(e, TensorEntry)}
    if key is None:
        key, *others = _models(reader.models, tensors) or [""]
        if others:
            models = listed([key, *others], _MOST_NAMES_LISTED)
            raise ArgumentError(f"It holds the models {models}. Choose with --key.")
    prefix = f"{key}." if key else ""
    chosen = {k.removeprefix(prefix): (k, e) for k, e in tensors.items() if k.startswith(prefix)}
    if key in reader.models:  # a step's optimizer has keys that begin with its model's
        chosen = {name: (k, e) for name, (k, e) in chosen.items() if key_of(e.path[:-1]) == key}
    if not tensors:
        raise CheckpointError(f"{reader.folder} holds no tensors.")
    if not chosen:
        raise unknown_name("key", key, {str(each.path[0]) for each in tensors.values()})
    return chosen


def _models(modules: Sequence[str], tensors: dict[str, TensorEntry]) -> list[str]:
    """Return the keys of the modules that have tensors, and of a dict saved as "model"."""
    models = {}
    for name, entry in tensors.items():
        if owners := [each for each in modules if not each or name.startswith(f"{each}.")]:
            models[owners[0]] = True
        elif entry.path[0] == "model" and entry.path[1:]:
            models["model"] = True
    return list(models)


def _exported_spec(
    reader: CheckpointReader, key: str, entry: TensorEntry, dtype: torch.dtype | None
) -> ShapeAndDtype:
    own = reader.dtype_of(key, entry)
    return ShapeAndDtype(entry.shape, dtype if dtype and own.is_floating_point else own)


def _files(specs: dict[str, ShapeAndDtype], shard_bytes: int) -> dict[str, list[str]]:
    shards: list[list[str]] = []
    remaining = -1
    for name, spec in specs.items():
        if spec.nbytes > remaining:
            shards.append([])
            remaining = shard_bytes
        shards[-1].append(name)
        remaining -= spec.nbytes
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": names
        for number, names in enumerate(shards, 1)
    }


def _json(content: object) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _with_dtype(config: dict[str, Any], specs: dict[str, ShapeAndDtype]) -> dict[str, Any]:
    """Set the config's dtype to that of the weights, because `from_pretrained` casts to it."""
    sizes: Counter[torch.dtype] = Counter()
    for spec in specs.values():
        sizes[spec.dtype] += math.prod(spec.shape) * spec.dtype.is_floating_point
    name = dtype_name(sizes.most_common(1)[0][0])
    return config | {key: name for key in ("dtype", "torch_dtype") if key in config}
