"""Each report on the troubleshooting page is what a real job prints."""

import platform
import re
import signal
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
SCRIPT = """\
import os, signal, time, torch
import oarlock.distributed as dist

def load_batch(step):
    if step == 2 and dist.get_rank() == 1:
        {fault}
    return torch.ones(1024)

dist.init_parallel_env()
for step in range(4):
    dist.all_reduce(load_batch(step))
"""

pytestmark = [pytest.mark.jobs, pytest.mark.usefixtures("no_gpus")]


@pytest.fixture
def start(shell):
    def start(fault, **variables):
        script = shell.write(SCRIPT.format(fault=fault), "train.py")
        return shell.start_job(2, script, FLAGS_stall_seconds="2", **variables)

    return start


@pytest.fixture
def is_on_page(shell):
    def general(text):
        text = text.replace(f"{shell.folder}/", "").replace(f"on {platform.node()}", "on m0")
        return re.sub(r"pid \d+|[\d.]+ s\b|\S*python\S* -u", "_", text)

    def check(heading, printed):
        block = re.search(rf"## {heading}\n.*?```text\n(.*?)```", PAGE, re.S)[1]
        for excerpt in block.split("...\n"):
            assert general(excerpt) in general(printed), printed

    return check


def test_a_slow_rank_and_its_status(shell, start, is_on_page):
    job = start("while not os.path.exists('go'): time.sleep(0.01)")
    shell.await_text("log/default.log", "stalled")
    status = shell.python("-m", "oarlock", "status")
    (shell.folder / "go").touch()
    done = shell.finish(job)
    assert done.returncode == 0
    is_on_page("A rank is slow, or stuck", done.stderr)
    is_on_page("`oarlock status`", status.stdout)
    assert shell.python("-m", "oarlock", "status").returncode == 1


def test_a_frozen_rank(shell, start, is_on_page):
    job = start(
        "time.sleep(0.7), os.kill(os.getpid(), signal.SIGSTOP)", PADDLE_DISTRI_BACKEND="gloo"
    )
    shell.await_text("log/default.log", "stalled")
    job.send_signal(signal.SIGINT)
    is_on_page("A rank is frozen", shell.finish(job).stderr)


@pytest.mark.parametrize(
    ("heading", "fault"),
    [
        ("The ranks disagree", "dist.broadcast(torch.ones(8), src=0)"),
        ("A rank runs out of batches", "raise SystemExit"),
        ("A rank dies", "os.kill(os.getpid(), signal.SIGKILL)"),
    ],
)
def test_a_failure(shell, start, is_on_page, heading, fault):
    done = shell.finish(start(fault, PADDLE_DISTRI_BACKEND="gloo"))
    assert done.returncode != 0
    is_on_page(heading, done.stderr)


def test_the_speed_of_a_job_and_its_straggler(shell):
    script = """
        import os, time, torch
        import oarlock.distributed as dist

        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4))
        step = dist.to_static(model, None, torch.mean, torch.optim.AdamW(model.parameters()))
        while True:
            time.sleep(0.1 * dist.get_rank())
            step(torch.ones(6, 5, dtype=torch.long))
            if step.stats["step"] == 15:
                open("stepped", "w").close()
    """
    job = shell.start_job(2, shell.write(script, "train.py"))
    shell.eventually((shell.folder / "stepped").exists, seconds=100)
    status = shell.python("-m", "oarlock", "status").stdout
    job.send_signal(signal.SIGINT)
    shell.finish(job)

    def general(text):
        return re.sub(r"(?<!rank )\b\d[\d.,e+-]*\b( (m?s|[KMG]?i?B)\b)?", "_", text)

    page = (Path(__file__).parents[2] / "docs/watching.md").read_text()
    shown = re.findall(r"^ *(?:Straggler|Step \d+|Predicted): .*", page, re.M)
    assert len(shown) >= 3
    assert {*map(general, shown)} <= {*map(general, status.splitlines())}, status
