"""A thread tells the user which trainer a step is waiting for, since the blocked trainers
cannot.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable

from oarlock.base.errors import OarlockError
from oarlock.base.flags import flag
from oarlock.base.threads import start_thread

_LEAST_SECONDS = 0.1


def report_stalls(ask: Callable[[float], str | None], stopped: threading.Event) -> None:
    """Start the thread.

    `ask` describes a step that has waited that many seconds, if there is one.
    """

    def watch() -> None:
        with contextlib.suppress(OarlockError):  # the main thread meets the same, and raises it
            while not stopped.wait(max(flag("FLAGS_stall_seconds") / 4, _LEAST_SECONDS)):
                if stall := ask(flag("FLAGS_stall_seconds")):
                    warnings.warn(stall, stacklevel=1)

    start_thread("oarlock stalls", watch, stop=stopped.set)
