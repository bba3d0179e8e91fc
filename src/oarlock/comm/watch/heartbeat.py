"""This module builds this rank's current `Heartbeat`."""

import contextlib
import os
import platform
import sys
import threading
import time

from oarlock.base.garbage import without_garbage_collection
from oarlock.base.heartbeat import Heartbeat
from oarlock.comm.describe import frames_of
from oarlock.comm.watch.flight_recorder import RECORDER
from oarlock.comm.watch.recent_steps import RECENT_STEPS

_RECENT = 4


def current_heartbeat(rank: int, exit_reason: str | None) -> Heartbeat:
    logs = RECORDER.logs()
    latest = ((x.start, str(x)) for each in logs for x in each.latest(_RECENT))
    return Heartbeat(
        rank,
        platform.node(),
        os.getpid(),
        time.time(),
        exit_reason,
        digests={each.key: each.digest for each in logs},
        pending=[] if exit_reason else [wait for each in logs if (wait := each.wait())],
        recent=[words for _, words in sorted(latest)[-_RECENT:]],
        stack=_main_stack(),
        stats=RECENT_STEPS.summary(),
    )


def _main_stack() -> list[str]:
    # Python 3.11 may collect garbage while it makes a frame's object. A finalizer then lets the
    # main thread leave that frame, and the process crashes or hangs (CPython's gh-106883).
    with without_garbage_collection() if sys.version_info < (3, 12) else contextlib.nullcontext():
        return frames_of(sys._current_frames().get(threading.main_thread().ident or 0))
