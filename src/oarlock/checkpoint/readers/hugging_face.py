"""This reader takes a folder of ordinary safetensors files, as `save_pretrained` writes them."""

import os
from pathlib import Path
from typing import Any

import safetensors

from oarlock.base import limited
from oarlock.base.dtypes import dtype_name
from oarlock.base.errors import CheckpointError, DamagedCheckpointError
from oarlock.base.words import excerpt
from oarlock.checkpoint.manifest import Entry, StoredPiece, TensorEntry
from oarlock.checkpoint.readers.reader import Blocks, CheckpointReader, Wanted
from oarlock.checkpoint.tensor_file import DTYPE_CODES
from oarlock.tensor.layout import part

WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_MOST_INDEX_BYTES, _MOST_INDEX_OBJECTS = 2**27, 10**5
_DTYPE_NAMES = {code: dtype_name(dtype) for dtype, code in DTYPE_CODES.items()}


class HuggingFaceReader(CheckpointReader):
    description = "safetensors files, as Hugging Face keeps them"
    is_bare_model = True

    def __init__(self, folder: Path, files: list[str]) -> None:
        entries: dict[str, Entry] = {}
        super().__init__(folder, entries)
        if WEIGHTS in files:  # the order in which `from_pretrained` looks
            files = [WEIGHTS]
        elif INDEX in files:
            files = self._indexed_files()
        self.names, self.is_adapter = files, files == [ADAPTER]
        self._versions: dict[str, tuple[int, int]] = {}
        for name in files:
            with self._open(name) as file:
                for key in file.keys():  # noqa: SIM118
                    if key in entries:
                        raise CheckpointError(
                            f"{excerpt(key)} is in {excerpt(name)} and in another file there. Name "
                            "the file to read."
                        )
                    stored = file.get_slice(key)
                    shape, code = tuple(stored.get_shape()), stored.get_dtype()
                    piece = StoredPiece(name, key, (0,) * len(shape), shape)
                    entries[key] = TensorEntry(
                        (key,), shape, _DTYPE_NAMES.get(code, code), (piece,)
                    )

    def _indexed_files(self) -> list[str]:
        path = self.folder / INDEX
        try:
            index = limited.read_json(path, _MOST_INDEX_BYTES, _MOST_INDEX_OBJECTS)
        except ValueError as error:
            raise DamagedCheckpointError(f"{path} is no index: {error}.") from None
        if not isinstance(weights := isinstance(index, dict) and index.get("weight_map"), dict):
            raise DamagedCheckpointError(f"{path} is no index: it has no weight_map.")
        files, present = {str(name): key for key, name in weights.items()}, os.listdir(self.folder)
        for name, key in files.items():
            if name not in present:
                raise DamagedCheckpointError(
                    f"{self.folder} has no file {excerpt(name)}, to hold {excerpt(key)}."
                )
        return sorted(files)

    def _open(self, name: str) -> Any:
        if not (path := self.folder / name).is_file():
            raise DamagedCheckpointError(f"{path} is no regular file, or a link to nothing.")
        version = (status := path.stat()).st_size, status.st_mtime_ns
        if self._versions.setdefault(name, version) != version:  # a lazy tensor reads much later
            raise CheckpointError(
                f"{path} has changed since it was opened. Leave the folder as it is until all of "
                "the model has been read."
            )
        try:
            return safetensors.safe_open(path, "pt")
        except safetensors.SafetensorError as error:
            raise DamagedCheckpointError(f"{path} cannot be read: {excerpt(error)}") from None

    def _read_file(self, name: str, wanted: Wanted) -> Blocks:
        for request, piece in wanted:
            # The file is mapped. Opening it for each tensor gives back the pages of the last.
            with self._open(name) as file:
                tensor = file.get_tensor(piece.name)
                for box in request.boxes:
                    yield request, box, part(tensor, box)
