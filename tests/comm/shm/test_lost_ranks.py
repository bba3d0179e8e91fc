"""A rank that will never come is named. The timeout is half an hour, so these would hang."""

import os
import signal
import threading
import time

import pytest
import torch

import oarlock.distributed as dist
from oarlock import RankLostError
from oarlock.testing import Ranks

WAITS = {
    "all_reduce": lambda: dist.all_reduce(torch.ones(10**6)),
    "background": lambda: dist.all_reduce(torch.ones(1), sync_op=False).wait(),
    "recv": lambda: dist.recv(torch.ones(1), 2),
    "irecv": lambda: dist.irecv(torch.ones(1), 2).wait(),
    "send": lambda: dist.send(torch.ones(10**6), 2),
    "new_group": lambda: dist.new_group(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_rank_that_leaves_is_named(ranks, wait):
    def on_each_rank():
        if dist.get_rank() != 2:
            with pytest.raises(RankLostError, match=r"ank 2 (destroyed the group|ended without)"):
                WAITS[wait]()

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize("wait", ["all_reduce", "recv"])
def test_a_killed_rank_is_named_although_its_forked_child_lives(ranks, tmp_path, wait):
    def on_each_rank():
        if dist.get_rank() == 2:
            # A stopped supervisor can neither kill the child nor report the exit.
            (tmp_path / "supervisor").write_text(str(os.getppid()))
            os.kill(os.getppid(), signal.SIGSTOP)
            if os.fork() == 0:
                time.sleep(60)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RankLostError) as caught:
            WAITS[wait]()
        if dist.get_rank() == 0:
            (tmp_path / "report").write_text(str(caught.value))
            os.kill(int((tmp_path / "supervisor").read_text()), signal.SIGCONT)

    with pytest.raises(RuntimeError, match="Rank 2 was killed by SIGKILL"):
        ranks(3, "shm").run(on_each_rank)
    assert (tmp_path / "report").read_text().endswith("\n  rank 2 died")


def test_a_small_message_to_a_rank_that_has_left_is_not_lost_in_silence(ranks):
    def on_each_rank():
        group = dist.new_group()
        if dist.get_rank() == 1:
            dist.destroy_process_group(group)
        dist.barrier()
        if dist.get_rank() == 0:
            with pytest.raises(RankLostError, match=r"send\(float32\[1\], dst=1\)"):
                dist.send(torch.ones(1), 1, group)

    ranks(2, "shm").run(on_each_rank)


def test_what_a_rank_did_before_leaving_still_counts(ranks):
    def on_each_rank():
        tensor = torch.tensor([float(dist.get_rank())])
        if dist.get_rank() == 1:
            dist.send(tensor, 0)
            dist.reduce(tensor, 0, sync_op=False)
            return None
        time.sleep(0.2)
        dist.reduce(tensor, 0)
        time.sleep(0.2)
        dist.recv(message := torch.zeros(1), 1)
        return tensor.item(), message.item()

    assert ranks(2, "shm").run(on_each_rank)[0] == (1, 1)


@pytest.mark.parametrize("wait", ["all_reduce", "background", "recv"])
def test_ctrl_c_ends_a_wait(ranks, wait):
    def on_each_rank():
        side_group = dist.new_group()
        if dist.get_rank() == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                WAITS[wait]()
        dist.barrier(side_group)
        if dist.get_rank() != 0 and wait != "recv":
            try:
                WAITS[wait]()
                dist.barrier()
            except RankLostError as error:
                return str(error)
        return "rank 0"

    for report in ranks(3, "shm").run(on_each_rank):
        assert "rank 0" in report


def test_other_threads_run_and_quiet_signals_pass_during_a_wait():
    def on_each_rank():
        side_group, tensor = dist.new_group(), torch.ones(1)

        def release_the_peer():
            os.kill(os.getpid(), signal.SIGUSR1)
            dist.barrier(side_group)

        if dist.get_rank() == 0:
            signal.signal(signal.SIGUSR1, lambda *_: None)
            threading.Timer(0.1, release_the_peer).start()
        else:
            dist.barrier(side_group)
        dist.all_reduce(tensor)
        return tensor.item()

    with Ranks(2, "shm") as pool:
        assert pool.run(on_each_rank) == [2, 2]


def test_a_forked_child_cannot_disturb_the_group(ranks):
    def on_each_rank():
        if (child := os.fork()) == 0:
            try:
                dist.barrier()
            except RuntimeError as error:
                dist.destroy_process_group()
                os._exit(7 if "forked process" in str(error) else 1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        dist.barrier()
        return status

    assert ranks(2, "shm").run(on_each_rank) == [7, 7]


def test_a_signal_handler_cannot_slip_a_call_into_another(ranks):
    def on_each_rank():
        side_group, tensor, refusals = dist.new_group(), torch.ones(1), []

        def handler(*_):
            with pytest.raises(RuntimeError, match="from a signal handler") as refusal:
                dist.all_reduce(torch.ones(1))
            refusals.append(refusal)
            dist.barrier(side_group)

        if dist.get_rank() == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        else:
            dist.barrier(side_group)
        dist.all_reduce(tensor)
        return tensor.item(), len(refusals)

    assert ranks(2, "shm").run(on_each_rank) == [(2, 1), (2, 0)]
