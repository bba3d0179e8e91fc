"""This worker trains a click model, with the framework that its first argument names."""

import importlib
import os
import sys
from pathlib import Path

from benchmarks.harness.worker import serve
from benchmarks.workloads import click_logs

framework = importlib.import_module(sys.argv[1])
framework.enable_static()
static = framework.static
if is_ours := sys.argv[1] == "oarlock":
    from oarlock.fluid.layers import concat, softmax_with_cross_entropy
    from oarlock.fluid.optimizer import SGD
else:
    from paddle import concat
    from paddle.nn.functional import softmax_with_cross_entropy
    from paddle.optimizer import SGD


def build(layer):
    label, dense, *slots = use_var = click_logs.variables(static.data)
    settings = {"param_attr": "rows"} | ({"is_sparse": True} if layer == "embedding" else {})
    rows = (getattr(static.nn, layer)(x, [click_logs.ID_LIMIT, 10], **settings) for x in slots)
    pooled = (static.nn.sequence_pool(each, "sum").reshape([-1, 10]) for each in rows)
    hidden = concat([*pooled, dense], 1)
    for width in (128, 64, 32):
        hidden = static.nn.fc(hidden, width, activation="relu")
    SGD(0.01).minimize(softmax_with_cross_entropy(static.nn.fc(hidden, 2), label).mean())
    return use_var


def make_pass(layer, threads, *files):
    os.chdir(Path(files[0]).parent)  # Paddle leaves a file behind for each program
    main, startup, scope = static.Program(), static.Program(), static.Scope()
    with static.program_guard(main, startup):
        use_var = build(layer)
    (executor := static.Executor(framework.CPUPlace())).run(startup, scope=scope)
    dataset = framework.distributed.InMemoryDataset()
    dataset.init(batch_size=512, thread_num=threads, use_var=use_var)
    dataset.set_filelist(list(files))
    dataset.load_into_memory()
    quiet = {"print_period": 0} if is_ours else {}
    return lambda: executor.train_from_dataset(main, dataset, scope, **quiet)


if __name__ == "__main__":
    serve(make_pass, lambda: None)
