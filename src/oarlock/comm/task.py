"""A collective returns a task, with which the caller waits for it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from oarlock.comm.waits import waiting_in


class CommTask:
    """A task is a call that may still be running. Do not use its tensors until `wait` returns."""

    def wait(self) -> bool:
        """Block until the outputs are valid and return True, or raise the call's error."""
        return True

    def is_completed(self) -> bool:
        """Return whether `wait` would return, or raise, at once."""
        return True

    def has_arrived(self) -> bool:
        """Check for completion without touching the outputs. The watchdog's thread uses this."""
        return self.is_completed()

    def failure(self) -> BaseException | None:
        """Return what `wait` would raise, once the call has ended. Any thread may ask."""
        return None

    def is_sync(self) -> bool:
        """Return whether the call was made with `sync_op=True`."""
        return self is DONE

    def synchronize(self) -> None:
        """Wait for the call, as `wait` does."""
        self.wait()


DONE = CommTask()
"""Every blocking call returns this task."""


class ChainedTask(CommTask):
    """This task runs `finish` once, in the thread that first waits for the call."""

    def __init__(self, task: CommTask, finish: Callable[[], None]) -> None:
        self._task = task
        self._finish: Callable[[], None] | None = finish

    def wait(self) -> bool:
        if finish := self._finish:
            self._task.wait()
            self._task, self._finish = DONE, None
            finish()
        return True

    def is_completed(self) -> bool:
        return self._task.is_completed()


class JointTask(CommTask):
    """This task is done when all of several are."""

    def __init__(self, tasks: Sequence[CommTask]) -> None:
        self._tasks = tasks

    def wait(self) -> bool:
        return all(each.wait() for each in self._tasks)

    def is_completed(self) -> bool:
        return all(each.is_completed() for each in self._tasks)


class PendingTask(CommTask):
    """A background thread finishes this task, unless a waiting thread gets to it first.

    `run_inline` does the work in the waiting thread, which saves two switches between threads.
    """

    def __init__(self, future: Future[Any], run_inline: Callable[[Future[Any]], None]) -> None:
        self.future = future
        #: This callback runs when `wait` raises.
        self.on_raise: Callable[[], object] | None = None
        #: This is the text of the call, under whose name the profiler shows the wait.
        self.call = "wait"
        self._run_inline = run_inline

    def wait(self) -> bool:
        try:
            with waiting_in(self.call):
                if not self.future.done():
                    self._run_inline(self.future)
                self.future.result()
        except BaseException:
            if self.on_raise:
                self.on_raise()
            raise
        return True

    def failure(self) -> BaseException | None:
        return self.future.exception()

    def is_completed(self) -> bool:
        return self.future.done()
