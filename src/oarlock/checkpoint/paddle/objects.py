"""`save` and `load` keep one object in one file, as `paddle.save` does."""

import functools
import itertools
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from oarlock.base import durable
from oarlock.base.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    DamagedCheckpointError,
    MissingCheckpointError,
    unknown_name,
)
from oarlock.checkpoint import background
from oarlock.checkpoint.paddle import pickles
from oarlock.checkpoint.paddle.pickles import mapped
from oarlock.checkpoint.streamed import Streamed, whole

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"
# Protocols 2 and 3 cannot hold 4 GiB in one string, so Paddle slices what is larger than this.
_LARGEST_SLICE_BYTES = 2**30 - 1
_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def save(obj: Any, path: File, protocol: int = 4, **configs: Any) -> None:
    """Write tensors and plain values, alone or in dicts and lists, as a file that Paddle reads.

    `path` is replaced wholly or not at all, and its folder is made. It may be an open binary file.
    """
    protocol, target = _checked_protocol(protocol, configs), _checked_file(path, "write")
    content = to_content(obj, protocol)
    with background.after_earlier_saves():
        _write(content, target, protocol)


def async_save(
    obj: Any, path: File, protocol: int = 4, sync_other_task: bool = False, **configs: Any
) -> None:
    """Copy the object now, and `save` it on a thread. Saves are written in the order made.

    An error is raised by `clear_async_save_task_queue`, or else by the next save or load, or fails
    the exit. With `sync_other_task`, it first waits for earlier saves.
    """
    if not isinstance(obj, Mapping | Tensor):
        raise ArgumentTypeError(f"Expected a dict or a tensor, not a {type(obj).__name__}.")
    protocol, target = _checked_protocol(protocol, configs), _checked_file(path, "write")
    with background.after_earlier_saves(wait=sync_other_task):
        content = to_content(obj, protocol, snapshot=True)
        background.PendingSave(functools.partial(_write, content, target, protocol))


def load(path: File, **configs: Any) -> Any:
    """Read what `save` or Paddle wrote, onto the CPU. No code from the file is run.

    Args:
        return_numpy: Give arrays in place of tensors.
        keep_name_table: Keep a state dict's table of Paddle's internal names.
    """
    return_numpy = configs.pop("return_numpy", False)
    keep_name_table = configs.pop("keep_name_table", False)
    _refuse_others(configs, ["return_numpy", "keep_name_table"])
    background.clear_async_save_task_queue()
    content = read_file(_checked_file(path, "read"))

    # However often the file mentions an array, it is copied once.
    made: dict[tuple[int, bool], Any] = {}

    def copied(array: np.ndarray, is_tensor: bool) -> Any:
        if (key := (id(array), is_tensor)) not in made:
            made[key] = to_tensor(array) if is_tensor else array.copy()
        return made[key]

    def as_tensor(array: np.ndarray) -> Any:
        return copied(array, not return_numpy and _is_numeric(array))

    def as_array(each: Any) -> Any:
        return copied(each, False) if isinstance(each, np.ndarray) else each

    if isinstance(content, dict) and isinstance(names := content.get(NAME_TABLE), dict):
        # Convert one at a time, so that the file's bytes are freed as the tensors are made.
        seen: dict[int, Any] = {}
        for key, each in content.items():
            is_tensor = key in names and isinstance(each, np.ndarray)
            content[key] = as_tensor(each) if is_tensor else mapped(each, as_array, seen)
        if not keep_name_table:
            del content[NAME_TABLE]
        return content
    if _holds(content, _is_named_array):
        return mapped(content, lambda x: as_tensor(x[1]) if _is_named_array(x) else as_array(x))
    return mapped(content, lambda x: as_tensor(x) if isinstance(x, np.ndarray) else x)


def read_file(source: Path | IO[bytes]) -> Any:
    """Return the file's content, with arrays for tensors, and with sliced arrays joined again."""
    if not isinstance(source, Path):
        return _joined(pickles.read(source, "The stream"), "The stream")
    if not source.exists():
        raise MissingCheckpointError(f"There is no file {source}.")
    if source.is_dir():
        raise CheckpointError(f"{source} is a folder. load_state_dict reads those.")
    with source.open("rb") as file:
        try:
            return _joined(pickles.read(file, str(source)), str(source))
        except DamagedCheckpointError:
            if zipfile.is_zipfile(source):
                raise CheckpointError(f"{source} is a zip archive. Try torch.load.") from None
            raise


def to_tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor


def to_content(obj: Any, protocol: int, snapshot: bool = False) -> Any:
    """Return what is pickled for `obj`. Only a snapshot shares no memory with CPU tensors."""
    if isinstance(obj, nn.Module):
        raise ArgumentError(f"Save the state_dict() of the {type(obj).__name__}, not the module.")
    count = itertools.count()

    def stored(each: Any) -> Any:
        if isinstance(each, Tensor):
            return f"generated_tensor_{next(count)}", _to_array(each, snapshot)
        if not isinstance(each, _PLAIN) and isinstance(each, Streamed):
            return mapped(whole(each), lambda x: x.numpy() if isinstance(x, Tensor) else x)
        return _checked_value(each, snapshot)

    if not isinstance(obj, Mapping) or not all(map(_belongs_in_state_dict, obj.values())):
        return mapped(obj, stored)
    _checked_value(obj, snapshot)
    content = {
        key: _to_array(each, snapshot) if isinstance(each, Tensor) else mapped(each, stored)
        for key, each in obj.items()
    }
    given: Any = content.pop(NAME_TABLE, {})
    names = {key: given.get(key, str(key)) for key, x in obj.items() if isinstance(x, Tensor)}
    return (_sliced(content) if protocol < 4 else content) | {NAME_TABLE: names}


def _write(content: Any, target: Path | IO[bytes], protocol: int) -> None:
    if not isinstance(target, Path):
        pickles.write(content, target, protocol)
        return
    try:
        with durable.replacing(target) as file:
            pickles.write(content, file, protocol)
    except OSError as error:
        raise CheckpointError(f"Cannot save to {target}: {error}") from error


def _to_array(tensor: Tensor, snapshot: bool) -> np.ndarray:
    if hasattr(tensor, "placements"):  # no isinstance, as importing DTensor takes a second
        distributed: Any = tensor
        tensor = distributed.to_local()
        if tensor.shape != distributed.shape or any(p.is_partial() for p in distributed.placements):
            raise ArgumentError(
                "This rank holds only part of a distributed tensor. Use save_state_dict, or make "
                "it whole first with unshard_dtensor."
            )
    if tensor.dtype is torch.uint16:
        raise ArgumentTypeError("Paddle's format reads uint16 as bfloat16. Convert it to int32.")
    try:
        tensor = tensor.detach().to("cpu", copy=snapshot)
        bits = tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor
        return np.asarray(bits.numpy(force=True), order="C")
    except (TypeError, NotImplementedError) as error:
        raise ArgumentTypeError(f"Paddle's format cannot hold this tensor: {error}") from None


def _checked_value(value: Any, snapshot: bool) -> Any:
    """Refuse now any value that `load` would refuse later."""
    if isinstance(value, Mapping | set | frozenset):
        for key in value:
            mapped(key, lambda each: _checked_value(each, snapshot=False))
        return set(value) if isinstance(value, set) else value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        return value.copy() if snapshot else value
    if isinstance(value, list | tuple) or type(value) in _PLAIN:
        return value
    raise ArgumentTypeError(
        f"A {type(value).__name__} cannot be saved, as loading it would mean running code. Use "
        "tensors, arrays of numbers, numbers, text, lists and dicts."
    )


def _belongs_in_state_dict(value: Any) -> bool:
    if isinstance(value, Mapping):
        return not _holds(value, lambda each: isinstance(each, Tensor))
    return isinstance(value, Tensor | Streamed)


def _holds(tree: Any, is_sought: Any) -> bool:
    found: list[bool] = []
    mapped(tree, lambda each: found.append(True) if is_sought(each) else each)
    return bool(found)


def _is_named_array(value: Any) -> bool:
    return isinstance(value, tuple) and [*map(type, value[:3])] == [str, np.ndarray]


def _is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biufc"


def _sliced(content: dict[Any, Any]) -> dict[Any, Any]:
    table = {}
    for key, array in list(content.items()):
        if isinstance(array, np.ndarray) and array.nbytes > _LARGEST_SLICE_BYTES:
            flat, most = content.pop(key).ravel(), _LARGEST_SLICE_BYTES // array.itemsize
            slices = {
                f"{key}@@.{at // most}": flat[at : at + most] for at in range(0, flat.size, most)
            }
            table[key] = {"OriginShape": array.shape, "slices": list(slices)}
            content.update(slices)
    return content | {_SLICE_TABLE: table} if table else content


def _joined(content: Any, name: str) -> Any:
    if isinstance(content, dict) and _SLICE_TABLE in content:
        try:
            table = content.pop(_SLICE_TABLE)
            parts = [content[part] for each in table.values() for part in each["slices"]]
            if len({id(x) for x in parts if isinstance(x, np.ndarray)}) != len(parts):
                raise ValueError("one is repeated, or is no array")
            del parts
            for key, each in table.items():
                slices = [content.pop(part) for part in each["slices"]]
                content[key] = np.concatenate(slices).reshape(each["OriginShape"])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise DamagedCheckpointError(f"{name} lacks a slice of a tensor: {error}") from error
    return content


def _checked_file(path: Any, method: str) -> Path | IO[bytes]:
    return path if hasattr(path, method) else durable.checked_path(path)


def _checked_protocol(protocol: int, configs: dict[str, Any]) -> int:
    protocol = configs.pop("pickle_protocol", None) or protocol
    _refuse_others(configs, ["protocol", "pickle_protocol"])
    if type(protocol) is not int or protocol not in (2, 3, 4):
        raise ArgumentError(f"protocol must be 2, 3 or 4, not {protocol!r}.")
    return protocol


def _refuse_others(configs: dict[str, Any], known: list[str]) -> None:
    for name, value in configs.items():
        if name not in ("use_binary_format", "model_filename", "params_filename"):
            raise unknown_name("setting", name, known)
        if value:
            raise ArgumentError(f"{name} is for Paddle's protobuf files, which are not supported.")
