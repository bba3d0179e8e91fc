"""Restarts and preemption on one host."""

import os
import signal

import pytest

pytestmark = [pytest.mark.jobs, pytest.mark.usefixtures("no_gpus")]

FAIL_TWICE = """
    import os, sys, time

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    open(f"{attempt}.{os.environ['RANK']}", "w").close()
    while not all(os.path.exists(f"{attempt}.{rank}") for rank in "01"):
        time.sleep(0.01)
    if attempt < 2:
        sys.exit(7) if os.environ["RANK"] == "1" else time.sleep(100)
    print("done")
"""


@pytest.mark.parametrize(
    ("flags", "exit_code", "words"),
    [
        ("--max_restart 2", 0, "Restarting the job (2 of 2)."),
        ("--elastic_level 1", 0, "Restarting the job (2 of 3)."),
        ("--elastic_level 1 --max_restart 1", 7, "Giving up after 1 restart."),
        ("--elastic_level 0", 7, "Rank 1 exited with code 7"),
        ("", 7, "Rank 1 exited with code 7"),
    ],
)
def test_restarts_need_no_etcd(shell, flags, exit_code, words):
    done = shell.job(2, *flags.split(), shell.write(FAIL_TWICE))
    assert (done.returncode, words in done.stderr) == (exit_code, True), done.stderr
    assert done.stdout == "done\n" * (not exit_code)
    assert not list(shell.temporary.iterdir())


def test_a_frozen_rank_restarts_the_job_and_a_slow_one_does_not(shell):
    script = """
        import os, signal, time

        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(3)
    """
    done = shell.job(2, "--max_restart", 1, shell.write(script), FLAGS_stall_seconds="2")
    assert (done.returncode, "Rank 1 has been frozen for 2 s" in done.stderr) == (0, True)


def test_a_hung_gpu_restarts_the_job_and_one_that_awaits_a_busy_rank_does_not(shell):
    script = """
        import os, threading, time, oarlock.distributed as dist
        from oarlock.comm.watch import gpu, process

        dist.init_parallel_env()
        is_first, kernel = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0", threading.Event()
        if dist.get_rank() == 1:
            process.watchdog().gpu = gpu.GpuMonitor(kernel.wait)
            kernel.wait(100 if is_first else 0)
        elif not is_first:
            time.sleep(6)
        dist.barrier()
    """
    done = shell.job(2, "--max_restart", 1, shell.write(script), FLAGS_stall_seconds="2")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Rank 1 has a GPU that has finished no work for 2 s") == 1
    assert "waiting for its GPU" in done.stderr


def test_sigterm_saves_at_the_next_step(shell):
    script = """
        import itertools, os, pathlib, time, oarlock.distributed as dist

        dist.init_parallel_env()
        checkpointer = dist.Checkpointer("saved", {"rank": dist.get_rank()})
        pathlib.Path(f"{os.getpid()}.pid").touch()
        for step in itertools.count(1):
            print(step)
            time.sleep(0.01)
            checkpointer.maybe_save(step, every=10**9)
    """
    job = shell.start_job(2, shell.write(script))
    shell.await_pids(2)
    job.send_signal(signal.SIGTERM)
    done = shell.finish(job)
    assert done.returncode == 143, done.stderr
    assert os.listdir(shell.folder / "saved") == [f"step-{int(done.stdout.split()[-1]):08d}"]
