"""Reads our own checkpoints. No byte is handed on before its checksum has matched."""

import os
from pathlib import Path

from oarlock.base.errors import name_ranks
from oarlock.checkpoint.blocks import Scratch, blocks_of, checksum, volume
from oarlock.checkpoint.manifest import Manifest
from oarlock.checkpoint.sources.source import Blocks, Source, Wanted, touches
from oarlock.tensor.layout import box_shape


class NativeSource(Source):
    has_checksums = True

    def __init__(self, folder: Path) -> None:
        manifest = Manifest.read(folder)
        super().__init__(folder, manifest.entries)
        self.description = f"an oarlock checkpoint, saved by {name_ranks(range(manifest.ranks))}"
        self.id, self.models = manifest.id, manifest.models
        self.own, self.random = manifest.own, manifest.random
        self._files = manifest.files
        self._sound_files: set[str] = set()
        self._scratch = Scratch()

    def _check_file(self, name: str, wanted: Wanted) -> None:
        if name in self._sound_files:
            return
        if (expected := self._files.get(name)) is None:
            raise self._damaged(name, "is not among the manifest's files", wanted)
        with (self.folder / name).open("rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) != expected.size:
                fault = "is cut short" if size < expected.size else "is too long"
                raise self._damaged(name, f"{fault}: {size} bytes, not {expected.size}", wanted)
            if checksum(file.read(expected.header_size)) != expected.header_checksum:
                raise self._damaged(name, "has a damaged header", wanted)
        self._sound_files.add(name)

    def _read_file(self, name: str, wanted: Wanted) -> Blocks:
        with (self.folder / name).open("rb", buffering=0) as file:
            for request, piece in sorted(wanted, key=lambda each: each[1].start):
                dtype, end = request.entry.torch_dtype, piece.start
                blocks = blocks_of(piece.box, piece.block)
                for box, expected in zip(blocks, piece.checksums, strict=True):
                    start, end = end, end + volume(box) * dtype.itemsize
                    if not touches(request, box):
                        continue
                    data, block = self._scratch.room(box_shape(box), dtype)
                    try:
                        count = os.preadv(file.fileno(), [data], start)
                    except OSError as error:
                        fault = f"cannot be read ({error.strerror})"
                        raise self._damaged(name, fault, [(request, piece)]) from error
                    if count != len(data) or checksum(data) != expected:
                        fault = f"is damaged: bytes {start} to {end} do not match their checksum"
                        raise self._damaged(name, fault, [(request, piece)])
                    yield request, box, block
