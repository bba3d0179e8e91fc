"""A fork server imports this module as it starts, and then outlives SIGTERM.

Loader workers would take the server's exit for their parent's. The server still ends with its last
client.
"""

import os
import signal
import sys


def _outlive_sigterm() -> None:
    earlier = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # It is blocked too, or a child would miss one that comes before it has its handler back.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    is_server = True

    def restore() -> None:
        nonlocal is_server
        if is_server:
            is_server = False
            signal.signal(signal.SIGTERM, earlier)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    os.register_at_fork(after_in_child=restore)


if any("from multiprocessing.forkserver import main" in each for each in sys.orig_argv):
    _outlive_sigterm()
