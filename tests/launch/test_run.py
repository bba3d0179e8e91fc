"""`oarlock run` itself. These scripts do not import torch, so each test takes a moment."""

import json
import os
import signal

import pytest

from oarlock.base.host import available_cores

PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"


def test_ranks_get_paddles_and_pytorchs_variables(shell, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert shell.job(3, shell.write(PRINT_ENVIRONMENT)).returncode == 0
    for rank in range(3):
        env = json.loads(shell.read(f"log/workerlog.{rank}"))
        for name in ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "RANK"):
            assert env[name] == env["PADDLE_RANK_IN_NODE"] == env["LOCAL_RANK"] == str(rank)
        for name in ("PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            assert env[name] == "3"
        endpoints = env["PADDLE_TRAINER_ENDPOINTS"].split(",")
        assert env["PADDLE_CURRENT_ENDPOINT"] == endpoints[rank]
        assert env["PADDLE_MASTER"] == f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}"
        assert len({*endpoints, env["PADDLE_MASTER"]}) == 4
        assert env["PADDLE_LOG_DIR"] == str(shell.folder / "log")
        assert env["OMP_NUM_THREADS"] == str(max(available_cores() // 3, 1))
    assert not list(shell.temporary.iterdir())


def test_the_users_thread_count_and_gpus_are_honoured(shell):
    script = shell.write(PRINT_ENVIRONMENT)
    shell.job(2, "--gpus", "7,5", script, OMP_NUM_THREADS="6", CUDA_VISIBLE_DEVICES="4,5,7")
    envs = [json.loads(shell.read(f"log/workerlog.{rank}")) for rank in range(2)]
    assert [(each["OMP_NUM_THREADS"], each["FLAGS_selected_gpus"]) for each in envs] == [
        ("6", "2"),
        ("6", "1"),
    ]


def test_script_arguments_pass_untouched(shell):
    arguments = ["--a", "--nproc_per_node", "9", "-h", "--", "--log-dir=x", "$HOME; *", "", "é\n"]
    done = shell.job(
        1, shell.write("import json, sys; print(json.dumps(sys.argv[1:]))"), *arguments
    )
    assert json.loads(done.stdout) == arguments


def test_modules_and_programs_run_too(shell):
    shell.write("print('a module')", "task.py")
    assert shell.job(2, "-m", "task").stdout == "a module\n"
    (shell.folder / shell.write("#!/bin/sh\necho rank $RANK", "task.sh")).chmod(0o700)
    assert shell.job(2, "task.sh").stdout == "rank 0\n"


@pytest.mark.thorough
def test_logs_are_appended_to_unless_overwritten(shell):
    script = shell.write("import sys; print('out'); print('err', file=sys.stderr)")
    for flags, copies in (([], 1), ([], 2), (["--log_overwrite", "true"], 1)):
        assert shell.job(2, "--log-dir", "a b/c", *flags, script).stdout == "out\nerr\n"
        assert shell.read("a b/c/workerlog.1") == "out\nerr\n" * copies


@pytest.mark.thorough
def test_a_flag_wins_over_its_variable(shell):
    script = shell.write("import os; print(os.environ['WORLD_SIZE'])")
    assert shell.python("-m", "oarlock", "run", script, PADDLE_NPROC_PER_NODE="3").stdout == "3\n"
    assert shell.job(2, script, PADDLE_NPROC_PER_NODE="3").stdout == "2\n"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "no script at 'missing.py'"),
        (["--nproc_per_node", "0", "script.py"], "from 1 to 512 ranks"),
        (["--nproc_per_node", "100000", "script.py"], "from 1 to 512 ranks"),
        (["--log_dri", "x", "script.py"], "--log_dir"),
        (["--nnodes", "3:2", "script.py"], "a count or MIN:MAX"),
        (["--nnodes", "2", "--rank", "2", "script.py"], "the job has 2 host"),
        (["--elastic_level", "0", "--max_restart", "2", "script.py"], "One host needs 1"),
        (["--nnodes", "2", "--rank", "1", "script.py"], "Give --master"),
        (["--nnodes", "2", "--master", "etcd://127.0.0.1:2379", "script.py"], "needs no etcd"),
        (["--max_restart", "3", "--elastic_level", "-1", "script.py"], "turns restarts off"),
        (["--master", "192.0.2.1:6070", "script.py"], "this one would train alone"),
        (["--devices", "99", "script.py"], "not among the visible GPUs"),
        (["--job_id", "../x", "script.py"], "cannot be a path"),
        (["--log_dir", "script.py/x", "script.py"], "Cannot write logs"),
    ],
)
def test_bad_usage_exits_with_2(shell, arguments, words):
    shell.write("")
    done = shell.job(1, *arguments)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


def test_secrets_stay_out_of_the_logs(shell):
    done = shell.job(2, shell.write("raise SystemExit(1)"), API_TOKEN="hunter2")
    logs = "".join(path.read_text() for path in (shell.folder / "log").iterdir())
    assert "PADDLE_TRAINER_ID=1" in logs
    assert "hunter2" not in logs + done.stdout + done.stderr


@pytest.mark.quick_with(exit_code=1)
@pytest.mark.parametrize(
    ("ending", "exit_code", "words"),
    [
        ("raise SystemExit(7)", 7, "Rank 1 exited with code 7"),
        ("{}['key']", 1, "KeyError: 'key'"),
        ("os.kill(os.getpid(), 9)", 137, "Rank 1 was killed by SIGKILL"),
        ("os.kill(os.getpid(), 11)", 139, "Rank 1 was killed by SIGSEGV"),
    ],
)
def test_the_failed_rank_gives_the_exit_code(shell, ending, exit_code, words):
    script = f"import os, time\nif os.environ['RANK'] == '1':\n    {ending}\ntime.sleep(600)"
    done = shell.job(3, shell.write(script))
    assert (done.returncode, words in done.stderr) == (exit_code, True), done.stderr


@pytest.mark.thorough
def test_the_report_keeps_the_chain_of_errors_and_drops_older_ones(shell):
    script = """
        import traceback
        try: raise OSError("handled long ago")
        except OSError: traceback.print_exc()
        print("training")
        try: raise KeyError("the cause")
        except KeyError as error: raise ValueError("the effect") from error
    """
    report = shell.job(1, shell.write(script)).stderr
    assert ("the cause" in report, "the effect" in report, "long ago" in report) == (
        True,
        True,
        False,
    )


@pytest.mark.thorough
def test_a_closed_console_does_not_end_the_job(shell):
    job = shell.start_job(1, shell.write("for line in range(100_000): print(line)"))
    job.stdout.close()
    assert job.wait(60) == 0
    assert shell.read("log/workerlog.0").endswith("\n99999\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_ranks(shell, number):
    script = f"""
        import os, pathlib, signal, sys, time
        signal.signal({number:d}, lambda *_: sys.exit("tidied up"))
        pathlib.Path(f"{{os.getpid()}}.pid").touch()
        time.sleep(600)
    """
    job = shell.start_job(2, shell.write(script))
    shell.await_pids(2)
    os.killpg(job.pid, number)
    assert shell.finish(job).returncode == 128 + number
    assert shell.read("log/workerlog.1") == "tidied up\n"


@pytest.mark.quick_with(end="SIGKILL")
@pytest.mark.parametrize("end", ["success", "failure", "SIGKILL"])
def test_nothing_outlives_the_launcher(shell, family, end):
    ending = {"success": "pass", "failure": "os.environ['RANK'] == '1' or time.sleep(120); exit(3)"}
    script = f"{family}\n        found_family()\n        {ending.get(end, 'time.sleep(120)')}"
    job = shell.start_job(2, shell.write(script))
    pids = shell.await_pids(6)
    if end == "SIGKILL":
        assert len(shell.survivors(pids)) == 6
        os.killpg(job.pid, signal.SIGKILL)
        shell.eventually(lambda: not shell.survivors(pids) and not list(shell.temporary.iterdir()))
    assert shell.finish(job).returncode == {"success": 0, "failure": 3, "SIGKILL": -9}[end]
    assert not shell.survivors(pids)


def test_a_warning_signal_is_passed_on_and_the_job_goes_on(shell):
    script = """
        import os, pathlib, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        pathlib.Path(f"{os.getpid()}.pid").touch()
        signal.sigwait([signal.SIGUSR1])
    """
    job = shell.start_job(2, shell.write(script))
    shell.await_pids(2)
    job.send_signal(signal.SIGUSR1)
    assert shell.finish(job).returncode == 0


def test_a_ranks_own_network_error_is_a_real_failure(shell):
    script = """
        import os, sys, time
        if os.environ["RANK"] == "0":
            sys.exit("RankLostError: rank 1 has left")
        time.sleep(0.5)
        raise ConnectionResetError(104, "Connection reset by peer")
    """
    assert "Rank 1 exited" in shell.job(2, shell.write(script)).stderr
