"""`oarlock run` on one of a job's hosts: it starts and stops the ranks as it is ordered to."""

import contextlib
import logging
import signal
import time
from collections.abc import Iterator, Sequence
from types import FrameType

from oarlock.base.errors import ArgumentError, UnavailableError, counted, name_ranks
from oarlock.launch.command_job import CommandJob, Logs
from oarlock.launch.frozen import FrozenRanks
from oarlock.launch.job import Failure
from oarlock.launch.layout import Layout, Site
from oarlock.launch.meeting import Meeting
from oarlock.launch.orders import Fault, Order

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_BETWEEN_LOOKS = 0.1

log = logging.getLogger("oarlock.run")


class _Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = signal.Signals(number)


class Launcher:
    def __init__(
        self, command: Sequence[str], layout: Layout, logs: Logs, meeting: Meeting
    ) -> None:
        self._command, self._layout, self._logs, self._meeting = command, layout, logs, meeting
        self._job: CommandJob | None = None
        #: The last that was shown: of the orders' messages, and of each host's reports.
        self._message = ""
        self._reports: dict[int, str] = {}
        #: Hosts are preempted moments apart, so SIGTERM may come while the ranks already save.
        self._is_saving = self._is_preempted = False

    def run(self) -> int:
        """Runs the job to its end, and returns its exit code."""
        exit_code = 1
        with _logging_to(self._logs), self._handling_signals():
            try:
                self._meeting.open()
                while (ended := self._round()) is None:
                    pass
                exit_code = ended
            except _Signalled as signalled:
                exit_code = 128 + signalled.number
            except UnavailableError as error:
                log.error("%s", error)
            finally:
                with contextlib.suppress(_Signalled):
                    self._meeting.close(exit_code)
        return exit_code

    def _round(self) -> int | None:
        """Waits for a start, and sees it through. Returns the exit code, if this host is done."""
        meeting, stop_signal, is_gentle = self._meeting, signal.SIGTERM, False
        self._job = job = CommandJob(self._layout, self._logs, meeting.host.address)
        try:
            meeting.say(ports=job.ports, is_running=False)
            if (order := self._await_start()).action == "run":
                order = self._supervise(job, order)
            is_gentle = self._is_saving = order.is_gentle
        except _Signalled as signalled:
            stop_signal = signalled.number
            is_gentle = stop_signal == signal.SIGTERM
            self._leave(stop_signal)
            raise
        finally:
            self._job = None
            job.stop(stop_signal, job.grace(is_gentle))  # a second signal cuts that short
            self._is_saving = False
        if self._is_preempted:
            self._leave(signal.SIGTERM)
            raise _Signalled(signal.SIGTERM)
        if order.action == "end":
            return order.exit_code
        fault_here = meeting.host.fault
        if meeting.policy.drops_failed_hosts and fault_here and fault_here.kind == "failed":
            log.error("%s", fault_here.message)
            return fault_here.exit_code
        return None

    def _leave(self, cause: signal.Signals) -> None:
        log.warning("Stopping the ranks on %s.", cause.name)
        message = f"Host {self._meeting.host} got {cause.name}."
        fault = Fault(message, 128 + cause, "preempted" if cause == signal.SIGTERM else "lost")
        self._meeting.say(fault=fault, is_leaving=True)

    def _await_start(self) -> Order:
        meeting, is_spare = self._meeting, False
        while (order := self._order()).action != "end":
            is_left_out = order.action == "run" and order.position_of(meeting.number) is None
            if is_left_out and len(order.members) == meeting.policy.most and not is_spare:
                log.warning("The job has all its hosts. This one is a spare, and runs nothing yet.")
                is_spare = True
            if order.round > meeting.host.round and order.position_of(meeting.number) is not None:
                fresh = {"has_succeeded": False, "fault": None, "exited_ranks": ()}
                meeting.say(round=order.round, is_running=order.action == "run", **fresh)
                if order.action == "run":
                    break
            time.sleep(meeting.pause)
        return order

    def _supervise(self, job: CommandJob, start: Order) -> Order:
        """Until this host's ranks have all succeeded, or one has failed, or the orders change."""
        meeting, order = self._meeting, start
        site = Site(
            start.members,
            start.position_of(meeting.number) or 0,
            start.round,
            meeting.store_endpoint,
        )
        self._announce(site)
        job.start(self._command, site)
        frozen = FrozenRanks(job) if meeting.policy.max_restarts else None
        while (order.action, order.round) == ("run", start.round):
            job.await_change(_SECONDS_BETWEEN_LOOKS)
            failure = job.first_real_failure() or (frozen and frozen.failure())
            self._relay(job, order)
            if failure:
                meeting.say(fault=self._fault(job, failure))
                return self._order()
            if not job.is_running():
                meeting.say(has_succeeded=True)
                break
            order = self._order()
        return order

    def _order(self) -> Order:
        order = self._meeting.order()
        if order.message != self._message and order.message:
            log.log(logging.ERROR if order.exit_code else logging.WARNING, "%s", order.message)
        for number, report in order.reports.items():
            if report != self._reports.get(number) and number != self._meeting.number:
                log.warning("%s", report)
        self._message, self._reports = order.message, order.reports
        return order

    def _relay(self, job: CommandJob, order: Order) -> None:
        """What this host's ranks have to tell the other hosts, and what they hear of those."""
        for report in job.take_reports():
            log.warning("%s", report)
            self._meeting.say(report=report)
        self._meeting.say(exited_ranks=tuple(job.ranks_that_succeeded()))
        for rank in order.exited_ranks:
            job.dir.exit_marker(rank).touch()

    def _announce(self, site: Site) -> None:
        ranks, what = site.ranks, f"{self._layout.size} rank(s)"
        if site.store_endpoint:
            what = f"{name_ranks(ranks)} of {site.size}, on {counted(len(site.members), 'host')}"
        files = self._logs.folder / "workerlog.N"
        log.info(
            "Starting %s. Rank %d's output follows; every rank's is in %s.", what, ranks[0], files
        )

    def _fault(self, job: CommandJob, failure: Failure) -> Fault:
        error, file = failure.as_error(), f"workerlog.{job.site.ranks.index(failure.rank)}"
        where = f" on {self._meeting.host}" * bool(job.site.store_endpoint)
        message = f"{error}\n\nIts whole output is in {self._logs.folder / file}{where}."
        if not failure.is_knock_on:
            return Fault(message, error.exit_code)
        if early := {*job.ranks_that_succeeded(), *self._order().exited_ranks}:
            cause = f"{name_ranks(early).capitalize()} exited early, with code 0"
            message = f"{cause}, while others still had calls to make. As a result:\n{message}"
        return Fault(message, error.exit_code, "knock-on")

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        def interrupt(number: int, _: FrameType | None) -> None:
            if number != signal.SIGTERM or not self._is_saving or self._is_preempted:
                raise _Signalled(number)
            self._is_preempted = True

        def pass_on(number: int, _: FrameType | None) -> None:
            if self._job:
                self._job.signal_all(number)

        with contextlib.ExitStack() as handlers:
            for number in (signal.SIGUSR1, signal.SIGUSR2):  # schedulers warn of preemption so
                handlers.callback(signal.signal, number, signal.signal(number, pass_on))
            for number in _STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    handlers.callback(signal.signal, number, signal.signal(number, interrupt))
            yield


@contextlib.contextmanager
def _logging_to(logs: Logs) -> Iterator[None]:
    try:
        logs.folder.mkdir(parents=True, exist_ok=True)
        file = logging.FileHandler(logs.folder / f"{logs.job_id}.log", logs.mode, "utf-8")
    except OSError as error:
        raise ArgumentError(
            f"Cannot write logs in {logs.folder}: {error.strerror}. Choose another --log_dir."
        ) from None
    console = logging.StreamHandler()
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    console.setFormatter(logging.Formatter("oarlock: %(message)s"))
    log.setLevel(logs.level)
    log.handlers, log.propagate = [file, console], False
    with contextlib.closing(file):
        yield
