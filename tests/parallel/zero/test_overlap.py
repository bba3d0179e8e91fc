"""ZeRO communicates behind computation, within its budget, and computes what one process does."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import oarlock
import oarlock.distributed as dist
from oarlock.base.errors import UsageError
from oarlock.comm import world
from oarlock.distributed import unshard_dtensor as whole

WIDTH = 31
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def forward(self, x, call=lambda model, index, x: model.layers[index](x)):
        for index in range(len(self.layers)):
            x = call(self, index, x).tanh()
        return x.float().square().mean()


def twins(level="p_g_os", **options):
    """Return a plain model and a sharded one, each with its optimizer."""
    world.member_transport(None).overlaps = True  # as on shm with spare cores
    torch.manual_seed(0)
    twin = copy.deepcopy(plain := Stack())
    options = {"segment_size": 0, "buffer_max_size": LAYER_BYTES // 4} | options
    sgd = torch.optim.SGD(twin.parameters(), 0.5)
    sharded = dist.group_sharded_parallel(twin, sgd, level, **options)[:2]
    return (plain, torch.optim.SGD(plain.parameters(), 0.5)), sharded


def step(model, optimizer, *args):
    """All ranks have one batch, so their average is one process's gradient."""
    model(torch.linspace(-1, 2, 2 * WIDTH).view(2, WIDTH).requires_grad_(), *args).backward()
    gradients = [whole(each.grad) for each in model.parameters()]
    optimizer.step()
    optimizer.zero_grad()
    return gradients, [whole(each.detach()) for each in model.parameters()]


@pytest.fixture
def run(ranks, backend):
    def on_each_rank(function):
        transport = world.member_transport(None)
        before = transport.overlaps, transport.control_device
        oarlock.set_flags({"FLAGS_check_replicas": False})  # Its calls would be counted too.
        try:
            return function()
        finally:
            transport.overlaps, transport.control_device = before
            oarlock.set_flags({"FLAGS_check_replicas": True})

    return lambda function: ranks(3, backend).run(on_each_rank, function)


class Trace(TorchDispatchMode):
    """It spells a step: G and R start a gather and a reduction, and m is a matmul."""

    def __init__(self):
        super().__init__()
        self.letters, self.dtypes, self.peak, self._sizes = "", set(), 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        self.letters += "m" * name.endswith("mm")
        if isinstance(result, torch.Tensor) and not func.is_view:
            self._sizes[StorageWeakRef(result.untyped_storage())] = result.nbytes
            self.peak = max(self.peak, sum(n for x, n in self._sizes.items() if not x.expired()))
        return result

    def __enter__(self):
        transport = world.member_transport(None)
        for name, letter in (("all_gather", "G"), ("reduce_scatter", "R")):
            setattr(transport, name, self._noting(getattr(transport, name), letter))
        return super().__enter__()

    def __exit__(self, *error):
        del world.member_transport(None).all_gather, world.member_transport(None).reduce_scatter
        return super().__exit__(*error)

    def _noting(self, collective, letter):
        def call(*args):
            self.letters += letter.lower() if args[-1] else letter  # A small letter blocks.
            self.dtypes.add((letter, args[0][0].dtype))
            return collective(*args)

        return call


def traced(model, *args):
    with Trace() as trace:
        model(torch.ones(2, WIDTH, requires_grad=True), *args).backward()
    return trace


def test_gathers_start_ahead_and_reductions_do_not_block(run):
    def on_each_rank():
        letters = []
        for options in ({}, {"sync_comm": True}, {"level": "os_g"}):
            model, optimizer = twins(**options)[1]
            step(model, optimizer)
            letters.append(traced(model).letters)
        return letters

    ahead = "GGGmmGGmmGmm" + "GGGmmRmmRGmmRGmmRGmmRmmR"
    assert run(on_each_rank) == [[ahead, "gm" * 6 + "gmmr" * 6, "m" * 6 + "mmR" * 6]] * 3


@pytest.mark.quick_with(backend="gloo")
def test_memory_grows_by_no_more_than_the_budget(run):
    def on_each_rank():
        peaks = {}
        for layers in (0, 5, 6, 12, 1000):
            model, optimizer = twins(overlap_bytes=layers * LAYER_BYTES)[1]
            step(model, optimizer)
            peaks[layers] = traced(model).peak / LAYER_BYTES
        return peaks

    for peaks in run(on_each_rank):
        assert all(peak <= peaks[0] + budget for budget, peak in peaks.items()), peaks
        assert peaks[5] < peaks[12]


@pytest.mark.parametrize("level", ["os", "os_g", "p_g_os"])
def test_overlapped_steps_equal_one_process(run, level):
    def on_each_rank():
        plain, sharded = twins(level)
        for _ in range(3):
            assert_close(step(*sharded), step(*plain))

    run(on_each_rank)


def shrinking_the_weight(model, index, x):
    if index == 1:
        with torch.no_grad():
            model.layers[2].weight.mul_(0.5)
    return model.layers[index](x)


def shrinking_its_shards(model, index, x):
    if index == 1:
        model.state_dict()["layers.2.weight"].mul_(0.5)
    return model.layers[index](x)


def recomputing(model, index, x):
    return checkpoint(model.layers[index], x, use_reentrant=index % 2 == 0)


@pytest.mark.quick_with(backend="gloo")
@pytest.mark.parametrize("call", [shrinking_the_weight, shrinking_its_shards, recomputing])
def test_a_prefetched_weight_is_never_stale(run, call):
    def on_each_rank():
        plain, sharded = twins()
        for args in ((), (call,), (call,), ()):
            assert_close(step(*sharded, *args), step(*plain, *args))

    run(on_each_rank)


def reading_it_whole(model, index, x):
    return model.layers[index](x) + model.layers[index].weight.sum(1) * (index == 3)


@pytest.mark.quick_with(backend="gloo")
def test_under_autocast_only_linear_layers_get_cast_weights(run):
    def autocast(call):
        def wrapped(*args):
            with torch.autocast("cpu"):
                return call(*args)

        return wrapped

    def on_each_rank():
        plain, sharded = twins()
        alone = autocast(lambda model, index, x: model.layers[index](x))
        for call in (alone, alone, *map(autocast, (reading_it_whole, shrinking_the_weight))):
            # A difference of one rounding in bfloat16 would be far above this tolerance.
            assert_close(step(*sharded, call), step(*plain, call))
        step(*sharded, alone)
        return traced(sharded[0], alone).dtypes

    assert run(on_each_rank) == [{("G", torch.bfloat16), ("R", torch.float32)}] * 3


@pytest.mark.thorough
def test_negotiation_stays_off_a_group_that_has_no_cpu_backend(run):
    def on_each_rank():
        plain, sharded = twins()
        expected = step(*plain)[0]
        # Reading a number from this device fails, as reading one from a GPU would stall it.
        world.member_transport(None).control_device = torch.device("meta")
        sharded[0](torch.linspace(-1, 2, 2 * WIDTH).view(2, WIDTH)).backward()
        world.member_transport(None).control_device = torch.device("cpu")
        assert_close([whole(each.grad) for each in sharded[0].parameters()], expected)

    run(on_each_rank)


@pytest.mark.quick_with(backend="gloo")
def test_with_autocast_turned_off_a_linear_layer_gets_its_float32_weight(run):
    def in_both_dtypes(model, index, x):
        with torch.autocast("cpu"):
            if index % 2:
                x = model.layers[index](x).float()
            with torch.autocast("cpu", enabled=False):
                x = model.layers[index](x)
            return x if index % 2 else model.layers[index](x).float()

    def on_each_rank():
        plain, sharded = twins()
        for _ in range(2):  # The second step gathers ahead.
            assert_close(step(*sharded, in_both_dtypes), step(*plain, in_both_dtypes))

    run(on_each_rank)


@pytest.mark.quick_with(backend="gloo")
def test_a_write_that_the_cache_of_autocast_would_hide_is_refused(run):
    def write_first(model, index, x):
        model.layers[index].weight.data.neg_()
        return model.layers[index](model.layers[index](x))

    def write_between(model, index, x):
        with torch.no_grad():
            x = model.layers[index](x)
            model.layers[index].weight.neg_()
        return model.layers[index](x)

    def on_each_rank():
        plain, sharded = twins()
        x = torch.ones(2, WIDTH)
        for call, caches in ((write_first, True), (write_between, False)):
            with torch.autocast("cpu", cache_enabled=caches):
                assert_close(sharded[0](x, call), plain[0](x, call))
        with torch.autocast("cpu"), pytest.raises(UsageError, match="cache_enabled=False"):
            sharded[0](x, write_between)

    run(on_each_rank)
