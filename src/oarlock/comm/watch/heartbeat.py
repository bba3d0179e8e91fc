"""This rank's `Beat`, as of now."""

import contextlib
import os
import platform
import sys
import threading
import time

from oarlock.base.beats import Beat
from oarlock.base.garbage import without_garbage_collection
from oarlock.comm.describe import frames_of
from oarlock.comm.watch.ledger import JOURNAL

_RECENT = 4


def current_beat(rank: int, farewell: str | None) -> Beat:
    ledgers = JOURNAL.ledgers()
    latest = ((x.start, str(x)) for each in ledgers for x in each.latest(_RECENT))
    return Beat(
        rank,
        platform.node(),
        os.getpid(),
        time.time(),
        farewell,
        tallies={each.key: each.tally for each in ledgers},
        waits=[] if farewell else [wait for each in ledgers if (wait := each.wait())],
        recent=[words for _, words in sorted(latest)[-_RECENT:]],
        stack=_main_stack(),
    )


def _main_stack() -> list[str]:
    # Python 3.11 may collect garbage while it makes a frame's object. A finalizer then lets the
    # main thread leave that frame, and the process crashes or hangs (CPython's gh-106883).
    with without_garbage_collection() if sys.version_info < (3, 12) else contextlib.nullcontext():
        return frames_of(sys._current_frames().get(threading.main_thread().ident or 0))
