"""Collectives on float32 are timed against Gloo and Open MPI. A size is the whole buffer's."""

from functools import partial

from benchmarks.harness.jobs import mpi_job, torch_job
from benchmarks.harness.rotation import compare, take_turns

KIB, MIB = 2**10, 2**20
ROTATIONS = 21

# Size: how many times as fast as Gloo, and as Open MPI, we mean to be.
ALL_REDUCE_TARGETS = {
    4 * KIB: (20, 1),
    32 * KIB: (None, None),
    256 * KIB: (None, 1),
    MIB: (None, 1),
    4 * MIB: (5, 1),
    16 * MIB: (None, 1),
    64 * MIB: (3, 1),
}


def size_name(nbytes):
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"


def repeats(nbytes, most):
    return max(min(128 * MIB // nbytes, most), 3)


def contestants(job, name, nbytes):
    gloos = ["gloo", "gloo on one tensor"] if name in ("all_gather", "reduce_scatter") else ["gloo"]
    ours = {"oarlock": partial(job.time, repeats(nbytes, 1000), "oarlock", name, nbytes)}
    return ours | {
        each: partial(job.time, repeats(nbytes, 30), each, name, nbytes) for each in gloos
    }


def against_gloo(work, times, target):
    gloos = [each for name, each in times.items() if name.startswith("gloo")]
    return compare(work, times["oarlock"], "torch Gloo", gloos, target)


def results():
    with (
        torch_job("comm/workers/collectives.py", 2) as job,
        mpi_job("comm/workers/open_mpi.py", 2) as mpi,
    ):
        for nbytes, (gloo_target, mpi_target) in ALL_REDUCE_TARGETS.items():
            count, work = repeats(nbytes, 1000), f"all_reduce, {size_name(nbytes)}"
            field = {
                "mpi": partial(mpi.time, count, False, nbytes),
                "mpi in place": partial(mpi.time, count, True, nbytes),
                "copy": partial(job.time, count, "oarlock", "copy", nbytes),
                **contestants(job, "all_reduce", nbytes),
            }
            times = take_turns(field, ROTATIONS)
            yield against_gloo(work, times, gloo_target)
            variants = [times["mpi"], times["mpi in place"]]
            yield compare(work, times["oarlock"], "Open MPI", variants, mpi_target)
            yield compare(work, times["oarlock"], "a memory copy", [times["copy"]])

        for name in ("all_gather", "reduce_scatter", "alltoall_single", "round trip"):
            for nbytes in (4 * KIB, 4 * MIB):
                times = take_turns(contestants(job, name, nbytes), ROTATIONS)
                yield against_gloo(f"{name}, {size_name(nbytes)}", times, 4)

    with torch_job("comm/workers/collectives.py", 4) as job:
        for nbytes in (4 * KIB, 4 * MIB):
            times = take_turns(contestants(job, "all_reduce", nbytes), ROTATIONS)
            yield against_gloo(f"all_reduce on 4 ranks, {size_name(nbytes)}", times, 4)
