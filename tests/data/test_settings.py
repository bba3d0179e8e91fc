"""Slots, settings, and their description as text."""

import re
from pathlib import Path

import pytest
from building import fresh
from slot_files import EXAMPLE, LINE, SLOTS, examples_in, opened

import oarlock.distributed as dist
import oarlock.fluid as fluid

SHARED = Path(__file__).parents[3] / "shared" / "data" / "paddle-files" / "multislot"
DESCRIPTION = """\
name: "MultiSlotDataFeed"
batch_size: 3
multi_slot_desc {
  slots {
    name: "dense"
    type: "float"
    is_dense: true
    is_used: true
    shape: -1
    shape: 2
  }
  slots {
    name: "words"
    type: "uint64"
    is_used: true
  }
}
pipe_command: "cat"
input_type: 0
"""


def test_fluids_spelling_reads_a_programs_variables(kind, write):
    with fresh():
        variables = [fluid.data(x.name, x.shape, x.dtype, x.lod_level) for x in SLOTS]
    dataset = fluid.DatasetFactory().create_dataset(kind)
    dataset.set_use_var(variables)
    dataset.set_batch_size(2)
    dataset.set_thread(3)
    dataset.set_pipe_command("sed p")
    dataset.set_filelist(write(LINE))
    if kind == "InMemoryDataset":
        dataset.load_into_memory()
    assert type(dataset) is getattr(dist, kind)
    assert (dataset.slots, dataset.batch_size, dataset.thread_num) == (tuple(SLOTS), 2, 3)
    assert examples_in(dataset) == [EXAMPLE] * 2


@pytest.mark.parametrize(
    ("mistake", "error", "complaint"),
    [
        (lambda: dist.Slot("a", dtype="int32"), ValueError, "int64 or float32"),
        (lambda: dist.Slot("a", [-1, -1]), ValueError, "use lod_level=1"),
        (lambda: dist.Slot("a", [3], lod_level=1), ValueError, "is sparse"),
        (lambda: dist.Slot("a", lod_level=2), ValueError, "lod_level 2"),
        (lambda: dist.Slot("a", 13), TypeError, "list of sizes"),
        (lambda: opened([], use_var=SLOTS * 2), ValueError, "'label' twice"),
        (lambda: opened([], use_var=["label"]), TypeError, "Slots or data Variables"),
        (lambda: opened([], use_var=[]), RuntimeError, "has no slots"),
        (lambda: opened([], batch_size=0), ValueError, "batch_size cannot be 0"),
        (lambda: opened([], thread=2), ValueError, "Did you mean 'thread_num'"),
        (lambda: opened([], input_type=1), ValueError, "input_type must be 0"),
        (lambda: opened("part-0.txt"), TypeError, "list of files"),
        (lambda: opened([]).set_date("20241301"), ValueError, "YYYYMMDD"),
        (lambda: dist.QueueDataset().local_shuffle(), NotImplementedError, "InMemoryDataset"),
        (lambda: dist.QueueDataset().global_shuffle(), NotImplementedError, "InMemoryDataset"),
        (lambda: fluid.DatasetFactory().create_dataset("Queue"), ValueError, "QueueDataset"),
        (lambda: fluid.DataFeedDesc("absent.prototxt"), FileNotFoundError, "absent"),
    ],
)
def test_a_mistake_is_explained(mistake, error, complaint):
    with pytest.raises(error, match=complaint):
        mistake()


def test_a_dataset_describes_itself():
    assert opened([], "QueueDataset", use_var=SLOTS[1:3]).desc() == DESCRIPTION


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/data")
def test_the_description_is_paddles():
    file, slots = (
        SHARED / "data_feed_desc.prototxt",
        [SLOTS[0], dist.Slot("dense", [3]), *SLOTS[2:]],
    )
    assert opened([], "QueueDataset", use_var=slots).desc() == file.read_text()
    assert fluid.DataFeedDesc(file).desc() == file.read_text()


def test_a_description_is_read_and_edited(write):
    text = """\N{BYTE ORDER MARK}input_type: 0, name: 'MultiSlot' "DataFeed"  # a comment\r
    multi_slot_desc: < slots { name: "dense" type: "float" shape: [-1, 2] };
    slots { type: "uint64" name: "words" } >"""
    description = fluid.DataFeedDesc(*write(text))
    description.set_batch_size(3)
    description.set_dense_slots(["dense"])
    description.set_use_slots(["dense", "words"])
    assert description.desc() == DESCRIPTION
    with pytest.raises(ValueError, match="Did you mean 'words'"):
        description.set_use_slots(["word"])


def test_a_description_keeps_any_command(write):
    text = opened([], "BoxPSDataset", pipe_command="tr '\\t' \"é\" #\n").desc()
    assert fluid.DataFeedDesc(*write(text)).desc() == text


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("batch_size", "batchsize", "line 2: Unknown field 'batchsize'. Did you mean"),
        ("size: 3", "size: three", "line 2: Expected a whole number for batch_size, not 'three'"),
        ("input_type", "batch_size", "line 19: batch_size is set twice"),
        ('"cat"', '"cat', "line 18: Expected text in quotes"),
        (
            '}\npipe_command: "cat"\ninput_type: 0',
            "",
            "Expected a field's name or '}', not the end",
        ),
        ('"float"', '"double"', "slot 1 needs a name, and the type"),
        ('"words"', '"dense"', "two slots named 'dense'"),
        (DESCRIPTION, "", "is empty"),
    ],
)
def test_a_bad_description_is_explained(right, wrong, complaint, write):
    with pytest.raises(ValueError, match=rf"part-0\.txt.*{re.escape(complaint)}"):
        fluid.DataFeedDesc(*write(DESCRIPTION.replace(right, wrong)))
