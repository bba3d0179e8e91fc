"""Hosts come and go, and the job still ends with the batches and weights of an unbroken run."""

import contextlib
import os
import random
import signal
import time

import namespaces
import psutil
import pytest
import trainee

from oarlock.checkpoint.manifest import MANIFEST

pytestmark = pytest.mark.usefixtures("no_gpus")


class Training:
    def __init__(self, shell, master, nnodes):
        self._shell, self._started = shell, []
        self._flags = "--master", master, "--nnodes", nnodes, "--max_restart", 1000
        (shell.folder / "progress").touch()

    def start(self, number, size=1, inside=()):
        # On loopback, any launcher could take itself for the master.
        own = "--log_dir", f"log{number}", *(() if inside else ("--rank", number))
        variables = {"FLAGS_stall_seconds": "5", "TRAINING": str(self._shell.folder)}
        flags = *self._flags, *own, "--elastic_timeout", 10
        return self._shell.start_job(size, *flags, trainee.__file__, inside=inside, **variables)

    def await_steps(self, size):
        """Until ranks that have newly started, so many of them, have got past a save."""

        def has_advanced():
            lines = [x.split() for x in self._shell.read("progress").splitlines()]
            latest = {tuple(each[:2]) for each in lines[-trainee.SAVE_EVERY - 1 :]}
            if len(latest) > 1 or len(lines) <= trainee.SAVE_EVERY:
                return False
            ((ranks, leader),) = latest
            is_new = int(ranks) == size and leader not in self._started
            self._started += [leader] * is_new
            return is_new

        self._shell.eventually(has_advanced, seconds=90)

    def processes(self):
        """All that the job has ever started, and that are still there."""
        found = psutil.process_iter(["environ"])
        return [
            x for x in found if (x.info["environ"] or {}).get("TRAINING") == str(self._shell.folder)
        ]

    def finish(self, hosts):
        (self._shell.folder / "enough").touch()
        for done in map(self._shell.finish, hosts):
            assert done.returncode == 0, done.stderr
        self._shell.eventually(lambda: not self.processes())
        assert not list(self._shell.temporary.glob("oarlock-*"))
        return trainee.check(self._shell.folder)


def family_of(launcher):
    return [process := psutil.Process(launcher.pid), *process.children(recursive=True)]


def signal_all(processes, number):
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)


@pytest.fixture
def network():
    if not namespaces.is_possible():
        pytest.skip("network namespaces take root and iproute2")
    with namespaces.Network(3) as network:
        yield network


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off"])
def test_a_job_goes_on_without_a_lost_host(shell, network, fault):
    job = Training(shell, f"{network.addresses[0]}:6070", "2:3")
    *others, victim = [job.start(each, inside=network.inside(each)) for each in range(3)]
    job.await_steps(size=3)
    family = family_of(victim)
    if fault == "cut off":
        network.cut_off(2)
    elif fault == "frozen":
        signal_all(family, signal.SIGSTOP)
    else:
        victim.kill()
    try:
        job.await_steps(size=2)
    finally:
        if fault == "frozen":
            signal_all(family, signal.SIGCONT)
            victim.terminate()
    assert shell.finish(victim).returncode != 0
    assert f"({network.addresses[2]}) no longer answers" in shell.read("log1/default.log")
    job.finish(others)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_job_takes_in_a_host_and_repeats_no_step_for_it(shell, network):
    job = Training(shell, f"{network.addresses[0]}:6070", "2:3")
    hosts = [job.start(each, inside=network.inside(each)) for each in range(2)]
    job.await_steps(size=2)
    hosts.append(job.start(2, size=2, inside=network.inside(2)))
    job.await_steps(size=4)
    job.finish(hosts)
    steps = [line.split()[2] for line in shell.read("progress").splitlines()]
    assert len(set(steps)) == len(steps)


@pytest.mark.slow
def test_a_sum_crosses_the_network_once_for_each_host(shell, network):
    script = """
        import torch, oarlock.distributed as dist

        dist.init_parallel_env()
        dist.all_reduce(total := torch.ones(2**22))
        assert (total == 4).all()
    """
    flags = "--ips", ",".join(network.addresses[:2]), shell.write(script)
    hosts = [shell.start_job(2, "--log_dir", x, *flags, inside=network.inside(x)) for x in (0, 1)]
    assert [shell.finish(each).returncode for each in hosts] == [0, 0]
    assert network.bytes_sent(1) == pytest.approx(4 * 2**22, rel=0.1)


#: On which host, to whom, and what.
FAULTS = [
    (host, target, number)
    for host in range(2)
    for target, numbers in {
        "rank": (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM),
        "launcher": (signal.SIGKILL, signal.SIGTERM),
    }.items()
    for number in numbers
]


@pytest.mark.chaos
@pytest.mark.timeout(3600)
def test_fifty_faults(shell, free_port):
    dice = random.Random(int(os.environ.get("CHAOS_SEED", 0)))
    job, shared = Training(shell, f"127.0.0.1:{free_port}", "1:2"), os.listdir("/dev/shm")
    sizes, saves = [1, 1], shell.folder / "checkpoints"
    hosts = [job.start(*each) for each in enumerate(sizes)]

    def is_saving():
        return any(not (each / MANIFEST).exists() for each in saves.iterdir())

    for count in range(1, 51):
        job.await_steps(sum(sizes))
        family = {x for each in hosts for x in family_of(each)}
        assert not set(job.processes()) - family, "orphans"
        host, target, number = dice.choice(FAULTS)
        ranks = [x for x in family_of(hosts[host])[1:] if trainee.__file__ in x.cmdline()]
        victim = hosts[host] if target == "launcher" else dice.choice(ranks)
        time.sleep(dice.random() / 2)
        if awaits_save := dice.random() < 0.5:
            shell.eventually(is_saving, pause=0)
        victim.send_signal(number)
        print(f"{count}: {number.name} to a {target} of host {host}" + ", in a save" * awaits_save)
        # The job does not outlive its master.
        for lost in range(host, 2) if target == "launcher" else ():
            shell.finish(hosts[lost])
        for lost in range(host, 2) if target == "launcher" else ():
            sizes[lost] = dice.randint(1, 2)
            hosts[lost] = job.start(lost, sizes[lost])
    job.await_steps(sum(sizes))
    print(f"{job.finish(hosts)} steps, each with the batch of an unbroken run.")
    assert os.listdir("/dev/shm") == shared
