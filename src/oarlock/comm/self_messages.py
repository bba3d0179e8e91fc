"""A rank may send messages to itself, so that a ring of one rank works like any other."""

from collections import defaultdict, deque
from concurrent.futures import Future

from torch import Tensor

from oarlock.base.errors import CollectiveMismatchError, OarlockError, UsageError
from oarlock.comm.describe import describe_tensor
from oarlock.comm.staging import Staging
from oarlock.comm.task import DONE, CommTask, PendingTask


class SelfMessages:
    """This class matches a rank's sends to itself with its receives, by tag."""

    def __init__(self, global_rank: int) -> None:
        self._global_rank = global_rank
        self._unobserved: dict[Future[None], OarlockError] = {}
        self._sent: defaultdict[int, deque[Tensor]] = defaultdict(deque)
        self._posted: defaultdict[int, deque[tuple[Tensor, Future[None]]]] = defaultdict(deque)

    def send(self, tensor: Tensor, tag: int, sync: bool) -> CommTask:
        self._sent[tag].append(tensor.detach().clone())
        self._deliver(tag)
        return DONE if sync else CommTask()

    def recv(self, tensor: Tensor, tag: int, sync: bool) -> CommTask:
        if sync and not self._sent[tag]:
            self._refuse_to_wait()
        future: Future[None] = Future()
        self._posted[tag].append((tensor, future))
        self._unobserved[future] = UsageError(
            f"Rank {self._global_rank} never sent the message that it expects from itself."
        )
        self._deliver(tag)
        task = PendingTask(future, lambda _: self._refuse_to_wait())
        task.on_raise = lambda: self._unobserved.pop(future, None)
        return DONE if sync and task.wait() else task

    def unobserved_failure(self) -> OarlockError | None:
        """Return the error for a message that is unmatched or wrong when the group ends."""
        if any(self._sent.values()):
            return UsageError(f"Rank {self._global_rank} never received a message from itself.")
        return next(iter(self._unobserved.values()), None)

    def _deliver(self, tag: int) -> None:
        if not (self._sent[tag] and self._posted[tag]):
            return
        message, (target, future) = self._sent[tag].popleft(), self._posted[tag].popleft()
        sent, expected = (describe_tensor(each.dtype, each.shape) for each in (message, target))
        if sent != expected:
            complaint = f"Rank {self._global_rank} sent itself {sent} but expects {expected}."
            self._unobserved[future] = error = CollectiveMismatchError(complaint)
            future.set_exception(error)
            return
        stage = Staging()
        stage.deliver(message, target)
        stage.finish()
        self._unobserved.pop(future, None)
        future.set_result(None)

    def _refuse_to_wait(self) -> None:
        raise UsageError(
            f"Rank {self._global_rank} waits for a message from itself that it has not sent."
        )
