"""These functions measure each operator's time with PyTorch's profiler."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.profiler import ProfilerActivity

from oarlock.base import durable
from oarlock.base.errors import unknown_name
from oarlock.base.words import printable
from oarlock.compat.graph.subgraphs import PROFILE_PREFIX

__all__ = ["cuda_profiler", "profiler", "reset_profiler", "start_profiler", "stop_profiler"]

_STATES, _COLUMNS = ("CPU", "GPU", "All"), ("calls", "total", "min", "max", "ave")
Path = str | os.PathLike[str] | None

_running: list[tuple[str, torch.profiler.profile]] = []


def start_profiler(state: str, tracer_option: str = "Default") -> None:
    """Start profiling `"CPU"`, `"GPU"` or `"All"`, unless a profiler is running already."""
    if state not in _STATES:
        raise unknown_name("state", str(state), _STATES)
    if not _running:
        on_gpu = [ProfilerActivity.CUDA] * (state != "CPU" and torch.cuda.is_available())
        _running.append((state, torch.profiler.profile(activities=[ProfilerActivity.CPU, *on_gpu])))
        _running[0][1].start()


def stop_profiler(sorted_key: str | None = None, profile_path: Path = None) -> None:
    """Print the times in milliseconds, sorted by that column, and write a trace for Perfetto to
    `profile_path`.
    """
    _check_key(sorted_key)
    if not _running:
        return
    (profile := _running.pop()[1]).stop()
    times = defaultdict(list)
    events = list(profile.events() or ())
    ours = [each for each in events if each.name.startswith(PROFILE_PREFIX)]
    for each in ours or (x for x in events if x.cpu_parent is None):  # PyTorch's, in eager mode
        if each.device_type.name == "CPU":
            microseconds = max(each.cpu_time_total, each.device_time_total)
            times[each.name.removeprefix(PROFILE_PREFIX)].append(microseconds / 1000)
    rows = [(name, len(x), sum(x), min(x), max(x), sum(x) / len(x)) for name, x in times.items()]
    if sorted_key in _COLUMNS:
        rows.sort(key=lambda row: row[1 + _COLUMNS.index(sorted_key)], reverse=True)
    print(f"{'Event':32}", *(f"{each.capitalize():>10}" for each in _COLUMNS))
    for name, calls, *figures in rows:
        print(f"{printable(name):32} {calls:10}", *(f"{each:10.4f}" for each in figures))
    if profile_path:
        profile.export_chrome_trace(str(durable.checked_path(profile_path)))


def reset_profiler() -> None:
    """Forget what has been measured so far."""
    if _running:
        state, profile = _running.pop()
        profile.stop()
        start_profiler(state)


@contextlib.contextmanager
def profiler(
    state: str,
    sorted_key: str | None = None,
    profile_path: Path = None,
    tracer_option: str = "Default",
) -> Iterator[None]:
    """Profile the body of a `with`, by calling `start_profiler` and `stop_profiler`."""
    _check_key(sorted_key)
    start_profiler(state)
    try:
        yield
    finally:
        stop_profiler(sorted_key, profile_path)


def cuda_profiler(
    output_file: Path, output_mode: str | None = None, config: object = None
) -> contextlib.AbstractContextManager[None]:
    """Profile the GPU inside a `with`. The file is a trace, whatever the mode and the config."""
    return profiler("GPU", "total", output_file)


def _check_key(sorted_key: str | None) -> None:
    if sorted_key not in (None, "default", *_COLUMNS):
        raise unknown_name("sorted_key", str(sorted_key), _COLUMNS)
