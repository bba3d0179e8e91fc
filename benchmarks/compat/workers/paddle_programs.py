"""This worker trains the classic models in Paddle."""

from benchmarks.harness.worker import serve
from benchmarks.workloads.classic_models import step_of
from tests.interop.paddle_fluid import fluid, fresh, static

fluid.Executor = static.Executor


def make_step(name):
    with fresh():
        return step_of(name, fluid, use_program_cache=True)


serve(make_step, lambda: None)
