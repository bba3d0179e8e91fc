import os
import re
import signal
import subprocess
import sys

import pytest

import oarlock.distributed as dist

pytestmark = [pytest.mark.jobs, pytest.mark.usefixtures("no_gpus")]


def spawning(function, main):
    """A script that uses the launcher's `spawn` directly, and so starts without torch."""
    return f"""{function}
        if __name__ == "__main__":
            from oarlock.launch.spawn import spawn
            {main}
    """


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_large_results_come_back_and_no_rank_is_stale(shell, method):
    script = f"""
        import torch, oarlock.distributed as dist

        def work(size):
            rank = dist.get_rank()
            dist.init_parallel_env()
            dist.all_reduce(total := torch.tensor(rank + 1))
            return rank, torch.get_num_threads(), total.repeat(size)

        if __name__ == "__main__":
            dist.init_parallel_env()
            context = dist.spawn(work, (10**6,), nprocs=2, start_method="{method}")
            for queue in context.return_queues:
                rank, threads, tensor = queue.get()
                print(rank, threads, tensor.sum().item(), queue.empty())
    """
    done = shell.python(shell.write(script), OMP_NUM_THREADS="1")
    assert (done.stdout, done.stderr) == ("0 1 3000000 True\n1 1 3000000 True\n", "")
    assert not list(shell.temporary.glob("oarlock-*"))


def test_variables_are_set_before_the_main_module_loads(shell):
    function = """
        import os
        seen = os.environ.get("RANK"), os.environ.get("PADDLE_DISTRI_BACKEND")
        def work(queue): queue.put(seen)
    """
    main = """import multiprocessing
            queue = multiprocessing.get_context("spawn").Queue()
            context = spawn(work, (queue,), 2, join=False, backend="gloo")
            print(sorted([queue.get(), queue.get()]), seen)
            while not context.join(): pass
            print([process.exitcode for process in context.processes])"""
    done = shell.python(shell.write(spawning(function, main)))
    assert done.stdout == "[('0', 'gloo'), ('1', 'gloo')] (None, None)\n[0, 0]\n", done.stderr


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("os._exit(5)", "Rank 1 exited with code 5"),
        ("os.abort()", "Rank 1 was killed by SIGABRT"),
    ],
)
@pytest.mark.parametrize(
    "wait", ["spawn(work, (), 2)", "spawn(work, (), 2, False).return_queues[0].get()"]
)
def test_a_failure_stops_the_rest_and_is_raised(shell, ending, words, wait):
    function = f"""
        import os, time
        def work(): time.sleep(600) if os.environ["RANK"] == "0" else {ending}
    """
    done = shell.python(shell.write(spawning(function, wait)))
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr


def test_join_gives_up_at_its_timeout_and_daemons_end_with_their_parent(shell):
    function = """
        import time
    """
    main = "print(spawn(time.sleep, (600,), 2, join=False, daemon=True).join(timeout=0.1))"
    done = shell.python(shell.write(spawning(function, main)))
    assert (done.returncode, done.stdout) == (0, "False\n")


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_nothing_outlives_a_killed_parent(shell, family, method):
    function = f"{family}\n        def work(): found_family(); time.sleep(120)"
    main = f"spawn(work, nprocs=2, start_method='{method}')"
    parent = shell.start(shell.write(spawning(function, main)))
    pids = shell.await_pids(6)
    assert len(shell.survivors(pids)) == 6
    os.kill(parent.pid, signal.SIGKILL)
    shell.eventually(lambda: not shell.survivors(pids))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"start_methd": "fork"}, "Did you mean 'start_method'"),
        ({"start_method": "thread"}, "Unknown start_method"),
        ({"ips": "10.0.0.1,10.0.0.2"}, "this host only"),
        ({"gpus": "0"}, "not among the visible GPUs"),
        ({"nprocs": 0}, "from 1 to"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        dist.spawn(print, **options)


#: As a notebook does, this runs a cell in the main module, and keeps its source only in memory.
KERNEL = """
import linecache, sys
cell = open("cell.txt").read()
linecache.cache["<cell 1>"] = len(cell), None, cell.splitlines(True), "<cell 1>"
exec(compile(cell, "<cell 1>", "exec"))
"""


def test_a_notebook_trains_with_its_own_classes_and_variables(shell):
    cell = """
        import torch, oarlock.distributed as dist

        class Net(torch.nn.Linear):
            def forward(self, x): return super().forward(x) * scale

        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 5
            def __getitem__(self, index): return torch.full((3,), index + 1.0)

        def train(is_sharded, done):
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            (x,) = torch.utils.data.DataLoader(Rows(), 5, num_workers=1)
            if not is_sharded:
                model(x).square().mean().backward()
                return optimizer.step()
            step = dist.to_static(model, None, lambda y: y.square().mean(), optimizer)
            step(x)
            done[dist.get_rank()] = 1
            return step.gather_model()

        model, scale, done = Net(3, 2), 2, torch.zeros(2).share_memory_()
        context = dist.spawn(train, (True, done), nprocs=2)
        trained = [each.get() for each in context.return_queues]
        train(False, None)
        for each in trained:
            torch.testing.assert_close(each.state_dict(), model.state_dict())
        scale = 0
        print(done.tolist(), type(trained[0]) is Net, trained[0](torch.ones(3)).abs().sum().item())
    """
    shell.write(cell, "cell.txt")
    done = shell.python("-c", KERNEL)
    assert (done.stdout, done.stderr) == ("[1.0, 1.0] True 0.0\n", "")


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_a_notebook_shares_a_queue_and_sees_the_line_that_failed(shell, method):
    cell = f"""
        import multiprocessing, os
        from oarlock.launch.spawn import spawn

        queue = multiprocessing.get_context("spawn").SimpleQueue()
        spawn(lambda: queue.put(os.environ["RANK"]), nprocs=2, start_method="{method}")
        print(sorted([queue.get(), queue.get()]))

        def work():
            return {{}}["a missing key"]
        spawn(work, nprocs=1, start_method="{method}")
    """
    shell.write(cell, "cell.txt")
    done = shell.python("-c", KERNEL)
    assert done.stdout == "['0', '1']\n", done.stderr
    assert 'return {}["a missing key"]' in done.stderr


def test_a_script_on_standard_input_is_told_what_cannot_be_sent(shell):
    script = """if True:
        import threading
        from oarlock.launch.spawn import spawn
        print(spawn(lambda: 7, nprocs=1).return_queues[0].get(), __file__)
        lock = threading.Lock()
        spawn(lambda: lock.acquire(), nprocs=1)
    """
    done = subprocess.run(
        [sys.executable, "-"], input=script, capture_output=True, text=True, cwd=shell.folder
    )
    assert done.stdout == "7 <stdin>\n", done.stderr
    assert re.search("ArgumentError: .*cannot be sent: .*lock.*inside the function", done.stderr)


def test_each_rank_gets_its_own_copy_of_a_model(shell):
    script = """
        import torch, oarlock.distributed as dist

        def work(model, shared):
            dist.init_parallel_env()
            model.bias.data += 1
            shared[dist.get_rank()] = 1
            dist.barrier()
            return model.bias.item()

        if __name__ == "__main__":
            model, shared = torch.nn.Linear(1, 1), torch.zeros(2).share_memory_()
            torch.nn.init.zeros_(model.bias)
            context = dist.spawn(work, (model, shared), nprocs=2)
            found = [each.get() for each in context.return_queues]
            print(found, model.bias.item(), shared.tolist())
    """
    shell.write(script, "copies.py")
    assert shell.python("copies.py").stdout == "[1.0, 1.0] 0.0 [1.0, 1.0]\n"
