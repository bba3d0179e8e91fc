"""From files and commands to batches."""

import gzip
import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from slot_files import EXAMPLE, LINE, examples_in, numbered, opened, text_of

import oarlock.distributed as dist
import oarlock.fluid as fluid
from oarlock.base.errors import DatasetError, PipeError, SlotFormatError

SHARED = Path(__file__).parents[3] / "shared" / "data" / "paddle-files" / "multislot"


def as_recorded(tensor):
    lod, array = tensor.lod() if isinstance(tensor, fluid.LoDTensor) else [], np.asarray(tensor)
    return {"shape": list(array.shape), "lod": lod, "values": array.ravel().tolist()}


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/data")
def test_paddles_batches_are_reproduced():
    for name, case in json.loads((SHARED / "expected.json").read_text()).items():
        settings = {key: case[key] for key in ("batch_size", "thread_num", "pipe_command")}
        settings |= {"parse_ins_id": True} if case["parse_ins_id"] else {}
        slots = [dist.Slot(**each) for each in case["slots"]]
        files = [SHARED / each for each in case["files"]]
        dataset = opened(files, case["dataset"], use_var=slots, **settings)
        batches = [{key: as_recorded(x) for key, x in batch.items()} for batch in dataset]
        assert batches == case["batches"], name


def test_a_batch_has_paddles_shapes(kind, write):
    (batch,) = opened(write(LINE, f"1 0 2 0 1e-3 2 {2**64 - 4} -5 2 2.5E2 -1\n"), kind)
    assert {name: as_recorded(each) for name, each in batch.items()} == {
        "label": {"shape": [2, 1], "lod": [], "values": [1, 0]},
        "dense": {"shape": [2, 2], "lod": [], "values": [0.5, -2, 0, float(np.float32(1e-3))]},
        "words": {"shape": [5, 1], "lod": [[0, 3, 5]], "values": [509, 12, 7, -4, -5]},
        "weights": {"shape": [3, 1], "lod": [[0, 1, 3]], "values": [0.25, 250, -1]},
    }
    assert (batch["label"].dtype, batch["dense"].dtype) == (torch.int64, torch.float32)


def test_zeros_are_dropped_in_memory_alone(write):
    files = write("1 0 2 0 0 3 5 0 7 2 0 0.0\n")
    assert examples_in(opened(files, "QueueDataset")) == [((0,), (0, 0), (5, 0, 7), (0, 0))]
    assert examples_in(opened(files)) == [((0,), (0, 0), (5, 7), (0,))]


def test_a_sparse_slot_is_ready_for_embedding_bag(kind, write):
    (batch,) = opened(write(text_of(numbered([0, 1, 2]))), kind)
    words, table = batch["words"], torch.arange(4.0)[:, None]
    sums = F.embedding_bag(words.values, table, words.offsets, mode="sum")
    assert sums.flatten().tolist() == [1, 2 + 2, 3 + 3 + 3]


def test_changing_a_batch_leaves_the_next_pass_alone(kind, write):
    dataset = opened(write(LINE), kind)
    for batch in dataset:
        batch["dense"].zero_()
        batch["words"].values.zero_()
    assert examples_in(dataset) == [EXAMPLE]


@pytest.mark.parametrize(
    "text",
    [
        f"\n{LINE} \t\n\n{LINE}\n",
        (LINE * 2).replace("\n", "\r\n"),
        (LINE * 2).replace(" ", " \t"),
        (LINE * 2).rstrip(),
        "\N{BYTE ORDER MARK}" + LINE * 2,
    ],
)
def test_untidy_files_read_like_clean_ones(kind, text, write):
    assert examples_in(opened(write(text, "", text), kind)) == [EXAMPLE] * 4


def test_no_files_give_no_batches(kind):
    assert list(opened([], kind)) == []


def test_the_order_is_the_lists_even_if_the_first_pipe_is_slow(kind, write, small_chunks):
    parts = [numbered(range(first, first + 20)) for first in (0, 20, 40)]
    files = write(*(f"{0.2 * (each is parts[0])}\n{text_of(each)}" for each in parts))
    dataset = opened(files, kind, thread_num=3, pipe_command="read delay; sleep $delay; cat")
    assert examples_in(dataset) == numbered(range(60))


def test_gzip_comes_between_download_and_pipe(kind, write):
    (file,) = write(gzip.compress(f"# a comment\n{LINE}".encode()), suffix=".gz")
    fetch = f'fetch() {{ cat "{file.parent}/${{1#store://}}"; }}; fetch'
    files = [file, f"store://{file.name}"]
    dataset = opened(files, kind, download_cmd=fetch, pipe_command="grep -v '^#'")
    assert examples_in(dataset) == [EXAMPLE] * 2


def test_hadoop_fetches_from_its_cluster(tmp_path, monkeypatch):
    (tmp_path / "hadoop").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\necho "{LINE}"')
    (tmp_path / "hadoop").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert examples_in(opened(["hdfs:/a"], fs_name="cluster", fs_ugi="me,word")) == [EXAMPLE]
    assert (tmp_path / "asked").read_text() == (
        "fs -D fs.default.name=cluster -D hadoop.job.ugi=me,word -cat hdfs:/a\n"
    )


@pytest.mark.parametrize("name", ["a b;touch ran", "$(touch ran)", "'\"`touch ran`", "-n", "*"])
def test_a_name_is_never_code(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("far").mkdir()
    Path("far", name).write_text(LINE)
    Path("far", "other").write_text(LINE)
    Path(f"{name}.gz").write_bytes(gzip.compress(LINE.encode()))
    dataset = opened([name, f"{name}.gz"], download_cmd="cd far; cat", pipe_command="cat -")
    assert examples_in(dataset) == [EXAMPLE] * 2
    assert list(tmp_path.rglob("ran")) == []


def test_a_missing_file_is_an_error_before_any_batch(kind, write):
    with pytest.raises(FileNotFoundError, match=r"no file 'absent\.txt'"):
        next(iter(opened([*write(LINE * 9), "absent.txt"], kind)))
    with pytest.raises(FileNotFoundError, match="Set download_cmd"):
        list(opened(["store://absent.txt"], kind))


def test_a_folder_is_an_error(kind, tmp_path):
    with pytest.raises(DatasetError, match=f"Cannot read {tmp_path}.*directory"):
        list(opened([tmp_path], kind))


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("cat; echo out of cheese >&2; exit 3", "exit status 3. Its stderr ends:\nout of cheese"),
        ("head -c 9; exit 4", "exit status 4. It wrote nothing"),
        ("(exit 5) | cat", "exit status 5"),
        ("no-such-converter", "exit status 127.*\n.*no-such-converter"),
        ("kill -KILL $$", "signal 9"),
        ("seq 99999 >&2; exit 6", "(?s:.{,2100})99999$"),
    ],
)
def test_a_failing_pipe_is_an_error(kind, command, complaint, write):
    with pytest.raises(PipeError, match=rf"pipe_command .* on .*part-0\.txt, with {complaint}"):
        list(opened(write(LINE), kind, pipe_command=command))


def test_a_failing_download_and_a_cut_archive_are_errors(kind, write):
    with pytest.raises(PipeError, match="download_cmd 'false' failed on store://a"):
        list(opened(["store://a"], kind, download_cmd="false", pipe_command="sort"))
    archive = gzip.compress(text_of(numbered(range(999))).encode())
    with pytest.raises(PipeError, match=r"gzip failed on .*part-0\.gz"):
        list(opened(write(archive[:-99], suffix=".gz"), kind))


def test_a_pipe_may_stop_reading_early(kind, write):
    files = write(gzip.compress(LINE.encode() * 99_999), suffix=".gz")
    assert examples_in(opened(files, kind, pipe_command="head -2")) == [EXAMPLE] * 2


def test_a_pipes_bad_line_is_numbered_in_its_output(write):
    with pytest.raises(SlotFormatError, match="line 2 of pipe_command's output, slot 'label'"):
        opened(write(LINE), pipe_command="cat; echo done")


def test_an_endless_stream_is_read_as_needed_and_stopped_when_left(write, small_chunks):
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    endless = f"yes '{LINE.strip()}' | cat"
    batches = iter(opened(write("", "", ""), "QueueDataset", thread_num=2, pipe_command=endless))
    assert examples_in([next(batches)]) == [EXAMPLE] * 3
    started = {*psutil.Process().children()} - children
    assert started
    written = -1
    while written != (written := bytes_written_by(started)):  # until they wait for their reader
        time.sleep(0.05)
    assert written < 2**21
    batches.close()
    assert set(threading.enumerate()) <= threads
    assert not any(each.is_running() for each in started)


def bytes_written_by(shells):
    return sum(x.io_counters().write_chars for shell in shells for x in shell.children())
