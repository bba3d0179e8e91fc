"""A damaged or absurd file gets one short line, at once, and no name reaches a terminal raw."""

import io
import json
import pickle
import random
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import oarlock
import oarlock.distributed as dist
from oarlock.cluster import Cluster
from oarlock.fluid import DataFeedDesc
from oarlock.planner import Plan, plan

PLAN = json.loads((Path(__file__).parent / "planner/plan-2.json").read_text())
LLAMA = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
READERS = {
    "plan": Plan.load,
    "cluster": Cluster.from_file,
    "model": lambda path: plan(path, "2xA100", batch=2, seq=4),
    "descriptor": DataFeedDesc,
    "pickle": oarlock.load,
}


def refusal(read, source):
    with pytest.raises(oarlock.OarlockError) as caught:
        read(source)
    text = str(caught.value)
    assert text.isprintable()
    assert len(text) < 800
    return text


@pytest.mark.parametrize("kind", READERS)
def test_a_huge_or_deeply_nested_file(tmp_path, kind):
    (path := tmp_path / "file").write_text("[" * 200_000)
    refusal(READERS[kind], path)
    with path.open("wb") as file:
        file.truncate(2**34)
    assert "limit of" in refusal(READERS[kind], path) or kind == "pickle"


@pytest.mark.parametrize(
    ("kind", "content", "words"),
    [
        ("plan", PLAN | {"mesh": [10**6, 1, 1]}, "for a mesh of"),
        ("plan", PLAN | {"memory": {"weights": 10**400}}, "memory.weights"),
        ("plan", PLAN | {"version": "\x1b" * 10**4}, "has version"),
        ("cluster", {"machines": -1, "devices": 2, "device": "V100"}, "machines"),
        ("cluster", {"machines": 10**12, "devices": 2, "device": "V100"}, "limit of 65536"),
        ("cluster", {"machines": 1, "devices": 2, "device": "\x1b" * 10**4}, "device"),
        ("model", LLAMA | {"num_hidden_layers": -1}, "num_hidden_layers must be from 1 to 1,024"),
        ("model", LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("model", LLAMA | {"num_attention_heads": -2}, "num_attention_heads"),
        ("model", LLAMA | {"num_labels": 10**9}, "num_labels"),
        ("model", LLAMA | {"vocab_size": 10**30}, "vocab_size"),
        ("model", LLAMA | {"text_config": {"n_layer": 1e9}}, "n_layer"),
        ("descriptor", "batch_size: -4", "batch_size"),
        ("descriptor", "thread_num: 1000000000", "thread_num"),
        ("descriptor", "x" * 10**6, "Unknown field"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_an_absurd_field(tmp_path, kind, content, words):
    (path := tmp_path / "file").write_text(content if kind == "descriptor" else json.dumps(content))
    assert words in refusal(READERS[kind], path)


def test_a_pickles_numbers_are_no_sizes_to_allocate():
    assert oarlock.load(io.BytesIO(b"\x80\x04Nr" + struct.pack("<I", 2**32 - 1) + b".")) is None
    for code in (b"\x8e", b"\x95", b"\x96"):  # bytes, a frame, a bytearray
        refusal(oarlock.load, io.BytesIO(b"\x80\x04" + code + struct.pack("<Q", 2**40) + b"N"))
    deep_key = b"\x80\x04})" + b"\x85" * 10**6 + b"Ns."
    assert "nested too deeply" in refusal(oarlock.load, io.BytesIO(deep_key))


class Pickled:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def test_a_pickle_that_repeats_an_array_takes_its_memory_once():
    def file(content):
        return io.BytesIO(pickle.dumps(content, 4))

    array, keys = np.arange(2.0**14), [str(each) for each in range(100)]
    state = dict.fromkeys(keys, array)
    named = {key: (key, array) for key in keys}
    for content in (state, named, state | {"StructuredToParameterName@@": dict.fromkeys(keys)}):
        loaded = oarlock.load(file(content))
        assert loaded["99"][-1] == 2**14 - 1
        assert len({each.data_ptr() for each in loaded.values()}) == 1
    for recipe in (array.__reduce__(), (set, ([*range(2**15)],))):
        assert "many copies" in refusal(oarlock.load, file([Pickled(*recipe) for _ in keys]))
    slices = {"UnpackBigParamInfor@@": {"w": {"OriginShape": (-1,), "slices": keys}}}
    assert "repeated" in refusal(oarlock.load, file(state | slices))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_with_changed_bytes_loads_or_is_refused(protocol):
    oarlock.save({"w": torch.ones(2, 3), "n": {"a": (1, "b")}}, file := io.BytesIO(), protocol)
    dice, refused = random.Random(0), 0
    for _ in range(2000):
        data = bytearray(file.getvalue())
        data[dice.randrange(len(data))] = dice.randrange(256)
        try:
            oarlock.load(io.BytesIO(data))
        except oarlock.CheckpointError:
            refused += 1
    assert refused > 1000


def test_printed_names_are_escaped(tmp_path):
    name = "a\x1b[2J\nb"
    layers = {f"{name}.{key}": each for key, each in PLAN["parameters"].items()}
    text = str(Plan.from_json(json.dumps(PLAN | {"parameters": layers, "origin": name})))
    text += repr(Cluster.uniform(1, 2, {"model": name}))
    (path := tmp_path / "feed").write_text('name: "a\\033[2J"')
    text += DataFeedDesc(path).desc()
    assert "a\\x1b[2J\\nb" in text
    assert "\x1b" not in text
    assert "\nb" not in text.replace("\nbatch", "")


@pytest.mark.parametrize(
    ("section", "name", "most"),
    [
        ("sharding", "degree", 2**16),
        ("pipeline", "pp_degree", 2**16),
        ("pipeline", "vpp_degree", 2**10),
        ("pipeline", "accumulate_steps", 2**20),
        ("pipeline", "micro_batch_size", 2**20),
        ("gradient_merge", "k_steps", 2**20),
        ("amp", "incr_every_n_steps", 2**63 - 1),
    ],
)
def test_a_strategys_counts_have_limits(section, name, most):
    assert getattr(getattr(dist.Strategy({section: {name: most}}), section), name) == most
    assert f"{section}.{name}" in refusal(dist.Strategy, {section: {name: most + 1}})
