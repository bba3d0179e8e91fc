"""From equal weights, each layer and optimizer gives the losses that Paddle 2.6.2 has given."""

import json
from pathlib import Path

import pytest
from curves import CASES, OPTIMIZERS, curve

import oarlock.fluid as fluid

RECORDED = json.loads(Path(__file__).with_name("curves.json").read_text())


@pytest.mark.parametrize("name", [*CASES, *OPTIMIZERS])
def test_twenty_steps_and_a_test(name):
    ours, paddles = curve(name, fluid), RECORDED[name]
    assert ours["parameters"] == paddles["parameters"]
    assert ours["losses"] == pytest.approx(paddles["losses"], rel=3e-5)
