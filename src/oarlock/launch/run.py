"""`oarlock run` on one of a job's hosts: it starts and stops the ranks as it is ordered to."""

import contextlib
import logging
import math
import signal
import time
from collections.abc import Iterator, Sequence
from types import FrameType

from oarlock.base.errors import UnavailableError
from oarlock.base.flags import flag
from oarlock.base.words import counted
from oarlock.launch.command_job import CommandJob
from oarlock.launch.frozen import FrozenRanks
from oarlock.launch.job import SECONDS_BETWEEN_LOOKS, SECONDS_TO_STOP, Failure
from oarlock.launch.layout import Layout, Site
from oarlock.launch.logs import Logs, log
from oarlock.launch.meeting import Meeting
from oarlock.launch.orders import Fault, Order
from oarlock.launch.seats import name_seats

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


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
        with self._logs.recording(), self._handling_signals():
            try:
                self._meeting.open()
                while (ended := self._round()) is None:
                    pass
                exit_code = ended
            except _Signalled as signalled:
                exit_code = 128 + signalled.number
            except (UnavailableError, OSError) as error:  # a SecretError is the latter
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
            meeting.say(ports=job.ports, server_ports=job.server_ports, is_running=False)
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
            self._stop(job, stop_signal, is_gentle)  # a second signal cuts that short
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

    def _stop(self, job: CommandJob, number: int, is_gentle: bool) -> None:
        grace = job.grace(is_gentle)
        if not (is_gentle and job.site.server_endpoints):
            return job.stop(number, grace)
        # What trainers save, they read from the servers: so those go last, on every host.
        meeting, rest = self._meeting, 0.0
        try:
            job.signal_all(number, spare_servers=True)
            job.wait_while(job.has_running_ranks, grace)
            if not job.has_running_ranks():
                meeting.say(has_stopped_ranks=True)
                longest = flag("FLAGS_preemption_seconds") + SECONDS_TO_STOP
                job.wait_while(lambda: meeting.order().has_ranks_left, longest)
                rest = SECONDS_TO_STOP
        finally:
            job.stop(number, rest)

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
                meeting.say(
                    round=order.round,
                    is_running=order.action == "run",
                    has_succeeded=False,
                    has_stopped_ranks=False,
                    fault=None,
                    exited=(),
                )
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
        frozen, deadline = FrozenRanks(job), math.inf
        while (order.action, order.round) == ("run", start.round):
            job.await_change(SECONDS_BETWEEN_LOOKS)
            failure = job.first_real_failure() or self._fatal_freeze(job, frozen)
            self._relay(job, order)
            if failure:
                meeting.say(fault=self._fault(job, failure))
                return self._order()
            if sum(not each.is_server for each in order.exited) == site.size:
                job.dir.release_marker.touch()
                # A server may have something to save before it exits.
                deadline = min(deadline, time.monotonic() + flag("FLAGS_preemption_seconds"))
            if not job.is_running() or time.monotonic() > deadline:
                if left := [each for each in site.seats if each not in job.succeeded()]:
                    log.warning("All trainers have succeeded. Stopping %s.", name_seats(left))
                meeting.say(has_succeeded=True)
                break
            order = self._order()
        return order

    def _fatal_freeze(self, job: CommandJob, frozen: FrozenRanks) -> Failure | None:
        """A job that cannot restart waits for the thaw."""
        if self._meeting.policy.max_restarts:
            return frozen.failure()
        # Ranks report each other, but only in collectives, which a job with servers may never make.
        if job.site.server_endpoints and (failure := frozen.failure()):
            self._report(f"{failure.as_error()}\nThe job waits. With --max_restart it restarts.")
        return None

    def _report(self, report: str) -> None:
        log.warning("%s", report)
        self._meeting.say(report=report)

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
            self._report(report)
        self._meeting.say(exited=tuple(job.succeeded()))
        for seat in order.exited:
            seat.exit_marker(job.dir).touch()

    def _announce(self, site: Site) -> None:
        here, whose = name_seats(site.seats), "every rank's"
        what, files = f"{site.size} rank(s)", self._logs.path_of("workerlog.N")
        if servers := len(site.server_endpoints):
            what = f"{counted(site.size, 'trainer')} and {counted(servers, 'server')}"
            whose, files = "all output", f"{files} and serverlog.N"
        if site.store_endpoint:
            of = what if servers else site.size
            what = f"{here} of {of}, on {counted(len(site.members), 'host')}"
        first = str(site.seats[0]).capitalize()
        log.info("Starting %s. %s's output follows; %s is in %s.", what, first, whose, files)

    def _fault(self, job: CommandJob, failure: Failure) -> Fault:
        error, (file, _) = failure.as_error(), job.log_names(job.site.seats.index(failure.seat))
        where = f" on {self._meeting.host}" * bool(job.site.store_endpoint)
        message = f"{error}\n\nIts whole output is in {self._logs.path_of(file)}{where}."
        if not failure.is_knock_on:
            return Fault(message, error.exit_code)
        if early := sorted({*job.succeeded(), *self._order().exited}):
            cause = f"{name_seats(early).capitalize()} exited early, with code 0"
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
