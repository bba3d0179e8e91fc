"""A call that failed fails the job, even if the script never asks how it went."""

import time
import warnings

import pytest
from torch import ones

import oarlock.distributed as dist
from oarlock import RankLostError

# What ranks 0 and 1 do, and then leave.
FAULTS = {
    "lone collective": (lambda: dist.all_reduce(ones(4), sync_op=False), lambda: None),
    "lone receive": (lambda: dist.irecv(ones(4), 1), lambda: None),
    "lone send": (lambda: dist.isend(ones(4), 1), lambda: time.sleep(0.2)),
    "lone large send": (lambda: dist.isend(ones(2**21), 1), lambda: time.sleep(0.2)),
    "lone message to itself": (lambda: dist.irecv(ones(4), 0), lambda: None),
    "unfit message to itself": (
        lambda: (dist.irecv(ones(4), 0), dist.isend(ones(3), 0)),
        lambda: None,
    ),
    "both receive": (lambda: dist.irecv(ones(4), 1), lambda: dist.irecv(ones(4), 0)),
}


def complaints_after(*calls):
    def on_each_rank(calls=calls):
        dist.barrier()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            calls[dist.get_rank()]()
            dist.destroy_process_group()
        return [str(each.message) for each in caught]

    return on_each_rank


@pytest.mark.quick_with(fault="lone receive")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_that_nobody_waited_for_comes_to_light(ranks, backend, fault):
    said = ranks(2, backend).run(complaints_after(*FAULTS[fault]))
    assert "A call failed, and nothing waited for it." in str(said)


def test_calls_that_succeed_need_no_waiting(ranks, backend):
    def first():
        dist.all_reduce(ones(4), sync_op=False)
        dist.isend(ones(2**21), 1)

    def second():
        time.sleep(0.2)
        dist.all_reduce(ones(4), sync_op=False)
        dist.irecv(ones(2**21), 0)

    assert ranks(2, backend).run(complaints_after(first, second)) == [[], []]


def test_one_error_that_the_script_has_caught_speaks_for_its_group(ranks, backend):
    def first():
        tasks = [dist.irecv(ones(4), 1) for _ in range(2)]
        with pytest.raises(RankLostError):
            tasks[0].wait()

    assert ranks(2, backend).run(complaints_after(first, lambda: time.sleep(0.2))) == [[], []]


@pytest.mark.jobs
@pytest.mark.parametrize(
    "ending",
    [
        "train()",
        "dist.spawn(train, nprocs=2, start_method='fork')",
        "torch.multiprocessing.start_processes(lambda _: train(), start_method='fork')",
    ],
)
def test_the_job_then_fails(shell, backend, ending):
    script = shell.write(
        f"""
        import time, torch, oarlock.distributed as dist

        def train():
            if dist.init_parallel_env().rank == 0:
                dist.all_reduce(torch.ones(4), sync_op=False)
            time.sleep(0.5)

        {ending}
        """
    )
    start = shell.python if "spawn" in ending else lambda *x, **given: shell.job(2, *x, **given)
    done = start(script, PADDLE_DISTRI_BACKEND=backend)
    assert done.returncode == 1
    assert "A call failed, and nothing waited for it." in done.stdout + done.stderr
