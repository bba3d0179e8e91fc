"""What a collective returns."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class CommTask:
    """A call that may still be running. Leave its tensors alone until `wait` has returned."""

    def wait(self) -> bool:
        """Blocks until the outputs are valid, and returns True or raises what went wrong."""
        return True

    def is_completed(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return True

    def has_arrived(self) -> bool:
        """Internal: `is_completed` for another thread, which must not touch the outputs."""
        return self.is_completed()

    def failure(self) -> BaseException | None:
        """Internal: what `wait` would raise, once it has arrived. Any thread may ask."""
        return None

    def is_sync(self) -> bool:
        """Whether the call was made with `sync_op=True`."""
        return self is DONE

    def synchronize(self) -> None:
        """The same as `wait`."""
        self.wait()


DONE = CommTask()
"""What every blocking call returns."""


class PendingTask(CommTask):
    """Work that a background thread will finish, unless its waiter gets to it first.

    `run_inline` does the work in the waiting thread, which saves two switches between threads.
    """

    def __init__(self, future: Future[Any], run_inline: Callable[[Future[Any]], None]) -> None:
        self.future = future
        #: Called when `wait` raises.
        self.on_raise: Callable[[], object] | None = None
        self._run_inline = run_inline

    def wait(self) -> bool:
        try:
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
