"""Jobs with parameter servers. The scripts only play their roles, and need no torch."""

import json
import os
import signal
import socket

import pytest

PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"
ROLES = """
    import os, pathlib, signal, socket, sys, time
    from oarlock.base import network
    from oarlock.base.errors import RankLostError
    from oarlock.base.jobdir import JobDir

    job, servers = JobDir.current(), os.environ["PADDLE_PSERVERS_IP_PORT_LIST"].split(",")
    if is_server := os.environ["TRAINING_ROLE"] == "PSERVER":
        me = f"server {servers.index(os.environ['PADDLE_CURRENT_ENDPOINT'])}"
    else:
        me = f"trainer {os.environ['PADDLE_TRAINER_ID']}"

    def until(condition):
        while not condition():
            time.sleep(0.01)

    def check_in():
        pathlib.Path(f"{os.getpid()}.pid").write_text(me)
"""
# A trainer that is told to stop takes a while to save, and needs the servers to the last.
SAVE = f"""{ROLES}
    if is_server:
        listener = network.listener(os.environ["POD_IP"], int(os.environ["PADDLE_PORT"]))
        check_in()
        time.sleep(100)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    job.saving_marker(int(os.environ["RANK"])).touch()
    check_in()
    signal.sigwait([signal.SIGTERM])
    time.sleep(0.7)
    for each in servers:
        socket.create_connection(each.split(":")).close()
    print("saved")
    sys.exit(143)
"""

pytestmark = [pytest.mark.jobs, pytest.mark.usefixtures("no_gpus")]


@pytest.fixture
def start(shell):
    def start(flags, source, **variables):
        script = shell.write(source, f"script{len(shell.started)}.py")
        return shell.start("-m", "oarlock", "run", *flags.split(), script, **variables)

    return start


@pytest.fixture
def run(shell, start):
    return lambda *arguments, **variables: shell.finish(start(*arguments, **variables))


def environments(shell, *logs):
    return [json.loads(shell.read(each)) for each in logs]


def free_endpoints(*addresses):
    holders = [socket.create_server((each, 0)) for each in addresses]
    endpoints = ["{}:{}".format(*each.getsockname()) for each in holders]
    for each in holders:
        each.close()
    return endpoints


def test_trainers_are_a_job_of_their_own_and_servers_are_no_ranks(shell, run):
    inherited = {"CUDA_VISIBLE_DEVICES": "4,5", "PADDLE_TRAINER_ID": "0"}
    done = run("--server_num 2 --trainer_num 3", PRINT_ENVIRONMENT, **inherited)
    assert (done.returncode, done.stdout) == (0, shell.read("log/workerlog.0"))
    servers = environments(shell, "log/serverlog.0", "log/serverlog.1")
    trainers = environments(shell, *(f"log/workerlog.{each}" for each in range(3)))
    endpoints = [f"{each['POD_IP']}:{each['PADDLE_PORT']}" for each in servers + trainers]
    assert len(set(endpoints)) == 5
    for env, endpoint in zip(servers + trainers, endpoints, strict=True):
        assert env["PADDLE_PSERVERS_IP_PORT_LIST"] == ",".join(endpoints[:2])
        assert env["PADDLE_TRAINER_ENDPOINTS"] == ",".join(endpoints[2:])
        assert (env["POD_IP"], env["PADDLE_CURRENT_ENDPOINT"]) == ("127.0.0.1", endpoint)
        assert (env["PADDLE_TRAINERS_NUM"], env["PADDLE_NNODES"]) == ("3", "1")
        assert env["OARLOCK_JOB_DIR"] == servers[0]["OARLOCK_JOB_DIR"]
    for env in servers:
        assert env["TRAINING_ROLE"] == env["PADDLE_ROLE"] == "PSERVER"
        assert not {"PADDLE_TRAINER_ID", "RANK", "FLAGS_selected_gpus"} & set(env)
        assert env["CUDA_VISIBLE_DEVICES"] == ""
    for rank, env in enumerate(trainers):
        assert env["TRAINING_ROLE"] == env["PADDLE_ROLE"] == "TRAINER"
        assert env["PADDLE_TRAINER_ID"] == env["RANK"] == env["LOCAL_RANK"] == str(rank)
        assert (env["WORLD_SIZE"], env["FLAGS_selected_gpus"]) == ("3", str(rank % 2))
    assert not list(shell.temporary.iterdir())


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        ("--run_mode ps", {}, "1 trainer and 1 server"),
        ("--nproc_per_node 2", {"PADDLE_SERVER_NUM": "1"}, "2 trainers and 1 server"),
    ],
)
def test_any_flag_selects_the_mode_and_counts_default_to_one(run, flags, variables, words):
    assert f"Starting {words}." in run(flags, "", **variables).stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--run_mode collective --server_num 1", "but --run_mode is collective"),
        ("--trainer_num 2 --nproc_per_node 3", "give only one"),
        ("--server_num 0", "needs a server and a trainer"),
        ("--server_num 1 --rank_mapping map.json", "places no servers"),
        ("--servers 127.0.0.1", "must have the form host:port"),
        ("--servers 127.0.0.1:7001 --server_num 2", "lists 1 server on 127.0.0.1"),
        ("--servers 127.0.0.1:7001 --trainers 127.0.0.1:7001", "is listed 2 times"),
        ("--servers 127.0.0.1:7001 --nnodes 1:2", "the endpoints are on 127.0.0.1"),
        ("--servers 127.0.0.1:7001,127.0.0.2:7001", "give this one's as --host"),
        ("--servers 127.0.0.1:6070,127.0.0.2:6070", "Choose another --start_port"),
    ],
)
def test_bad_usage_exits_with_2(run, flags, words):
    done = run(flags, "")
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


def test_a_listed_port_is_the_servers_and_one_in_use_is_refused(shell, run):
    with socket.create_server(("127.0.0.2", 0)) as other:
        endpoint = "{}:{}".format(*other.getsockname())
        done = run(f"--servers {endpoint}", "")
    assert (done.returncode, f"Cannot listen at {endpoint}" in done.stderr) == (2, True)
    assert not list(shell.temporary.iterdir())
    assert run(f"--servers {endpoint}", PRINT_ENVIRONMENT).returncode == 0
    [env] = environments(shell, "log/serverlog.0")
    assert f"{env['POD_IP']}:{env['PADDLE_PORT']}" == endpoint


@pytest.mark.parametrize(
    ("culprit", "log"), [("server 1", "serverlog"), ("trainer 1", "workerlog")]
)
def test_the_first_real_failure_is_blamed_though_its_victims_exit_first(run, culprit, log):
    script = f"""{ROLES}
    if me != "{culprit}":
        raise RankLostError("{culprit} is gone.")
    until(job.exit_marker(0).exists)
    until(job.server_exit_marker(0).exists)
    print("boom")
    sys.exit(7)
    """
    done = run("--server_num 2 --trainer_num 2", script)
    assert done.returncode == 7
    assert f"{culprit.capitalize()} exited with code 7:\n\nboom" in done.stderr
    assert f"log/{log}.1." in done.stderr


def test_without_restarts_a_frozen_server_is_named_and_waited_for(shell, start):
    script = f"""{ROLES}
    if is_server:
        check_in()
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        until(job.server_exit_marker(0).exists)
    """
    job = start("--run_mode ps", script, FLAGS_stall_seconds="2")
    shell.await_text("log/default.log", "Server 0 has been frozen for 2 s.\nThe job waits.")
    os.kill(*shell.await_pids(1), signal.SIGCONT)
    assert shell.finish(job).returncode == 0


@pytest.mark.slow
def test_a_dead_or_frozen_server_restarts_the_job(run):
    script = f"""{ROLES}
    fate = [signal.SIGKILL, signal.SIGSTOP, None][int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
    if fate and me == "server 1":
        os.kill(os.getpid(), fate)
    time.sleep(100 if fate else 0)
    """
    done = run("--server_num 2 --max_restart 2", script, FLAGS_stall_seconds="2")
    assert done.returncode == 0, done.stderr
    assert "Server 1 was killed by SIGKILL" in done.stderr
    assert "Server 1 has been frozen for 2 s" in done.stderr


def test_servers_that_outlast_the_trainers_are_stopped_and_the_job_succeeds(shell, run):
    script = f"""{ROLES}
    if is_server:
        until(job.release_marker.exists)
        print("released")
    if me == "server 1":
        time.sleep(100)
    """
    done = run("--server_num 2", script, FLAGS_preemption_seconds="1.5")
    assert (done.returncode, "Stopping server 1." in done.stderr) == (0, True), done.stderr
    assert shell.read("log/serverlog.0") == "released\n"


def test_on_sigterm_the_servers_stay_until_the_trainers_have_saved(shell, start):
    job = start("--server_num 2 --trainer_num 2", SAVE)
    pids = shell.await_pids(4)
    job.terminate()
    assert shell.finish(job).returncode == 143
    assert shell.read("log/workerlog.0") == shell.read("log/workerlog.1") == "saved\n"
    assert not shell.survivors(pids)


def test_status_tells_servers_from_trainers(shell, start):
    script = f"""{ROLES}
    check_in()
    time.sleep(0 if me == "server 0" else 100)
    """
    start("--server_num 3", script)
    pids = shell.await_pids(4)
    shell.eventually(lambda: all(shell.read(f"{each}.pid") for each in pids))
    shell.eventually(lambda: list(shell.temporary.glob("*/exited.server.0")))
    os.kill(next(x for x in pids if shell.read(f"{x}.pid") == "server 2"), signal.SIGSTOP)
    title, *lines = shell.python("-m", "oarlock", "status").stdout.splitlines()
    assert "1 trainer and 3 servers" in title
    assert [(line.split()[0], line.rpartition(": ")[2]) for line in lines] == [
        ("Trainer", "has not joined yet"),
        ("Server", "has ended"),
        ("Server", "running"),
        ("Server", "frozen by a signal"),
    ]


def test_trainers_form_a_group_and_a_server_is_told_that_it_cannot(shell, run):
    script = """
        import oarlock.distributed as dist

        try:
            print(dist.init_parallel_env().nranks)
        except RuntimeError as error:
            print(error)
    """
    assert run("--trainer_num 2", script).stdout == "2\n"
    assert "This process is a parameter server" in shell.read("log/serverlog.0")


@pytest.mark.slow
def test_each_host_starts_its_entries_and_hears_of_a_server_that_left(shell, start, free_port):
    *servers, trainer = free_endpoints("127.0.0.2", "127.0.0.1", "127.0.0.2", "127.0.0.1")
    script = f"""{ROLES}
    print(me, os.environ["PADDLE_CURRENT_ENDPOINT"])
    if not is_server:
        until(job.server_exit_marker(2).exists)
        raise RankLostError("server 2 never served.")
    time.sleep(0 if me == "server 2" else 100)
    """
    flags = f"--servers {','.join(servers)} --trainers {trainer} --start_port {free_port}"
    hosts = [start(f"{flags} --host 127.0.0.{x} --log_dir {x}", script) for x in (1, 2)]
    for done in map(shell.finish, hosts):
        assert (done.returncode, "Server 2 exited early" in done.stderr) == (1, True), done.stderr
    logs = "2/serverlog.0", "1/serverlog.0", "2/serverlog.1"
    assert [shell.read(x) for x in logs] == [f"server {i} {x}\n" for i, x in enumerate(servers)]
    assert shell.read("1/workerlog.0").startswith(f"trainer 0 {trainer}\n")


def test_a_preempted_host_of_servers_stays_until_trainers_elsewhere_have_saved(
    shell, start, free_port
):
    rendezvous = f"--nnodes 2 --master 127.0.0.1:{free_port}"
    servers = start(f"{rendezvous} --rank 0 --server_num 2 --trainer_num 0 --log_dir 0", SAVE)
    trainers = start(f"{rendezvous} --rank 1 --server_num 0 --trainer_num 1 --log_dir 1", SAVE)
    shell.await_pids(3)
    servers.terminate()
    assert [shell.finish(each).returncode for each in (servers, trainers)] == [143, 143]
    assert shell.read("1/workerlog.0") == "saved\n"
