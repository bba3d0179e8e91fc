"""A training step of Paddle's classic models, on one thread: against eager PyTorch, and Paddle
2.6.2."""

import sys
from functools import partial

from harness import HERE, HUGE_PAGES, Job, compare, take_turns

PADDLE = HERE.parent / ".venv-paddle-2.6.2/bin/python"
REPEATS = {"fit_a_line": 200, "digits": 4, "word2vec": 12, "sentiment": 1}
EAGER = {
    "fit_a_line": ("plain", "fused"),
    "digits": ("fused", "fused, channels last"),
    "word2vec": ("plain", "fused"),
    "sentiment": (),
}


def results():
    with (
        Job([[sys.executable, HERE / "static_torch.py"]], 1, HUGE_PAGES) as job,
        Job([[PADDLE, HERE / "static_paddle.py"]], 1, HUGE_PAGES) as paddle,
    ):
        for name, repeats in REPEATS.items():
            methods = "oarlock", *EAGER[name]
            turns = {each: partial(job.time, repeats, name, each) for each in methods}
            times = take_turns(
                turns | {"Paddle": partial(paddle.time, repeats, name)},
                7 if name == "sentiment" else 21,
            )
            if EAGER[name]:
                yield compare(
                    name, times["oarlock"], "eager PyTorch", [*map(times.get, EAGER[name])], 1
                )
            target = 1 / 1.5 if name == "sentiment" else None
            yield compare(name, times["oarlock"], "Paddle 2.6.2", [times["Paddle"]], target)
