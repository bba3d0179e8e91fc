"""Static programs beside Paddle 2.6 itself, which `make interop` installs."""

import json
import os
import subprocess
from pathlib import Path

import curves
import pytest
import torch
from building import fresh, state

import oarlock.fluid as fluid

SCRIPT = Path(__file__).with_name("paddle_fluid.py")
PYTHONS = [each for each in os.environ.get("PADDLE_PYTHONS", "").split() if "paddle-2" in each]

pytestmark = pytest.mark.parametrize("python", PYTHONS)


def test_the_recorded_curves_are_paddles(python, tmp_path):
    subprocess.run([python, SCRIPT, "curves", tmp_path / "curves.json"], check=True, timeout=110)
    recorded = json.loads(Path(curves.__file__).with_suffix(".json").read_text())
    now = json.loads((tmp_path / "curves.json").read_text())
    torch.testing.assert_close(now, recorded, rtol=3e-5, atol=0)


def test_training_goes_on_there_and_back(python, tmp_path):
    with fresh():
        exe, main, io = fluid.Executor("cpu"), fluid.default_main_program(), fluid.io
        curves.curve("AdamW", fluid)
        fluid.save(main, tmp_path / "ours-prefix")
        io.save_persistables(exe, tmp_path / "ours-folder")
        io.save_persistables(exe, tmp_path / "ours-file", filename="all")
        subprocess.run([python, SCRIPT, "files", tmp_path], check=True, timeout=100)
        exe.run(main, curves.feed_at(0, fluid))
        expected = state()
        for name in ("prefix", "folder", "file/all"):
            exe.run(fluid.default_startup_program())
            fluid.load(main, tmp_path / f"theirs-{name}")
            torch.testing.assert_close(state(), expected)
