"""Loops that name no device train on the GPUs under `prepare`, as they do on one CPU."""

import importlib

import pytest


@pytest.mark.parametrize(
    ("loop", "strategy"),
    [("fine_tuning", "zero3"), ("classification", "zero1"), ("adversarial_training", "eager")],
)
def test_a_loop_trains_as_in_one_process(gpu_ranks, loop, strategy):
    def on_each_rank():
        loops = importlib.import_module("loops")  # It imports transformers.
        model, *_ = loops.compare(getattr(loops, loop), strategy)
        assert all(each.is_cuda for each in model.parameters())

    gpu_ranks.run(on_each_rank)
