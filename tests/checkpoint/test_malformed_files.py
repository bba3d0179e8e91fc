"""A file that is damaged, deeply nested or huge gets one short line, without control codes."""

import copy
import functools
import json
import os

import pytest
import torch
import xxhash
from click.testing import CliRunner
from torch.utils.data import DataLoader, IterableDataset

import oarlock
import oarlock.distributed as dist
from oarlock.checkpoint.manifest import MANIFEST
from oarlock.cli import main

ODD = "w\x1b[2J\n" + "x" * 5000
WRONG = [None, -1, 2**62, 1.5, ODD, [], [2**62], [[0]] * 5000, {ODD: 1}]


def is_one_line(message):
    return message.isprintable() and len(message) < 1000


def seal(folder, text):
    body = text.removeprefix("{").encode()
    first_line = f'{{"checksum":"{xxhash.xxh3_64_hexdigest(body)}",\n'.encode()
    (folder / MANIFEST).write_bytes(first_line + body)


def refusal(folder):
    with pytest.raises(oarlock.CheckpointError) as caught:
        dist.load_state_dict({}, folder)
    shown = CliRunner().invoke(main, ["checkpoint", "show", str(folder)], catch_exceptions=False)
    assert shown.exit_code == 1
    assert is_one_line(str(caught.value))
    assert is_one_line(shown.output.strip())
    return shown.output


def corruptions(tree):
    """Copies of it, each with one item replaced."""
    branches = {dict: dict.items, list: enumerate}.get(type(tree), lambda _: ())
    for name, item in branches(tree):
        for wrong in (*WRONG, *corruptions(item)):
            (corrupted := copy.copy(tree))[name] = wrong
            yield corrupted


@pytest.mark.parametrize("name", [MANIFEST, "model.safetensors.index.json"])
def test_a_huge_or_deep_or_endless_file(tmp_path, name):
    (path := tmp_path / name).touch()
    os.truncate(path, 2**40)
    assert "larger than the limit" in refusal(tmp_path)
    deep = '{"version":1,"a":' + "[" * 50_000
    seal(tmp_path, deep) if name == MANIFEST else path.write_text(deep)
    assert "nested deeper" in refusal(tmp_path)
    path.unlink()
    path.symlink_to("/dev/zero")
    assert name in refusal(tmp_path)


@pytest.mark.parametrize("index", [[], {"weight_map": 1}, {"weight_map": {ODD: ODD}}])
def test_an_index_that_leads_nowhere(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "weight_map" in (said := refusal(tmp_path)) or r"no file w\x1b[2J\nxx" in said


@pytest.mark.thorough
def test_any_field_of_a_manifest_may_be_wrong(tmp_path):
    dist.save_state_dict({"w": [torch.ones(2, 3)], "seen": {1}}, tmp_path)
    sound = json.loads((tmp_path / MANIFEST).read_bytes()) | {"random": [{"torch": ""}]}
    del sound["checksum"]
    refused = 0
    for corrupted in corruptions(sound):
        seal(tmp_path, json.dumps(corrupted))
        for command in ("show", "verify"):
            arguments = ["checkpoint", command, str(tmp_path)]
            shown = CliRunner().invoke(main, arguments, catch_exceptions=False)
            lines = shown.output.splitlines()
            assert all(map(is_one_line, lines))
            assert len(lines) == 1 or not shown.exit_code
        refused += shown.exit_code
    assert refused > 200


def test_what_could_not_be_read_back_is_not_saved(tmp_path):
    def nested(depth, key):
        return functools.reduce(lambda inner, _: {key: inner}, range(depth), 1.5)

    deepest = {"names": nested(63, "a"), "value": nested(30, 0)}
    dist.save_state_dict(deepest, tmp_path)
    for state in ({"names": nested(64, "a")}, {"value": nested(31, 0)}):
        with pytest.raises(oarlock.OarlockError, match="nested deeper"):
            dist.save_state_dict(state, tmp_path)
    dist.load_state_dict(loaded := {}, tmp_path)
    assert loaded == deepest


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(6))


@pytest.mark.thorough
@pytest.mark.parametrize("dataset", [range(6), Stream()], ids=["indexed", "stream"])
def test_any_field_of_a_loaders_state_may_be_wrong(ranks, dataset):
    def on_each_rank():
        def made():
            return dist.shard_dataloader(DataLoader(dataset, 2, generator=torch.Generator()))

        next(iter(loader := made()))
        sound, refused = loader.state_dict(), 0
        missing = ({k: x for k, x in sound.items() if k != name} for name in sound)
        texts = ["[" * 50_000, '{"generator": ["torch", "00"]}']
        others = [[], sound | {"position": 2**39}, *(sound | {"generators": x} for x in texts)]
        for corrupted in (*corruptions(sound), *missing, *others):
            try:
                (loader := made()).load_state_dict(corrupted)
                rest = list(loader)
            except oarlock.OarlockError as error:
                refused += 1
                assert is_one_line(str(error))  # noqa: PT017
            else:
                assert [each.tolist() for each in rest] == [[2, 3], [4, 5]]
        assert refused > 150

    ranks(1, "shm").run(on_each_rank)
