"""How ranks find each other before they have a transport: through a c10d store."""

import functools
import hmac
import json
import os
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as c10d

from oarlock.base import environment, host, network, secret
from oarlock.base.errors import (
    ArgumentError,
    CollectiveTimeoutError,
    RankLostError,
    SecretError,
    UnavailableError,
)
from oarlock.base.flags import flag
from oarlock.base.jobdir import JobDir, announce
from oarlock.base.words import name_ranks

_SECONDS_FOR_OTHERS_TO_READ, _SECONDS_OF_QUIET = 10.0, 10.0
_RULE = (
    "Every rank must call init_parallel_env or init_rpc, and then new_group with the same "
    "arguments in the same order."
)


def job_store(rank: int, size: int, timeout: timedelta) -> c10d.Store:
    """The store that this job's launcher provides, or that rank 0 serves."""
    if size == 1:
        return c10d.HashStore()
    if endpoint := environment.launchers_store():
        return lasting_tcp_store(*endpoint, False, timeout)
    if job := JobDir.current():
        store = c10d.FileStore(str(job.store))
        store.set_timeout(timeout)
        return store
    return lasting_tcp_store(*environment.master_endpoint(), is_stores_server(rank), timeout)


def is_stores_server(rank: int) -> bool:
    served_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return rank == 0 and not (served_by_torchrun or environment.launchers_store())


@functools.cache
def lasting_tcp_store(address: str, port: int, serve: bool, timeout: timedelta) -> c10d.Store:
    """It outlives its groups, or a rank that starts afresh might reach it just as it closes."""
    if not serve:
        # The store's own retries would fill the screen, and never name the cause.
        network.reach_master(address, port, timeout.total_seconds(), _SECONDS_OF_QUIET, announce)
        return c10d.TCPStore(address, port, timeout=timeout)
    try:
        listener = network.listener(address, port)  # left to itself, it listens everywhere
    except OSError as error:
        where = network.endpoint(address, port)
        raise UnavailableError(f"Rank 0 cannot serve the store at {where}: {error}") from None
    return c10d.TCPStore(
        address,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def fresh_keys(store: c10d.Store, rank: int) -> c10d.Store:
    """A part of `store` that no earlier group of the same name has written to."""
    attempt = environment.restart_count()
    generation = store.add(f"oarlock/{attempt}/joins/{rank}", 1)
    return c10d.PrefixStore(f"oarlock/{attempt}/{generation}", store)


def has_exited(global_rank: int) -> bool:
    """Whether the launcher has seen this rank end. Under other launchers, nobody knows."""
    job = JobDir.current()
    return job is not None and job.exit_marker(global_rank).exists()


class JoinMonitor:
    """Watches the global ranks that are `missing` from a forming group."""

    def __init__(
        self,
        missing: Callable[[], Sequence[int]],
        is_gone: Callable[[int], bool],
        timeout: timedelta,
        ranks: Sequence[int],
        reporter: int | None,
    ) -> None:
        """`reporter` is this rank. The lowest rank that is present reports a stall."""
        self._missing, self._is_gone, self._ranks, self._reporter = (
            missing,
            is_gone,
            ranks,
            reporter,
        )
        self._start, self._seconds = time.monotonic(), timeout.total_seconds()

    def check(self) -> None:
        """Raises if they will never come."""
        group, missing = f"the group of {name_ranks(self._ranks)}", self._missing
        # A rank may arrive and then leave between the two looks, hence the second.
        if gone := set(filter(self._is_gone, missing())).intersection(missing()):
            raise RankLostError(f"{name_ranks(gone).capitalize()} ended without joining {group}.")
        if (waited := time.monotonic() - self._start) > self._seconds and (late := missing()):
            who = name_ranks(late).capitalize()
            raise CollectiveTimeoutError(f"{who} did not join {group} in time. {_RULE}")
        is_due = self._reporter is not None and waited > flag("FLAGS_stall_seconds")
        if is_due and (late := missing()):
            if self._reporter == min(set(self._ranks).difference(late)):
                waiting = f"For {waited:.0f} s, {name_ranks(late)} has not joined {group}."
                announce(
                    "\n".join([f"The job has stalled. {waiting} {_RULE}", *_stack_of(late[0])])
                )
            self._reporter = None


def _stack_of(rank: int) -> list[str]:
    heartbeat = job.heartbeat(rank) if (job := JobDir.current()) else None
    if heartbeat is None or heartbeat.exit_reason:
        return []
    return [f"Rank {rank} stands at:", *(f"  {frame}" for frame in heartbeat.stack)]


def store_all_gather(
    store: c10d.Store,
    rank: int,
    ranks: Sequence[int],
    answer: Any,
    timeout: timedelta,
    is_gone: Callable[[int], bool] = has_exited,
    may_take_long: bool = False,
) -> list[Any]:
    """Every member's `answer`, which JSON must be able to hold."""
    keys = [f"roll/{member}" for member in range(len(ranks))]
    store.set(keys[rank], json.dumps(answer))

    def missing() -> list[int]:
        return [each for each, key in zip(ranks, keys, strict=True) if not store.check([key])]

    # The store's own wait can neither name who is missing, nor notice a death or Ctrl-C.
    reporter = None if may_take_long else ranks[rank]
    arrivals, pause = JoinMonitor(missing, is_gone, timeout, ranks, reporter), 0.0002
    while not store.check(keys):
        if pause > 0.01:
            arrivals.check()
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return [json.loads(each) for each in store.multi_get(keys)]


class Admission(NamedTuple):
    #: Of each member.
    hosts: Sequence[str]
    answers: Sequence[Any]
    #: Known to the members alone, and new with each admission. Empty if there is only one.
    key: bytes


def admit(
    store: c10d.Store,
    rank: int,
    ranks: Sequence[int],
    answer: Any,
    timeout: timedelta,
    is_gone: Callable[[int], bool] = has_exited,
) -> Admission:
    """A `store_all_gather` at which all prove the job's secret, since anybody may write to a store.

    Each signs all that was said, which includes a nonce of every member's. So no answer can be
    changed, and no proof can be used again.
    """
    own = [host.host_identity(), answer, secrets.token_hex(16)]
    if len(ranks) == 1:
        return Admission([own[0]], [answer], b"")
    said = store_all_gather(store, rank, ranks, own, timeout, is_gone)
    said[rank] = own  # or a stranger could replay a whole earlier admission
    hosts, answers, _ = zip(*said, strict=True)
    store = c10d.PrefixStore("proofs", store)

    def exchange(proof: str) -> list[str]:
        return [str(each) for each in store_all_gather(store, rank, ranks, proof, timeout, is_gone)]

    try:
        shared = secret.secret_for(is_one_host=len(set(hosts)) == 1)
    except ArgumentError:
        exchange("")  # so that the others do not wait
        await_readers(store, rank, len(ranks))
        raise
    key = secret.signature(shared, "admission", json.dumps(said).encode())
    due = [secret.signature(key, f"rank {each}", b"").hex() for each in ranks]
    proofs = zip(ranks, exchange(due[rank]), due, strict=True)
    if strangers := [x for x, a, b in proofs if not hmac.compare_digest(a.encode(), b.encode())]:
        await_readers(store, rank, len(ranks))
        raise SecretError(
            f"Rank {ranks[rank]} has another secret than {name_ranks(strangers)}. {secret.ADVICE}"
        )
    return Admission(hosts, answers, key)


def await_readers(store: c10d.Store, position: int, size: int) -> bool:
    """The first member may serve the store, and be about to exit. True for it, once all came."""
    store.add("read", 1)
    deadline = time.monotonic() + _SECONDS_FOR_OTHERS_TO_READ
    while position == 0 and time.monotonic() < deadline:
        if store.add("read", 0) >= size:
            return True
        time.sleep(0.005)
    return False
