"""Makes datasets, and reads their files again in plain Python.

An example is a tuple that has, for each slot, a tuple of its values.
"""

import itertools
import math

import numpy as np
import torch

import oarlock.distributed as dist

SLOTS = [
    dist.Slot("label", dtype="int64"),
    dist.Slot("dense", [2]),
    dist.Slot("words", lod_level=1),
    dist.Slot("weights", dtype="float32", lod_level=1),
]
LINE = "1 1 2 0.5 -2 3 509 12 7 1 0.25\n"
EXAMPLE = ((1,), (0.5, -2), (509, 12, 7), (0.25,))


def opened(files, kind="InMemoryDataset", **settings):
    """Ready to be iterated."""
    dataset = getattr(dist, kind)()
    dataset.init(**{"use_var": SLOTS, "batch_size": 3} | settings)
    dataset.set_filelist(files)
    if kind != "QueueDataset":
        dataset.load_into_memory()
    return dataset


def examples_in(batches):
    return [
        example for batch in batches for example in zip(*map(_pieces, batch.values()), strict=True)
    ]


def _pieces(tensor):
    if isinstance(tensor, torch.Tensor):
        return [tuple(row) for row in tensor.reshape(len(tensor), -1).tolist()]
    values, (offsets,) = tensor.values.tolist(), tensor.lod()
    assert offsets[-1] == len(values)
    return [tuple(values[start:stop]) for start, stop in itertools.pairwise(offsets)]


def numbered(numbers):
    """Examples that differ in every slot and in their lengths, and have no zeros."""
    return [((n,), (n / 2, -n), (n + 1,) * (1 + n % 3), (n + 0.5,) * (1 + n % 2)) for n in numbers]


def text_of(examples):
    return "".join(
        " ".join(f"{len(values)} {' '.join(map(str, values))}" for values in example) + "\n"
        for example in examples
    )


def plainly_read(text, slots, drops_zeros):
    examples = []
    for words in filter(None, map(str.split, text.split("\n"))):
        example = []
        for slot in slots:
            count = int(words.pop(0))
            assert slot.is_sparse or count == math.prod(slot.shape[1:])
            values = [_number(words.pop(0), slot) for _ in range(count)]
            if drops_zeros and slot.is_sparse:
                values = [each for each in values if abs(each) >= 1e-6] or [0]
            example.append(tuple(values))
        assert not words
        examples.append(tuple(example))
    return examples


def _number(word, slot):
    if slot.dtype.is_floating_point:
        return float(np.float32(word))
    return (int(word) + 2**63) % 2**64 - 2**63
