"""Whatever a step reads of Python's either has not changed, or takes effect at that step."""

import collections
import contextlib
import functools
import io
import operator
import random
import sys
import threading
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.testing import assert_close
from twins import ZERO, Net, Twins, energy

import oarlock
import oarlock.distributed as dist
from oarlock.runtime.captured import capturer

PIPELINE = {"pipeline": {"enable": True, "pp_degree": 2, "accumulate_steps": 2}}
SETTINGS = {"weight": 1.0}


def counting_captures():
    return mock.patch.object(capturer, "capture_on_all_ranks", wraps=capturer.capture_on_all_ranks)


def in_closure():
    weight = 1.0

    def change(value):
        nonlocal weight
        weight = value

    return lambda: weight, change


def in_nested_containers():
    config = types.SimpleNamespace(losses={"terms": [0, 1.0]})
    return lambda: config.losses["terms"][1], lambda x: config.losses["terms"].__setitem__(1, x)


def in_array():
    weights = np.ones(2)
    return lambda: float(weights[1]), weights.fill


def in_global():
    return lambda: SETTINGS["weight"], lambda value: SETTINGS.update(weight=value)


def in_class():
    kind = type("Settings", (), {"weight": 1.0})
    return lambda: kind().weight, functools.partial(setattr, kind, "weight")


def in_imported_module():
    sys.modules["run_settings"] = module = types.ModuleType("run_settings")
    module.weight = 1.0

    def read():
        import run_settings

        return run_settings.weight

    return read, functools.partial(setattr, module, "weight")


def in_thread_and_proxy():
    local, table = threading.local(), {"weight": 1.0}
    local.table = types.MappingProxyType(table)
    return lambda: local.table["weight"], lambda value: table.update(weight=value)


def in_globals_by_name():
    names = {"weight": 1.0}
    return eval('lambda: globals()["wei" + "ght".lower()]', names), lambda x: names.update(weight=x)


def in_subclass_later():
    kind = type("Child", (type("Base", (), {"weight": 1.0}),), {})
    return lambda: kind.weight, lambda x: None if x == 1 else setattr(kind, "weight", x)


def in_cached_object():
    settings = functools.cache(lambda: types.SimpleNamespace(weight=1.0))
    return lambda: settings().weight, lambda value: setattr(settings(), "weight", value)


def in_cache_that_is_refilled():
    table = {"weight": 1.0}
    cached = functools.lru_cache(8)(lambda: table["weight"] + 0)

    def change(value):
        if value != cached():
            table["weight"] = value
            cached.cache_clear()
            cached()

    return cached, change


def behind_attrgetter():
    root, getter = types.SimpleNamespace(), operator.attrgetter("inner_part.own_number")
    root.inner_part = types.SimpleNamespace(own_number=1.0)
    return lambda: getter(root), functools.partial(setattr, root.inner_part, "own_number")


PLACES = [
    *(in_closure, in_nested_containers, in_array, in_global, in_class, in_imported_module),
    *(in_thread_and_proxy, in_globals_by_name, in_subclass_later, in_cached_object),
    *(in_cache_that_is_refilled, behind_attrgetter),
]


def in_new_tensor():
    holder = types.SimpleNamespace(weight=torch.ones(()))
    return lambda: holder.weight, lambda value: setattr(holder, "weight", torch.tensor(value))


def weighted(read):
    return lambda: (Net(), lambda outputs: energy(outputs) + read() * outputs.abs().mean())


def test_a_value_that_changes_once_is_followed_and_captured_again(ranks):
    def on_each_rank():
        for place in PLACES:
            read, change = place()
            twins = Twins(weighted(read), **ZERO[3])
            for number in range(5):
                change(1.0 if number < 2 else 3.0)
                twins.train(torch.randn(7, 6))
            twins.assert_same_state()
            assert twins.ways == [True, True, False, True, True], place.__name__

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize(
    ("place", "settings", "most"),
    [(in_closure, {}, 1), (in_closure, PIPELINE, 4), (in_new_tensor, {}, 1)],
)
def test_a_value_that_changes_at_every_step_costs_few_captures(ranks, place, settings, most):
    def on_each_rank():
        read, change = place()
        twins = Twins(weighted(read), **settings)
        with counting_captures() as capture:
            for number in range(12):
                change(number / 10)
                twins.train(torch.randn(7, 6))
        twins.assert_same_state()
        assert capture.call_count <= most
        assert twins.ways[-1] == (place is in_new_tensor)

    ranks(2, "shm").run(on_each_rank)


def test_arguments_and_flags_that_alternate_each_keep_a_program(ranks):
    def build():
        model = Net(lambda self, x, power: self.norm(self.first(x)) ** power)
        model.norm = nn.BatchNorm1d(9)
        return model

    def on_each_rank():
        twins = Twins(build)
        for number in range(12):
            for model in twins.both:
                model.norm.train(number % 2 == 0)
            twins.train(x=torch.randn(7, 6), power=1 + (number % 4 == 3))
        twins.assert_same_state()
        assert all(twins.ways[-4:])

    ranks(2, "shm").run(on_each_rank)


def counts(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.first(x) / self.calls


def keeps_history(self, x):
    self.__dict__.setdefault("history", []).append(len(x))
    return self.first(x) / len(self.history)


def prints(self, x):
    print("forward", len(x))
    return self.first(x)


def draws(self, x):
    if not hasattr(self, "generators"):
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator()
    first, second, third = self.generators
    return self.first(x) * first.random() + second.random() + torch.rand(9, generator=third)


def remembers(self, x):
    y = self.first(x) + getattr(self, "memory", 0)
    self.memory, self.is_ready = y.detach().mean(0), True
    return y


def test_side_effects_happen_once_a_step(ranks):
    def on_each_rank():
        for forward in (counts, keeps_history, prints, draws, remembers):
            twins = Twins(functools.partial(Net, forward), recompute=True, **ZERO[2])
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                for _ in range(5):
                    twins.train(torch.randn(7, 6))
            twins.assert_same_state()
            assert printed.getvalue() == "forward 7\n" * 10 * (forward is prints)
        assert twins.ways[-1]
        assert_close(twins.model.memory, twins.plain.memory)

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("full_graph", [None, False])
def test_pytorchs_switches_say_whether_a_step_trains(ranks, full_graph):
    def on_each_rank():
        twins = Twins(full_graph=full_graph, **ZERO[3])
        for switch in (torch.inference_mode, torch.no_grad):
            with switch():
                assert_close(twins.step(x := torch.randn(7, 6)), energy(twins.plain(x)))
            twins.train(torch.randn(7, 6))
        twins.step.eval()
        assert_close(twins.step(x), energy(twins.plain(x)))
        twins.model.train()
        twins.train(torch.randn(7, 6))
        twins.assert_same_state()

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("full_graph", [None, False])
def test_an_autocast_around_the_step_holds(ranks, full_graph):
    def on_each_rank():
        torch.manual_seed(0)
        model, x = Net(), torch.randn(7, 6)
        strategy = dist.Strategy({"full_graph": full_graph})
        step = dist.to_static(model, None, lambda y: (y.sum(), {"y": y}), zoo.sgd(model), strategy)
        assert step(x)[1]["y"].dtype is torch.float32
        with torch.autocast("cpu", torch.bfloat16):
            for _ in range(3):  # with no stale cast of a weight
                with torch.no_grad():
                    expected = step.gather_model()(x)
                assert_close(step(x)[1]["y"], expected)

    ranks(2, "shm").run(on_each_rank)


def test_a_weight_that_is_assigned_or_frozen_between_steps(ranks):
    def on_each_rank():
        twins = Twins(**ZERO[3])
        for number in range(6):
            for model in twins.both if number == 1 else ():
                model.first.weight.requires_grad_(False)
            for model in twins.both if number == 4 else ():
                model.first.weight = nn.Parameter(torch.ones(9, 6) / 3, requires_grad=False)
            twins.train(torch.randn(7, 6))
        twins.assert_same_state()

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize("full_graph", [None, False])
def test_ranks_whose_python_disagrees_all_raise(ranks, full_graph):
    def on_each_rank():
        own = 1.0 + (dist.get_rank() == 2)
        for place in (in_closure, in_new_tensor, None):
            read, change = (place or in_closure)()
            twins = Twins(weighted(read), full_graph=full_graph)
            twins.train(x := torch.randn(7, 6))
            if place:
                change(own)
            else:
                twins.optimizer.param_groups[0]["lr"] *= own
            for _ in range(3):
                with pytest.raises(oarlock.CollectiveMismatchError, match="rank 2"):
                    twins.step(x)
            twins.assert_same_state()

    ranks(3, "shm").run(on_each_rank)


def test_a_buffer_that_ranks_fill_differently_is_an_error(ranks):
    def build():
        model = Net(lambda self, x: self.first(x) * self.share)
        model.share = nn.Buffer(torch.ones(()))
        return model

    def on_each_rank():
        twins = Twins(build)
        for share in (0.5, 0.25):
            for model in twins.both:
                model.share.fill_(share)
            twins.train(x := torch.randn(7, 6))
        if dist.get_rank() == 1:
            twins.model.share.fill_(3)
        with pytest.raises(oarlock.CollectiveMismatchError, match=r"share has .* on rank 1"):
            twins.step(x)

    ranks(3, "shm").run(on_each_rank)


def test_a_tensor_outside_the_optimizer_gets_its_gradient(ranks):
    def on_each_rank():
        temperatures = []

        def build():
            temperatures.append(own := torch.ones((), requires_grad=True))
            return Net(), lambda outputs: energy(outputs / own)

        twins = Twins(build)
        for _ in range(3):
            twins.train(torch.randn(7, 6))
        assert_close(*(each.grad for each in temperatures))

    ranks(2, "shm").run(on_each_rank)


def test_a_kept_view_of_a_weight_follows_it_or_is_refused(ranks):
    def forward(self, x):
        if not hasattr(self, "transposed"):
            self.transposed = self.first.weight.detach().T
        return self.first(x) + x @ self.transposed

    def on_each_rank():
        twins = Twins(functools.partial(Net, forward))
        for _ in range(4):
            twins.train(x := torch.randn(7, 6))
        twins = Twins(functools.partial(Net, forward), **ZERO[3])
        twins.train(x)
        with pytest.raises(RuntimeError, match="view of a sharded weight"):
            twins.step(x)

    ranks(2, "shm").run(on_each_rank)


def test_a_check_is_captured_beside_a_data_parallel_model(ranks):
    def on_each_rank():
        other, model = dist.DataParallel(nn.Linear(6, 6)), classifier()[0]
        step = dist.to_static(model, None, energy, torch.optim.SGD(model.parameters()))
        step(other(torch.ones(8, 6)).detach() + torch.arange(8)[:, None])
        assert step.is_captured

    ranks(2, "shm").run(on_each_rank)


def test_batch_norm_keeps_its_micro_batches_when_a_value_changes(ranks):
    def on_each_rank():
        read, change = in_closure()
        torch.manual_seed(0)
        model, x = classifier()[0], torch.randn(8, 6)
        optimizer, strategy = torch.optim.SGD(model.parameters(), 0), dist.Strategy(PIPELINE)
        step = dist.to_static(model, None, lambda y: energy(y) * read(), optimizer, strategy)
        first = step(x)
        for weight in range(2, 8):
            change(weight)
            assert_close(step(x), first * weight)

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("as_array", [False, True])
def test_what_the_step_writes_into_its_arguments_reaches_the_caller(ranks, as_array):
    def carries(self, batch, state, log):
        y = self.first(batch.pop("x")) + state.get("last", 0)
        state["last"] = y.detach().mean(0)
        log.append(len(y))
        return y

    def on_each_rank():
        for forward in (carries, lambda self, batch, **_: self.first(batch.pop("x"))):
            twins, ours, theirs = Twins(functools.partial(Net, forward)), ({}, []), ({}, [])
            for x in torch.randn(3, 7, 6):
                batch = collections.UserDict(x=x.numpy() if as_array else x)
                plain = twins.step.gather_model()
                expected = energy(plain({"x": x}, state=theirs[0], log=theirs[1]))
                assert_close(twins.step(batch, state=ours[0], log=ours[1]), expected)
                assert not batch
            assert_close(ours, theirs)
            assert twins.step.is_captured == (forward is not carries)

    ranks(2, "shm").run(on_each_rank)


def test_a_write_is_seen_through_every_tensor_on_that_memory(ranks):
    def through_view(self, x):
        self.row.add_(1)
        return self.first(x) * self.table.sum()

    def through_array(self, x):
        torch.from_numpy(self.array).add_(1)
        return self.first(x) * float(self.array.sum())

    def build(forward):
        model = Net(forward)
        model.table, model.array = nn.Buffer(torch.zeros(2, 2)), np.zeros(2)
        model.row = model.table[0]
        return model

    def on_each_rank():
        for forward in (through_view, through_array):
            twins = Twins(functools.partial(build, forward))
            for _ in range(2):
                twins.train(torch.randn(7, 6) / 9)

    ranks(2, "shm").run(on_each_rank)


def test_an_error_of_a_local_class_is_caught_as_that_on_every_rank(ranks):
    def on_each_rank():
        class BadBatchError(Exception):
            def __init__(self, what, number):
                super().__init__(f"{what} {number}")
                self.number = number

        def forward(self, x):
            if x.sum().item() and dist.get_rank() == 1:
                raise BadBatchError("batch", 5)
            return self.first(x)

        with pytest.raises(BadBatchError, match="batch 5") as caught:
            Twins(functools.partial(Net, forward)).step(torch.ones(7, 6))
        assert caught.value.number == 5

    ranks(2, "shm").run(on_each_rank)


def classifier():
    def forward(self, x):
        if x.isnan().any():
            raise AssertionError("A sample is not a number.")
        return self.second(self.norm(self.first(x)))

    model = Net(forward)
    model.norm = nn.BatchNorm1d(9)
    return model, F.cross_entropy


@pytest.mark.parametrize(
    "settings",
    [{}, ZERO[3], {"full_graph": False}, {"pipeline": {"enable": True, "accumulate_steps": 1}}],
)
def test_a_loop_that_skips_bad_batches_goes_on(ranks, settings):
    def on_each_rank():
        twins = Twins(classifier, **settings)
        for fault in (None, IndexError, None, AssertionError, RuntimeError, None):
            x, y = torch.randn(7, 5 if fault is RuntimeError else 6), torch.randint(6, (7,))
            y[-1] += 99 * (fault is IndexError)  # only the last rank has that sample
            x[-1, 0] = torch.nan if fault is AssertionError else 0
            with pytest.raises(fault) if fault else contextlib.nullcontext():
                twins.step(x, y) if fault else twins.train(x, y)
        twins.assert_same_state()

    ranks(2, "shm").run(on_each_rank)
