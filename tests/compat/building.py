import contextlib

import numpy as np
import torch

import oarlock
import oarlock.fluid as fluid

ROWS = torch.arange(12.0).reshape(4, 3) - 3


@contextlib.contextmanager
def fresh():
    """Static mode, with new programs, names and scope."""
    was_eager = oarlock.in_dynamic_mode()
    oarlock.enable_static()
    oarlock.seed(0)
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    try:
        with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
            yield
    finally:
        if was_eager:
            oarlock.disable_static()


def started():
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    return exe


def state():
    return {name: np.array(x) for name, x in fluid.default_main_program().state_dict().items()}


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def run(fetched, rows=ROWS, program=None):
    return torch.tensor(np.asarray(fluid.Executor().run(program, {"x": rows}, [fetched])[0]))
