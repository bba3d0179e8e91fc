"""PyTorch's profiler shows the same ranges for a captured step and for an eager one."""

from unittest import mock

import pytest
import torch
from torch import nn
from twins import ZERO, Twins, energy

import oarlock.distributed as dist
from oarlock.base import profiling

PREFIX = "oarlock::"
WAYS = {
    "captured": ZERO[3] | {"full_graph": True},
    "eager": ZERO[3] | {"full_graph": False},
    "stages": {"pipeline": {"enable": True, "accumulate_steps": 2}},
}


def nested():
    block = nn.Sequential(nn.Linear(9, 8), nn.Tanh(), nn.Linear(8, 7))
    return nn.Sequential(nn.Linear(6, 9), block, nn.Linear(7, 6))


def ranges_around(event):
    """Return the names of our ranges that contain the event, from the outermost."""
    outer = ranges_around(event.cpu_parent) if event.cpu_parent else ()
    return (*outer, event.name.removeprefix(PREFIX)) if event.name.startswith(PREFIX) else outer


def paths_of(phase):
    modules = [["0"], ["1", "1.0"], ["1", "1.2"], ["2"]]
    return {(phase, *(f"{phase} {name}" for name in each)) for each in modules}


@pytest.mark.parametrize(
    ("way", "backend"),
    [
        ("captured", "shm"),
        ("eager", "shm"),
        pytest.param("captured", "gloo", marks=pytest.mark.thorough),
        pytest.param("stages", "shm", marks=pytest.mark.thorough),
    ],
)
def test_modules_backward_collectives_and_the_update_have_ranges(ranks, way, backend):
    def on_each_rank():
        twins, x = Twins(nested, **WAYS[way]), torch.linspace(-1, 1, 42).view(7, 6)
        twins.train(x)
        with torch.profiler.profile() as profile:
            twins.step(x)
        twins.plain.zero_grad()
        twins._loss(twins.plain(x)).backward()
        twins._theirs.step()
        with mock.patch.object(profiling, "record_function", side_effect=AssertionError):
            twins.train(x)
        twins.assert_same_state()
        assert twins.ways == [way != "eager"] * 2
        events = profile.events()
        matmuls = {ranges_around(x) for x in events if x.name in ("aten::mm", "aten::addmm")}
        return matmuls, {ranges_around(x) for x in events if x.name.startswith(PREFIX)}

    matmuls, everything = zip(*ranks(3, backend).run(on_each_rank), strict=True)
    assert set().union(*matmuls) == paths_of("forward") | paths_of("backward")
    for paths in everything:
        assert ("update",) in paths
        innermost = {each[-1] for each in paths}
        assert innermost >= ({"send"} if way == "stages" else {"all_gather", "reduce_scatter"})


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["captured", "eager"])
def test_a_prepared_model_has_the_same(ranks, way):
    def on_each_rank():
        optimizer = torch.optim.AdamW((model := nested()).parameters())
        model, optimizer = dist.prepare(model, optimizer, strategy=dist.Strategy(WAYS[way]))
        for _ in range(2):
            with torch.profiler.profile() as profile:
                energy(model(torch.linspace(-1, 1, 42).view(7, 6))).backward()
                optimizer.step()
        events = profile.events()
        assert ("update",) in map(ranges_around, events)
        return {ranges_around(x) for x in events if x.name in ("aten::mm", "aten::addmm")}

    assert ranks(3, "shm").run(on_each_rank) == [paths_of("forward") | paths_of("backward")] * 3
