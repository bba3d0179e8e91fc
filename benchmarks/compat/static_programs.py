"""A step of Paddle's classic models is timed on one thread, against eager PyTorch and Paddle."""

import sys
from functools import partial

from benchmarks.harness.jobs import BENCHMARKS, HUGE_PAGES, PADDLE_2, Job
from benchmarks.harness.rotation import compare, take_turns

REPEATS = {"fit_a_line": 200, "digits": 4, "word2vec": 12, "sentiment": 1}
EAGER = {
    "fit_a_line": ("plain", "fused"),
    "digits": ("fused", "fused, channels last"),
    "word2vec": ("plain", "fused"),
    "sentiment": (),
}


def results():
    with (
        Job(
            [[sys.executable, BENCHMARKS / "compat/workers/static_programs.py"]], 1, HUGE_PAGES
        ) as job,
        Job(
            [[PADDLE_2, BENCHMARKS / "compat/workers/paddle_programs.py"]], 1, HUGE_PAGES
        ) as paddle,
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
