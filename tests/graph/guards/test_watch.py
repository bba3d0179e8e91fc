"""A side effect during capture is undone, or stopped before it happens."""

import collections
import functools
import itertools
import logging
import math
import random
import threading
import time

import numpy as np
import pytest
import torch
from captured_models import (
    Net,
    Options,
    after,
    assert_computes_the_same,
    captured,
    sample,
)

from oarlock.graph.capture.step import SideEffectError


def holdings():
    return {
        "history": [1.0],
        "recent": collections.deque([1.0], maxlen=1),
        "seen": {1},
        "notes": {"old": 1},
        "array": np.ones(2),
        "python": random.Random(0),
        "numpy": np.random.default_rng(0),
    }


def contents_of(model):
    held = {name: getattr(model, name) for name in holdings()}
    held |= {"python": model.python.getstate(), "numpy": model.numpy.bit_generator.state}
    shared = random.getstate(), np.random.get_state()
    return repr((held, shared, sorted(vars(model)), len(model.layer._forward_hooks)))


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda self, x: self.history.append(x.mean()), "changes a list"),
        (lambda self, x: self.recent.append(2.0), "changes a deque"),
        (lambda self, x: self.seen.add(2), "changes a set"),
        (lambda self, x: self.notes.pop("old"), "deletes 'old'"),
        (lambda self, x: self.array.fill(3), "writes into a ndarray"),
        (lambda self, x: setattr(self, "options", Options()), "keeps a Options as 'options'"),
        (lambda self, x: self.layer.register_forward_hook(lambda *_: None), "keeps <lambda>"),
        (lambda self, x: self.python.random(), "random"),
        (lambda self, x: self.numpy.normal(), "random"),
        (lambda self, x: random.uniform(0, 1), "random"),
        (lambda self, x: np.random.rand(), "random"),
        (lambda self, x: np.random.default_rng().normal(), "differs from step to step"),
        (lambda self, x: time.time(), "differs from step to step"),
        (lambda self, x: torch.Generator().seed(), "differs from step to step"),
        (lambda self, x: x.mul_(2), "writes into a tensor of its batch"),
        (lambda self, x: self.layer.bias.requires_grad_(False), "layer.bias requires a gradient"),
        (lambda self, x: self.layer.bias.register_hook(torch.neg), "hook to layer.bias"),
        (lambda self, x: setattr(self.layer.bias, "uses", 1), "attribute of layer.bias"),
    ],
)
def test_a_side_effect_is_found_and_undone(action, reason):
    model = after(action, **holdings())
    before = contents_of(model)
    assert reason in captured(model).side_effect
    assert contents_of(model) == before


def swallows(*_):
    try:
        print("step")
    except BaseException:
        return


@pytest.mark.parametrize(
    "action",
    [
        lambda self, x: print("step"),
        lambda self, x: self.say("step"),
        lambda self, x: threading.Thread(target=print, args=["step"]).start(),
        lambda self, x: logging.getLogger(__name__).warning("step"),
        lambda self, x: self.path.write_text("step"),
        lambda self, x: next(self.count),
        lambda self, x: self.kept.tolist(),
        swallows,
    ],
)
def test_what_cannot_be_undone_is_stopped_before_it_happens(action, tmp_path, capsys, caplog):
    held = {"say": functools.partial(print, flush=True), "kept": torch.ones(1)}
    model = after(action, path=tmp_path / "log", count=itertools.count(), **held)
    with pytest.raises(SideEffectError):
        captured(model)
    assert (capsys.readouterr().out, caplog.text) == ("", "")
    assert (next(model.count), model.path.exists()) == (0, False)


def test_what_ends_with_the_step_is_no_side_effect():
    @functools.cache
    def table(width):
        return torch.arange(width)

    def function(self, x):
        terms, options = [], Options()
        options.scale = math.sqrt(np.prod([2, 8]).item())
        terms.append(x * options.scale * table(4))
        logging.getLogger(__name__).debug("%s", sorted({f"{len(terms)}"}))
        self.history.append(0)
        self.history.pop()
        return self.layer(terms[0])

    model = Net(function, history=[], count=itertools.count())
    assert_computes_the_same(captured(model), model, sample())
