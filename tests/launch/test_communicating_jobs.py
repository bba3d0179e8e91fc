"""Whole jobs that communicate, under each way of starting them."""

import pytest

SUM_AND_LIST_SOCKETS = """
    import psutil, torch, oarlock.distributed as dist

    for _ in range(2):
        dist.destroy_process_group()
        dist.init_parallel_env()
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
    sockets = psutil.Process().net_connections()
    listening = sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})
    dist.barrier()
    print(dist.get_backend(), total.item(), listening)
"""

pytestmark = [pytest.mark.jobs, pytest.mark.usefixtures("no_gpus")]


def test_plain_python_is_a_job_of_one_rank_without_sockets(shell):
    done = shell.python(shell.write(SUM_AND_LIST_SOCKETS))
    assert (done.stdout, done.stderr) == ("SHM 1 []\n", "")


def test_jobs_side_by_side_listen_on_loopback_or_not_at_all(shell):
    script = shell.write(SUM_AND_LIST_SOCKETS)
    paddles_spelling = ("-m", "oarlock.distributed.launch", "--nproc_per_node=2", script)
    jobs = [
        shell.start(*paddles_spelling),
        shell.start_job(2, script, PADDLE_DISTRI_BACKEND="gloo"),
    ]
    results = [(done.returncode, done.stdout) for done in map(shell.finish, jobs)]
    assert results == [(0, "SHM 3 []\n"), (0, "GLOO 3 ['127.0.0.1']\n")]


def test_ranks_started_by_hand_with_paddles_variables(shell, free_port):
    script, endpoints = shell.write(SUM_AND_LIST_SOCKETS), f"127.0.0.1:{free_port},127.0.0.1:1"
    common = {"PADDLE_TRAINERS_NUM": "2", "PADDLE_TRAINER_ENDPOINTS": endpoints}
    ranks = [shell.start(script, PADDLE_TRAINER_ID=str(rank), **common) for rank in range(2)]
    outputs = [shell.finish(rank).stdout for rank in ranks]
    assert outputs == ["SHM 3 ['127.0.0.1']\n", "SHM 3 []\n"]


@pytest.mark.parametrize("launcher", ["torchrun", "oarlock"])
def test_a_plain_pytorch_script_gets_shm(shell, launcher, free_port):
    script = """
        import torch, torch.distributed as c10d, oarlock.distributed

        c10d.init_process_group("shm")
        c10d.all_reduce(total := torch.tensor(1))
        oarlock.distributed.all_reduce(total)
        assert (total, oarlock.distributed.get_backend()) == (4, "SHM")
        c10d.destroy_process_group()
    """
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={free_port}"]
    command = (
        ["torch.distributed.run", *rendezvous] if launcher == "torchrun" else ["oarlock", "run"]
    )
    done = shell.python("-m", *command, "--nproc_per_node=2", shell.write(script))
    assert done.returncode == 0, done.stderr


def test_the_cause_is_reported_although_its_victim_exits_first(shell, backend):
    script = """
        import os, time, oarlock.distributed as dist

        dist.init_parallel_env()
        dist.barrier()
        if dist.get_rank() == 1:
            dist.destroy_process_group()
            while "Error" not in open("log/workerlog.0").read():
                time.sleep(0.05)
            time.sleep(1.2)
            os._exit(7)
        dist.barrier()
    """
    done = shell.job(2, shell.write(script), PADDLE_DISTRI_BACKEND=backend)
    assert "RankLostError" in done.stdout
    assert (done.returncode, "Rank 1 exited with code 7" in done.stderr) == (7, True), done.stderr


@pytest.mark.parametrize(
    ("before_exit", "words"),
    [
        ("pass", "Rank 1 ended without joining the group of ranks 0, 1."),
        ("import oarlock; oarlock.distributed.init_parallel_env()", "rank 1 exited without making"),
    ],
    ids=["before init", "after init"],
)
def test_a_rank_that_exits_early_is_named(shell, before_exit, words):
    script = f"""
        import os
        if os.environ["RANK"] == "1":
            {before_exit}
            raise SystemExit
        import oarlock.distributed as dist
        dist.barrier(dist.init_parallel_env())
    """
    done = shell.job(2, shell.write(script))
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize(
    "calls",
    [
        "dist.all_reduce(torch.ones(4), ['sum', 'max'][rank])",
        "dist.all_reduce(torch.ones(10 ** (1 + 4 * rank)))",
    ],
    ids=["which Gloo does not notice", "at which Gloo ends the process"],
)
def test_a_job_whose_last_calls_differ_never_succeeds(shell, calls):
    script = f"""
        import contextlib, torch, oarlock.distributed as dist

        rank = dist.init_parallel_env().rank
        with contextlib.suppress(Exception):
            {calls}
    """
    done = shell.job(2, shell.write(script), PADDLE_DISTRI_BACKEND="gloo")
    assert (done.returncode, "ranks disagree on call 1" in done.stderr) == (1, True), done.stderr


def test_an_rpc_job_listens_on_loopback_and_keeps_its_secret(shell):
    script = """
        import os, psutil
        from oarlock.distributed import rpc

        rpc.init_rpc(f"worker{os.environ['PADDLE_TRAINER_ID']}")
        sockets = rpc.rpc_sync("worker1", lambda: psutil.Process().net_connections())
        print({each.laddr.ip for each in sockets if each.status == "LISTEN"})
        rpc.shutdown()
    """
    done = shell.job(2, "--run_mode", "rpc", shell.write(script), OARLOCK_SECRET="hunter2")
    assert (done.returncode, done.stdout) == (0, "{'127.0.0.1'}\n"), done.stderr
    assert not any("hunter2" in each.read_text() for each in (shell.folder / "log").iterdir())


@pytest.mark.parametrize("is_awaited", [False, True])
def test_a_remote_call_that_failed_unawaited_fails_the_process(shell, is_awaited):
    script = f"""
        import contextlib
        from oarlock.distributed import rpc

        rpc.init_rpc("alone")
        future = rpc.rpc_async("alone", divmod, (1, 0))
        rpc.shutdown()
        with contextlib.suppress(ZeroDivisionError):
            {is_awaited} and future.wait()
    """
    done = shell.python(shell.write(script))
    assert done.returncode == (0 if is_awaited else 1), done.stderr
    assert ("nothing waited for it. ZeroDivisionError" in done.stderr) != is_awaited


def test_check_trains_on_each_transport(shell):
    done = shell.python("-m", "oarlock", "check")
    ending = "Trained on 2 ranks over shm.\nTrained on 2 ranks over gloo.\nIt works.\n"
    assert (done.returncode, done.stdout.endswith(ending)) == (0, True), done.stdout + done.stderr
