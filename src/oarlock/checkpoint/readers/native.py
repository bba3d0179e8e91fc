"""This reader takes oarlock's own checkpoints. It hands on no byte before its checksum matches."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from oarlock.base.words import name_ranks
from oarlock.checkpoint.blocks import SCRATCH_BYTES, Scratch, blocks_of, checksum, volume
from oarlock.checkpoint.manifest import Manifest, StoredPiece
from oarlock.checkpoint.readers.reader import Blocks, CheckpointReader, ReadRequest, Wanted, touches
from oarlock.tensor.layout import Box, box_shape, overlap


class NativeReader(CheckpointReader):
    has_checksums = True

    def __init__(self, folder: Path) -> None:
        manifest = Manifest.read(folder)
        super().__init__(folder, manifest.entries)
        self.description = f"an oarlock checkpoint, saved by {name_ranks(range(manifest.ranks))}"
        self.id, self.models = manifest.id, manifest.models
        self.own, self.random, self.configs = manifest.own, manifest.random, manifest.configs
        self.known_not_finite = manifest.not_finite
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
                for run in _runs(request, piece):
                    if sum(run.sizes) > SCRATCH_BYTES:
                        raise self._damaged(name, "has a block too large", [(request, piece)])
                    data, tensor = self._scratch.buffer(
                        box_shape(run.box), request.entry.torch_dtype
                    )
                    if fault := _read(file.fileno(), run, data):
                        raise self._damaged(name, fault, [(request, piece)])
                    yield request, run.box, tensor


@dataclass
class _Run:
    """A run is blocks that follow each other in the file and along one dim, read in one call."""

    box: Box
    start: int
    sizes: list[int]
    checksums: list[str]


def _runs(request: ReadRequest, piece: StoredPiece) -> Iterator[_Run]:
    itemsize, whole = request.entry.torch_dtype.itemsize, piece.box
    is_all_wanted = any(overlap(whole, each) == whole for each in request.boxes)
    run, end = None, piece.start
    for box, expected in zip(blocks_of(whole, piece.block), piece.checksums, strict=True):
        start, end = end, end + volume(box) * itemsize
        is_wanted = is_all_wanted or touches(request, box)
        joined = run and is_wanted and end - run.start <= SCRATCH_BYTES and _joined(run.box, box)
        if run and joined:
            run.box = joined
            run.sizes.append(end - start)
            run.checksums.append(expected)
            continue
        if run:
            yield run
        run = _Run(box, start, [end - start], [expected]) if is_wanted else None
    if run:
        yield run


def _joined(first: Box, second: Box) -> Box | None:
    """Return the box that two consecutive boxes make up, or None if they make up none."""
    dim = next(dim for dim in range(len(first)) if first[dim] != second[dim])
    if first[dim + 1 :] != second[dim + 1 :]:
        return None
    return (*first[:dim], range(first[dim].start, second[dim].stop), *first[dim + 1 :])


def _read(descriptor: int, run: _Run, data: memoryview) -> str | None:
    """Fill `data` from the file, or return what is wrong."""
    try:
        if os.preadv(descriptor, [data], run.start) != len(data):
            return "is cut short"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    at = 0
    for size, expected in zip(run.sizes, run.checksums, strict=True):
        if checksum(data[at : at + size]) != expected:
            return f"is damaged: {size} bytes from {run.start + at} do not match their checksum"
        at += size
    return None
