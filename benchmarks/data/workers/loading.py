"""This worker loads slot files, with the framework that its first argument names."""

import importlib
import sys

from benchmarks.harness.worker import serve
from benchmarks.workloads import click_logs

framework = importlib.import_module(sys.argv[1])
framework.enable_static()
use_var = click_logs.variables(framework.static.data)


def make_load(lines, *files):
    loaded = []

    def load():
        dataset = framework.distributed.InMemoryDataset()  # Paddle's cannot be loaded twice
        dataset.init(batch_size=512, thread_num=2, use_var=use_var)
        dataset.set_filelist(list(files))
        dataset.load_into_memory()
        loaded.append(dataset)

    def tidy():
        assert loaded[0].get_memory_data_size() == lines
        loaded.pop().release_memory()

    load.tidy = tidy
    return load


serve(make_load, lambda: None)
