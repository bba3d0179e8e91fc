"""This module decides where calls are recorded: it has the default programs and their guards."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from oarlock.base.errors import ArgumentError, ArgumentTypeError, ModeError
from oarlock.base.mode import MODE
from oarlock.compat.graph.block import Block
from oarlock.compat.graph.program import DEVICE, StaticProgram
from oarlock.compat.graph.tracer import TRACER, marking


@dataclass
class _Defaults:
    #: Layers make their tensors on this device in eager mode.
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    #: This says whether `dropout` trains in eager mode. The latest `Layer.train` or `eval` decides.
    trains: bool = True
    main: StaticProgram = field(default_factory=StaticProgram)
    startup: StaticProgram = field(default_factory=StaticProgram)


CURRENT = _Defaults()


def require_static(what: str) -> None:
    if not MODE.is_static:
        raise ModeError(
            f"{what} belongs to static mode. Call oarlock.enable_static() or "
            "fluid.disable_dygraph() first."
        )


def current_block() -> Block:
    return CURRENT.main.current


def device() -> Any:
    """Return the device for a kernel that makes a tensor.

    In static mode it is a variable, which the executor sets.
    """
    return CURRENT.main.global_block().variables[DEVICE] if MODE.is_static else CURRENT.device


def default_main_program() -> StaticProgram:
    """Return the program to which layers append their operators."""
    return CURRENT.main


def default_startup_program() -> StaticProgram:
    """Return the program to which layers append their initialisers.

    Run it once, before the main one.
    """
    return CURRENT.startup


def switch_main_program(program: StaticProgram) -> StaticProgram:
    """Make that the default main program, and return the old one."""
    old, CURRENT.main = CURRENT.main, checked_program(program)
    return old


def switch_startup_program(program: StaticProgram) -> StaticProgram:
    """Make that the default startup program, and return the old one."""
    old, CURRENT.startup = CURRENT.startup, checked_program(program)
    return old


def checked_program(program: object) -> StaticProgram:
    if not isinstance(program, StaticProgram):
        raise ArgumentTypeError(f"Expected a Program, not a {type(program).__name__}.")
    return program


@contextlib.contextmanager
def program_guard(
    main_program: StaticProgram, startup_program: StaticProgram | None = None
) -> Iterator[None]:
    """Make those the default programs inside a `with`."""
    with contextlib.ExitStack() as undo:
        undo.callback(switch_main_program, switch_main_program(main_program))
        if startup_program is not None:
            undo.callback(switch_startup_program, switch_startup_program(startup_program))
        yield


@contextlib.contextmanager
def building_in(block: Block) -> Iterator[None]:
    """Append calls to that block inside a `with`, whatever the mode and the default program."""
    program = block.program
    before = MODE.is_static, CURRENT.main, program.current
    MODE.is_static, CURRENT.main, program.current = True, program, block
    try:
        yield
    finally:
        MODE.is_static, CURRENT.main, program.current = before


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    was_static, MODE.is_static = MODE.is_static, False
    try:
        yield
    finally:
        MODE.is_static = was_static


@contextlib.contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Label the operators inside a `with`. Errors show the label."""
    with marking(layer=".".join(filter(None, [TRACER.meta.layer, prefix]))):
        yield


@contextlib.contextmanager
def device_guard(device: str | None = None) -> Iterator[None]:
    """Assign the operators inside a `with` to the pipeline stage that a device such as `"gpu:1"`
    numbers.

    A job spreads the stages over its ranks. One process runs them all, on its own place.
    """
    if not (match := re.fullmatch(r"(?:[cgxn]pu|cuda)(?::(\d+)|:all)?|", device or "")):
        raise ArgumentError(f"A device is such as 'cpu', 'gpu' or 'gpu:1', not {device!r}.")
    with marking(stage=match[1] and int(match[1])):
        yield
