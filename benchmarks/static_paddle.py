"""Paddle's side of static_programs.py."""

import sys
from pathlib import Path

from classic_models import step_of
from worker import serve

sys.path.append(str(Path(__file__).parents[1] / "tests/interop"))
from paddle_fluid import fluid, fresh, static

fluid.Executor = static.Executor


def make_step(name):
    with fresh():
        return step_of(name, fluid, use_program_cache=True)


serve(make_step, lambda: None)
