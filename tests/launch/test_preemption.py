"""SIGTERM to every process of a job at once, as Slurm and cgroups send it."""

import contextlib
import os
import signal

import psutil
import pytest

pytestmark = [pytest.mark.jobs, pytest.mark.usefixtures("no_gpus")]

LOADERS = """
    import itertools, multiprocessing, os, pathlib, sys, time
    import torch
    from torch.utils.data import DataLoader
    import oarlock.distributed as dist

    def endless(loader):
        return itertools.chain.from_iterable(itertools.repeat(loader))

    def main():
        rows, rank = torch.arange(10**5), dist.init_parallel_env().rank
        torch.multiprocessing.set_sharing_strategy(("file_descriptor", "file_system")[rank])
        cached = multiprocessing.Manager().list(range(10**5))
        plain = iter(DataLoader(cached, 6, num_workers=1, persistent_workers=True))
        checkpointer = dist.Checkpointer("saved", {"rank": rank})
        sharded = dist.shard_dataloader(DataLoader(rows, 6, num_workers=2))
        context = "forkserver" if rank else "spawn"
        spawned = iter(DataLoader(rows, 6, num_workers=1, multiprocessing_context=context))
        globals()["left_running"] = plain, spawned
        for step, (batch, *_) in enumerate(zip(plain, endless(sharded), spawned), 1):
            assert batch[0] == 6 * (step - 1)
            pathlib.Path(f"{os.getpid()}.pid").touch()
            time.sleep(0.01)
            if step % 20 == 0:  # more batches than the workers can have read ahead
                checkpointer.maybe_save(step, every=10**9)

    if __name__ == "__main__":
        dist.spawn(main, nprocs=2, start_method="fork") if sys.argv[1:] else main()
"""


def terminate_all(job):
    launcher = psutil.Process(job.pid)
    family = [*launcher.children(recursive=True), launcher]
    for each in reversed(family):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.terminate()
    return [each.pid for each in family]


@pytest.mark.parametrize("launcher", ["run", "spawn"])
def test_workers_of_any_loader_last_until_the_save(shell, monkeypatch, launcher):
    monkeypatch.setenv("FLAGS_preemption_seconds", "1000")
    script = shell.write(LOADERS)
    job = shell.start_job(2, script) if launcher == "run" else shell.start(script, "spawn")
    shell.await_pids(2)
    family = terminate_all(job)
    done = shell.finish(job)
    assert done.returncode == (143 if launcher == "run" else -signal.SIGTERM), done.stderr
    assert "Error" not in done.stderr
    (saved,) = os.listdir(shell.folder / "saved")
    assert (shell.folder / "saved" / saved / "oarlock-manifest.json").exists()
    assert not shell.survivors(family)


def test_a_fork_servers_other_children_can_be_terminated(shell):
    script = """
        import multiprocessing, time

        if __name__ == "__main__":
            import oarlock.distributed

            child = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=[1e4])
            child.start(), child.terminate(), child.join()
            print(child.exitcode)
    """
    assert shell.python(shell.write(script)).stdout == "-15\n"


def test_a_datasets_commands_last_until_the_save(shell):
    script = """
        import pathlib
        import oarlock.distributed as dist
        from oarlock import enable_static, static

        enable_static()
        pathlib.Path("part").write_text("1 7\\n")
        checkpointer = dist.Checkpointer("saved", state := {})
        dataset, ids = dist.InMemoryDataset(), static.data("ids", [None, 1], "int64")
        dataset.init(use_var=[ids], pipe_command="kill -TERM 0 $PPID; cat")
        dataset.set_filelist(["part"])
        dataset.load_into_memory()
        state["lines"] = dataset.get_memory_data_size()
        checkpointer.maybe_save(1, every=10)
    """
    done = shell.python(shell.write(script))
    assert done.returncode == 143, done.stderr
    assert os.listdir(shell.folder / "saved" / "step-00000001")


def test_a_worker_that_is_stuck_does_not_hold_up_the_exit(shell):
    script = """
        import ctypes, pathlib, time
        from torch.utils.data import DataLoader
        import oarlock.distributed as dist

        def never_return(samples):
            pathlib.Path("stuck").touch()
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)

        def main():
            global batches
            dist.Checkpointer("saved", {"step": 1})
            batches = iter(DataLoader(range(4), num_workers=1, collate_fn=never_return))
            while not pathlib.Path("stuck").exists():
                time.sleep(0.01)

        main()
    """
    done = shell.python(shell.write(script))
    assert (done.returncode, done.stderr) == (0, "")


def test_servers_last_until_the_save(shell):
    script = """
        import itertools, os, pathlib, sys, time
        import torch
        import oarlock.distributed as dist
        from oarlock.distributed import fleet

        fleet.init()
        if fleet.is_server():
            fleet.run_server()
            sys.exit()
        model = torch.nn.Sequential(dist.SparseEmbedding(3, "sum"), torch.nn.Linear(3, 1))
        optimizer = fleet.distributed_optimizer(torch.optim.SGD(model.parameters(), 0.01))
        checkpointer = dist.Checkpointer("saved", model=model)
        for step in itertools.count(1):
            model(torch.arange(6)[:, None]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            pathlib.Path(f"{os.getpid()}.pid").touch()
            checkpointer.maybe_save(step, every=10**9)
    """
    flags = "--server_num", 1, "--trainer_num", 1
    job = shell.start("-m", "oarlock", "run", *flags, shell.write(script))
    shell.await_pids(1)
    terminate_all(job)
    done = shell.finish(job)
    assert done.returncode == 143, done.stderr
    assert len(list(shell.folder.glob("saved/*/oarlock-manifest.json"))) == 1
