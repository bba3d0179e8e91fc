"""The manifest: what a checkpoint holds, and where. docs/formats.md describes the file."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import pydantic
import torch

from oarlock.base.errors import CheckpointError, DamagedCheckpointError
from oarlock.checkpoint.blocks import box_at, checksum
from oarlock.tensor.layout import Box

VERSION = 1
MANIFEST = "oarlock-manifest.json"
#: The other files that a save makes: one for each rank, and the manifest while it is a draft.
OWN_FILE = re.compile(r"oarlock-(?P<id>[0-9a-f]{16})(-\d+\.safetensors|\.draft)")

KeyPath: TypeAlias = tuple[str | int, ...]
"""The keys and indices that lead to something in nested state."""


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


@dataclass(frozen=True)
class Piece:
    """A box of a tensor, which is one entry of a safetensors file."""

    file: str
    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    #: Where its bytes begin in the file, the shape of its blocks, and the checksum of each.
    start: int = 0
    block: tuple[pydantic.PositiveInt, ...] = ()
    checksums: tuple[str, ...] = ()

    @property
    def box(self) -> Box:
        return box_at(self.offset, self.shape)


@dataclass(frozen=True)
class TensorEntry:
    path: KeyPath
    shape: tuple[int, ...]
    #: None only for Paddle 2.6, which does not record it.
    dtype: str | None
    pieces: tuple[Piece, ...]
    is_numpy: bool = False
    #: The ranks that saved this key, unless all did.
    holders: tuple[int, ...] | None = None

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype = vars(torch).get(self.dtype or "")
        if not isinstance(dtype, torch.dtype):
            raise CheckpointError(
                f"{key_of(self.path)} is of dtype {self.dtype}, which PyTorch {torch.__version__} "
                "does not have."
            )
        return dtype


@dataclass(frozen=True)
class ValueEntry:
    path: KeyPath
    value: Any
    holders: tuple[int, ...] | None = None


Entry: TypeAlias = TensorEntry | ValueEntry


@dataclass(frozen=True)
class FileEntry:
    size: int
    header_size: int
    header_checksum: str


@dataclass(frozen=True)
class Manifest:
    id: str
    ranks: int
    files: dict[Annotated[str, pydantic.Field(pattern=f"^{OWN_FILE.pattern}$")], FileEntry]
    #: The keys under which modules were saved.
    models: list[str]
    entries: dict[str, Entry]
    #: For a rank, its entries that differ from those above.
    own: dict[int, dict[str, Entry]] = field(default_factory=dict)
    #: For each rank, the state of each of its generators.
    random: list[dict[str, Any]] = field(default_factory=list)
    #: The tensors with a NaN or an infinity that may be a fault. None if the saver did not look.
    not_finite: list[str] | None = None

    def to_bytes(self) -> bytes:
        content = {"format": "oarlock-checkpoint", "version": VERSION, **_without_defaults(self)}
        text = json.dumps(content, default=_without_defaults, separators=(",", ":"))
        body = f"{text.removeprefix('{')}\n".encode()
        return _first_line(body) + b"\n" + body

    @staticmethod
    def read(folder: Path) -> "Manifest":
        path = folder / MANIFEST
        first_line, _, body = (data := path.read_bytes()).partition(b"\n")
        if first_line != _first_line(body):
            raise DamagedCheckpointError(
                f"{path} is damaged, cut short or edited: its checksum does not match."
            )
        try:
            content = json.loads(data)
            if (version := content.get("version")) == VERSION:
                return _SCHEMA.validate_python(content)
        except ValueError as error:
            raise DamagedCheckpointError(f"{path} is not a valid manifest: {error}") from None
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade oarlock."
        )


_SCHEMA = pydantic.TypeAdapter(Manifest)


def _first_line(body: bytes) -> bytes:
    return f'{{"checksum":"{checksum(body)}",'.encode()


def _without_defaults(record: Any) -> dict[str, Any]:
    fields = ((each, getattr(record, each.name)) for each in dataclasses.fields(record))
    return {each.name: value for each, value in fields if value is not each.default}
