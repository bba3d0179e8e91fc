"""A job that loses a server or a trainer goes on from its checkpoint, to the same numbers."""

import pytest
import torch

pytestmark = [pytest.mark.jobs, pytest.mark.timeout(300)]  # three jobs start, one after another

TRAIN = """
    import os, pathlib, signal, sys
    import torch
    import oarlock.distributed as dist
    from oarlock.distributed import fleet

    fleet.init()
    me = ("trainer", "server")[fleet.is_server()], fleet.worker_index() + fleet.server_index()
    pathlib.Path("{} {}".format(*me)).write_text(str(os.getpid()))
    if fleet.is_server():
        fleet.run_server()
        sys.exit()

    victim, folder = pathlib.Path(sys.argv[1]), sys.argv[2]
    torch.manual_seed(0)
    model = torch.nn.Sequential(dist.SparseEmbedding(3, "sum"), torch.nn.Linear(3, 1))
    optimizer = fleet.distributed_optimizer(torch.optim.Adagrad(model.parameters(), 0.1, eps=0.1))
    kept = dist.Checkpointer(folder, model=model, optimizer=optimizer)
    for step in range(first := kept.resume(), 8):
        ids = torch.randint(20, [6, 2], generator=torch.Generator().manual_seed(step))
        (model(ids.chunk(fleet.worker_num())[fleet.worker_index()]) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if (first, step) == (0, 4) and fleet.is_first_worker() and victim.exists():
            os.kill(int(victim.read_text()), signal.SIGKILL)
        kept.maybe_save(step + 1, every=3)
    if fleet.is_first_worker():
        torch.save((first, model.eval()(torch.arange(20)[:, None])), f"{folder}.pt")
    fleet.stop_worker()
"""


@pytest.mark.parametrize("victim", ["server 1", pytest.param("trainer 1", marks=pytest.mark.slow)])
def test_the_dead_one_is_named_and_the_job_restarts(shell, no_gpus, victim):
    script = shell.write(TRAIN)
    assert shell.python(script, "nobody", "alone").returncode == 0
    flags = "--server_num 2 --trainer_num 2 --max_restart 1"
    done = shell.python("-m", "oarlock", "run", *flags.split(), script, victim, "broken")
    assert done.returncode == 0, done.stderr
    assert f"{victim} was killed by sigkill" in done.stderr.lower()
    (_, expected), (resumed_at, found) = (
        torch.load(shell.folder / f"{name}.pt") for name in ("alone", "broken")
    )
    assert resumed_at == 3
    torch.testing.assert_close(found, expected)
