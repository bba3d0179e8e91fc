"""Reads a folder of ordinary safetensors files, as `save_pretrained` writes them."""

import json
from pathlib import Path
from typing import Any

import safetensors

from oarlock.base.dtypes import dtype_name
from oarlock.base.errors import CheckpointError, DamagedCheckpointError
from oarlock.checkpoint.manifest import Entry, Piece, TensorEntry
from oarlock.checkpoint.sources.source import Blocks, Source, Wanted
from oarlock.checkpoint.tensor_file import DTYPE_CODES
from oarlock.tensor.layout import part

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_DTYPE_NAMES = {code: dtype_name(dtype) for dtype, code in DTYPE_CODES.items()}


class HuggingFaceSource(Source):
    description = "safetensors files, as Hugging Face keeps them"
    is_bare_model = True

    def __init__(self, folder: Path, files: list[str]) -> None:
        entries: dict[str, Entry] = {}
        super().__init__(folder, entries)
        if WEIGHTS in files:  # the order in which `from_pretrained` looks
            files = [WEIGHTS]
        elif INDEX in files:
            files = self._indexed_files()
        for name in files:
            with self._open(name) as file:
                for key in file.keys():  # noqa: SIM118
                    if key in entries:
                        raise CheckpointError(
                            f"{key} is in {name} and in another file there. Name the file to read."
                        )
                    stored = file.get_slice(key)
                    shape, code = tuple(stored.get_shape()), stored.get_dtype()
                    piece = Piece(name, key, (0,) * len(shape), shape)
                    entries[key] = TensorEntry(
                        (key,), shape, _DTYPE_NAMES.get(code, code), (piece,)
                    )

    def _indexed_files(self) -> list[str]:
        try:
            weights = json.loads((self.folder / INDEX).read_bytes())["weight_map"]
            files = {str(name): key for key, name in weights.items()}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(f"{self.folder / INDEX} is no index: {error!r}") from None
        for name, key in files.items():
            if Path(name).name != name or not (self.folder / name).is_file():
                raise DamagedCheckpointError(f"{self.folder} has no file {name}, to hold {key}.")
        return sorted(files)

    def _open(self, name: str) -> Any:
        try:
            return safetensors.safe_open(self.folder / name, "pt")
        except safetensors.SafetensorError as error:
            raise DamagedCheckpointError(f"{self.folder / name} cannot be read: {error}") from None

    def _read_file(self, name: str, wanted: Wanted) -> Blocks:
        for request, piece in wanted:
            # The file is mapped. Opening it for each tensor gives back the pages of the last.
            with self._open(name) as file:
                tensor = file.get_tensor(piece.name)
                for box in request.boxes:
                    yield request, box, part(tensor, box)
