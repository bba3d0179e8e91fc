"""The rows that a rank updates under ZeRO 1 are gathered while the optimizer goes on."""

import dataclasses

import torch
from torch import nn
from twins import ZERO, Twins


def deep():
    return nn.Sequential(*(x for _ in range(8) for x in (nn.Linear(7, 7), nn.Tanh())))


def test_the_optimizer_steps_in_waves_to_the_same_weights(ranks):
    def on_each_rank():
        twins, batch = Twins(deep, **ZERO[1]), torch.randn(5, 7)
        twins.train(batch)
        twins = Twins(deep, plan=dataclasses.replace(twins.step.plan, bucket_bytes=64), **ZERO[1])
        twins.train(batch), twins.train(batch)
        with torch.profiler.profile() as profile:
            twins.train(batch)
        twins.assert_same_state()
        return sum(x.count for x in profile.key_averages() if x.key.startswith("Optimizer.step"))

    assert ranks(3, "gloo").run(on_each_rank) == [3 + 1] * 3  # the plain twin's step counts too


def test_offloading_changes_nothing_on_cpus(ranks):
    def on_each_rank():
        twins = Twins(sharding={"enable": True, "offload": True})
        twins.train(torch.randn(5, 6))
        assert not twins.step.plan.offloads
        assert all("master_weight" not in each for each in twins.optimizer.state.values())

    ranks(2, "shm").run(on_each_rank)
