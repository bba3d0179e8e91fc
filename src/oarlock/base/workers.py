"""Lets a `DataLoader`'s workers outlive SIGTERM for as long as their parent does.

Slurm and cgroups send it to every process at once. A rank that saves at its next step needs its
workers until then, but PyTorch has them die, and then raises in the rank.
"""

import multiprocessing
import multiprocessing.util
import os
import re
import signal
import sys
import threading
from pathlib import Path

from torch.utils.data import get_worker_info

from oarlock.base._torch import is_loader_worker


def spare_loader_workers() -> None:
    """Those of any loader, from now on. A spawned worker gets here by importing the script."""
    multiprocessing.util.register_after_fork(multiprocessing, lambda _: _in_new_process())
    if "--multiprocessing-fork" in sys.orig_argv and not multiprocessing.parent_process():
        sys.setprofile(_await_start)
    os.register_at_fork(after_in_child=_before_ending_children)
    _before_ending_children()


def _in_new_process() -> None:
    _before_ending_children()  # `multiprocessing` has just cleared its finalizers
    if is_loader_worker():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        sys.setprofile(_await_start)


def _await_start(*_: object) -> None:
    """A worker sets PyTorch's handler as it starts, and has no other hook for every loader."""
    if (parent := multiprocessing.parent_process()) is None:
        return
    if not is_loader_worker():
        sys.setprofile(None)
    elif get_worker_info() is not None:
        sys.setprofile(None)
        _follow(parent.pid)


def _follow(parent: int | None) -> None:
    # A thread answers the signal, since the main one may be stuck outside Python.
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)

    def answer() -> None:
        while signal.SIGTERM not in os.read(signals, 1) or _handles_sigterm(parent):
            pass
        os._exit(0)  # any other code would raise in a parent that is exiting

    threading.Thread(target=answer, name="oarlock sigterm", daemon=True).start()
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _handles_sigterm(process: int | None) -> bool:
    try:
        caught = re.search(rb"^SigCgt:\s*(\w+)", Path(f"/proc/{process}/status").read_bytes(), re.M)
    except OSError:
        return False
    return bool(caught and int(caught[1], 16) >> signal.SIGTERM - 1 & 1)


def _before_ending_children() -> None:
    """At exit, `multiprocessing` sends the workers SIGTERM itself, and waits for them."""
    multiprocessing.util.Finalize(None, _stop_handling, exitpriority=0)


def _stop_handling() -> None:
    if any(each.daemon for each in multiprocessing.active_children()):
        is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        signal.signal(signal.SIGTERM, signal.SIG_DFL if is_default else signal.SIG_IGN)
