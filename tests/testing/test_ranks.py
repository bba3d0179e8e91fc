import os
import time

import psutil
import pytest

import oarlock.distributed as dist
from oarlock.testing import Ranks


def test_the_same_processes_serve_every_run_and_end_with_the_pool():
    with Ranks(2) as pool:
        pids = pool.run(os.getpid)
        assert pool.run(lambda a, b: (os.getpid(), dist.get_rank() * a + b), 10, b=1) == [
            (pids[0], 1),
            (pids[1], 11),
        ]
    assert not any(map(psutil.pid_exists, pids))


def test_a_failure_names_the_rank_at_fault_and_the_pool_recovers(ranks):
    def on_each_rank():
        if dist.get_rank() == 2:
            dist.destroy_process_group()
            time.sleep(0.3)  # the others fail first, for want of this rank
        else:
            dist.barrier()
        assert dist.get_rank() == 0

    with pytest.raises(RuntimeError, match=r"(?s)^Rank 2 failed.*test_ranks.py.*assert 2 == 0"):
        ranks(3, "shm").run(on_each_rank)
    assert ranks(3, "shm").run(dist.get_rank) == [0, 1, 2]


def test_a_death_is_reported(ranks):
    with pytest.raises(RuntimeError, match="Rank 1 exited with code 4"):
        ranks(2, "shm").run(lambda: os._exit(4) if dist.get_rank() else dist.barrier())


def test_a_hang_shows_where_each_unfinished_rank_stands():
    def oversleep():
        time.sleep(600 * (dist.get_rank() == 1))

    with Ranks(3, timeout=2) as pool, pytest.raises(TimeoutError) as hang:
        pool.run(oversleep)
    assert str(hang.value).startswith("Rank 1 did not finish within 2 s.")
    assert "in oversleep" in str(hang.value)
