"""This module writes a model's folder one tensor at a time. No file appears until all are whole."""

import contextlib
import functools
import re
from pathlib import Path

from torch import Tensor

from oarlock.base import durable
from oarlock.base.casts import check_cast
from oarlock.base.errors import ArgumentError
from oarlock.checkpoint.barrier import CheckpointBarrier
from oarlock.checkpoint.pretrained.contents import FolderContents
from oarlock.checkpoint.pretrained.files import ADAPTER_CONFIG
from oarlock.checkpoint.tensor_file import TensorFile, TensorWriter
from oarlock.lazy.tensor import values_of

_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def write_folder(
    contents: FolderContents, output: Path, barrier: CheckpointBarrier, overwrite: bool
) -> None:
    """All ranks compute each tensor, which may take a collective, and the coordinator writes it."""
    on_coordinator = functools.partial(barrier.run_on_coordinator, f"write {output}")
    layouts = {file: TensorFile(contents.specs(file)) for file in contents.weights}
    order = [(file, name) for file, layout in layouts.items() for name in layout.starts]
    writers: dict[str, TensorWriter] = {}
    earlier: list[Path] = []

    def begin() -> None:
        earlier.extend(_replaced(contents, output, overwrite))
        for name, text in contents.texts.items():  # entered first, so that they appear last
            drafts.enter_context(durable.replacing(output / name)).write(text)
        for name, layout in layouts.items():
            draft = drafts.enter_context(durable.replacing(output / name))
            writers[name] = TensorWriter(draft, layout)

    def append(file: str, name: str, value: Tensor) -> None:
        if contents.dtype is not None and value.is_floating_point():
            check_cast(name, value, contents.dtype)
            value = value.to(contents.dtype)
        writers[file].append(value)

    def finish() -> None:
        drafts.close()
        for path in set(earlier) - {output / name for name in (*layouts, *contents.texts)}:
            path.unlink()

    with contextlib.ExitStack() as drafts:
        on_coordinator(begin)
        values = values_of(contents.weights[file][name] for file, name in order)
        for file, name in order:
            on_coordinator(functools.partial(append, file, name, next(values)))
        on_coordinator(finish)


def _replaced(contents: FolderContents, output: Path, overwrite: bool) -> list[Path]:
    """Return the weights that are there. An adapter may lie beside its base, and leaves it."""
    if output.is_file():
        raise ArgumentError("That is a file, and a model is written as a folder.")
    if contents.is_adapter:
        earlier = [output / file for file in contents.weights if (output / file).exists()]
    elif (output / ADAPTER_CONFIG).exists():
        raise ArgumentError(
            "It holds an adapter, which from_pretrained would apply to these weights. Remove that, "
            "or name another folder."
        )
    else:
        earlier = [each for each in output.glob("model*") if _WEIGHT_FILE.fullmatch(each.name)]
    if earlier and not overwrite:
        raise ArgumentError(f"{earlier[0]} exists. Pass --overwrite to replace it.")
    return earlier
