"""Ranks draw their own numbers for their samples, and share draws for the whole batch."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from drawing_model import Drawing, drop_path, five_draws
from small_job import Job
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import oarlock.distributed as dist
from oarlock.base.errors import UsageError


class Noisy(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant, self.scale = reentrant, nn.Parameter(torch.ones(64))

    def forward(self, x):
        if self.reentrant is None:
            return F.dropout(x * self.scale)
        return checkpoint(F.dropout, x * self.scale, use_reentrant=self.reentrant)


def all_differ(tensors):
    return len({tuple(each.flatten()[:64].tolist()) for each in tensors}) == len(tensors)


class Moody(nn.Module):
    """Its draws are for the whole batch."""

    def __init__(self):
        super().__init__()
        self.layer, self.spread = nn.Linear(6, 6), nn.Parameter(torch.zeros(6, 6))
        self.register_buffer("shift", torch.zeros(6))

    def forward(self, x):
        spread = F.softplus(self.spread)
        noise = spread * torch.randn_like(spread) + torch.rand(self.spread.shape)
        x = F.linear(x, F.dropout(self.layer.weight) + 0.1 * noise, self.shift.normal_())
        return x if torch.rand([]) < 0.5 else self.layer(x) * torch.empty(1).uniform_()


class TestADrawForTheWholeBatch:
    @pytest.mark.parametrize("way", ["os", "p_g_os"])
    def test_is_that_of_one_process(self, ranks, way):
        def train(way):
            torch.manual_seed(1)
            (job := Job(way, Moody())).steps(6)
            model = job.model if way == "alone" else job.model.gather_model()
            return model.state_dict(), torch.rand(())

        assert_close(ranks(3, "shm").run(train, way), [train("alone")] * 3)

    def test_is_told_from_that_for_one_sample(self, ranks):
        class Both(nn.Linear):
            def forward(self, x):
                return super().forward(x), torch.rand(1), x.new_empty(len(x), 1).uniform_()

        def on_each_rank():
            torch.manual_seed(0)
            model, rank, found = dist.DataParallel(Both(2, 2)), dist.get_rank(), []
            for sizes in ([2, 3, 2], [1, 1, 2], [1, None, 1], [1, 1, 1]):
                loss = 0.0
                if size := sizes[rank]:
                    y, *draws = model(torch.ones(size, 2))
                    loss = y.mean()
                    found += [draws] if all(sizes) else []
                dist.weighted_mean(loss, size or 0).backward()
            return found

        for step in zip(*ranks(3, "shm").run(on_each_rank), strict=True):
            coins, noise = zip(*step, strict=True)
            assert coins[0] == coins[1] == coins[2]
            assert all_differ([each[0] for each in noise])

    @pytest.mark.parametrize("reentrant", [True, False])
    def test_is_refused_inside_a_checkpoint(self, ranks, reentrant):
        class Checkpointed(Moody):
            def forward(self, x):
                return checkpoint(super().forward, x, use_reentrant=reentrant)

        def on_each_rank():
            with pytest.raises(UsageError, match=r"randn_like once for the whole batch.*outside"):
                Job("replicated", Checkpointed()).loss()

        ranks(3, "shm").run(on_each_rank)


class TestDropout:
    @pytest.mark.parametrize("way", ["replicated", "os_g"])
    def test_masks_differ_and_the_scripts_draws_stay_alike(self, ranks, way):
        def on_each_rank():
            model = Noisy()
            if way == "replicated":
                model = dist.DataParallel(model)
            else:
                model, *_ = dist.group_sharded_parallel(model, torch.optim.SGD([model.scale]), way)
            runs = []
            for _ in range(2):
                torch.manual_seed(0)
                masks, coins = [], []
                for sizes in ([1, 2, 3], [2, 1, 1], [1, 0, 1]):
                    masks.append(model(torch.ones(sizes[dist.get_rank()], 64)))
                    masks[-1].sum().backward()
                    coins.append(torch.rand(()))
                runs.append(([each.detach() for each in masks], coins))
            assert_close(*runs)
            return runs[0]

        masks, coins = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
        assert all_differ([each for own in masks for each in own])
        assert coins[0] == coins[1] == coins[2]

    def test_a_model_without_any_leaves_the_generator_alone(self, ranks):
        def draw_after_training(way):
            Job(way).steps(2)
            return torch.rand(())

        expected = draw_after_training("alone")
        assert ranks(3, "shm").run(draw_after_training, "replicated") == [expected] * 3

    def test_a_thread_that_reads_ahead_changes_neither_masks_nor_batches(self, ranks):
        class Slow(Noisy):
            def forward(self, x):
                time.sleep(0.002)
                return super().forward(x)

        class Augmented(list):
            def __getitem__(self, index):
                time.sleep(0.002)
                return torch.rand(64)

        def run(reads_ahead):
            torch.manual_seed(0)
            model = dist.DataParallel(Slow())
            batches = iter(dist.shard_dataloader(DataLoader(Augmented(range(60)), 3)))
            with ThreadPoolExecutor(1) as thread:
                thread.submit(next, batches).result()
                rest = thread.submit(list, batches)
                wait([] if reads_ahead else [rest])
                masks = [model(torch.ones(64)).detach() for _ in range(15)]
            return masks, [each.tolist() for each in rest.result()]

        assert_close(ranks(3, "shm").run(run, True), ranks(3, "shm").run(run, False))

    @pytest.mark.parametrize("reentrant", [True, False])
    @pytest.mark.parametrize("around", ["a layer", "the wrapper"])
    def test_checkpointing_draws_the_same_again(self, ranks, around, reentrant):
        def on_each_rank():
            torch.manual_seed(0)
            model = dist.DataParallel(Noisy(reentrant if around == "a layer" else None))
            (x,) = dist.shard_dataloader(DataLoader(torch.ones(3, 64), 3))
            x.requires_grad_()
            y = model(x) if around == "a layer" else checkpoint(model, x, use_reentrant=reentrant)
            y.sum().backward()
            assert torch.equal(x.grad, y)
            return torch.tensor(y.tolist())

        assert all_differ(ranks(3, "shm").run(on_each_rank))

    def test_a_resume_is_exact(self, ranks, tmp_path):
        def on_each_rank():
            (job := Job("replicated", nn.Dropout())).steps(2)
            dist.save_state_dict({"model": job.model}, tmp_path / "saved")
            expected = job.model(torch.ones(9, 4))
            job = Job("replicated", nn.Dropout())
            dist.load_state_dict({"model": job.model}, tmp_path / "saved", random_state=True)
            assert torch.equal(job.model(torch.ones(9, 4)), expected)

        ranks(3, "shm").run(on_each_rank)

    def test_noise_for_a_local_batch_is_the_ranks_own(self, ranks):
        def on_each_rank():
            torch.manual_seed(0)
            (x,) = dist.shard_dataloader(DataLoader(torch.ones(4, 64), 4))
            return np.asarray(torch.randn_like(x)), np.asarray(nn.Dropout()(x)), torch.rand(())

        noise, masks, coins = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
        assert all_differ(noise)
        assert all_differ(masks)
        assert coins[0] == coins[1] == coins[2]

    @pytest.mark.thorough
    def test_compiled(self, ranks):
        def on_each_rank():
            torch.manual_seed(0)
            layers = nn.Sequential(nn.Linear(64, 64), nn.Dropout())
            model = torch.compile(dist.DataParallel(layers), backend="aot_eager")
            step = torch.compile(torch.optim.SGD(model.parameters(), 0.0).step, backend="eager")
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always", UserWarning)
                masks = [model(torch.ones(64)) for _ in range(2)]
                sum(masks).sum().backward()
                step()
            assert not [each.message for each in said if each.category is UserWarning]
            return [each.detach() for each in masks]

        assert all_differ([each for own in ranks(3, "shm").run(on_each_rank) for each in own])


SHARED = {
    "a coin for each layer": lambda self, x: torch.rand(len(self.layers)),
    "a vector of one number": lambda self, x: torch.rand(1),
    "an order of the channels": lambda self, x: torch.randperm(x.size(1)),
    "coins from an attribute": lambda self, x: torch.bernoulli(self.odds),
    "coins like the input": lambda self, x: x.new_empty(5).uniform_(),
    "a weight's noise": lambda self, x: torch.randn(6, 6),
    "noise for a part of a weight": lambda self, x: F.dropout(self.layers[0].weight.T[:5]),
    "choices by fixed odds": lambda self, x: torch.multinomial(self.odds, 9, replacement=True),
    "a distribution": lambda self, x: torch.distributions.Beta(self.odds, self.odds).sample(),
}
PER_SAMPLE = {
    "by len": lambda self, x: torch.rand(len(x)),
    "by shape": lambda self, x: torch.rand(x.shape[0], 1),
    "by a multiple": lambda self, x: torch.rand(7 * x.size(0)),
    "by a count": lambda self, x: torch.rand(int(x.isfinite().sum())),
    "by a list": lambda self, x: torch.rand(x.sum(1).long().tolist()[0] + 1),
    "in a loop": lambda self, x: torch.stack([torch.rand(6) for _ in x]),
    "a number in a loop": lambda self, x: torch.stack([torch.rand(()) for _ in range(len(x))]),
    "by the batch size alone": lambda self, x: torch.rand(self.batch_size),
    "by a setting": lambda self, x: torch.rand(self.batch_size, 5),
    "like the input": lambda self, x: x.new_empty(len(x), 6).uniform_(),
    "on an expanded weight": lambda self, x: torch.rand_like(self.odds.expand(len(x), -1)),
    "on an activation": lambda self, x: torch.rand_like(self.layers[0].bias * x),
    "choices": lambda self, x: torch.multinomial(self.odds, 8 * len(x), replacement=True),
}


def drawn(draw, size, wrap=dist.DataParallel, calls=2, **options):
    torch.manual_seed(0)
    model = wrap(Drawing(draw, size, **options))
    return [model(torch.ones(size, 6))[1:] for _ in range(calls)]


def unwrapped(model):
    return model


# The sizes are also those of a coin, of the list of layers, and of a weight.
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_draw_that_does_not_depend_on_the_batch_is_that_of_one_process(ranks, size):
    for name, draw in SHARED.items():
        expected = drawn(draw, 3 * size, unwrapped)
        assert_close(ranks(3, "shm").run(drawn, draw, size), [expected] * 3, msg=name)


@pytest.mark.parametrize("size", [1, 2, 6])
def test_a_draw_that_depends_on_the_batch_is_each_ranks_own(ranks, size):
    for name, draw in PER_SAMPLE.items():
        found = ranks(3, "shm").run(drawn, draw, size)
        assert all_differ([each for own in found for each, _ in own]), name


def test_a_draw_that_begins_late_is_shared_at_once(ranks):
    options = {"draw": lambda self, x: None, "size": 3, "calls": 9, "first_call": 8}
    assert_close(ranks(3, "shm").run(drawn, **options), [drawn(wrap=unwrapped, **options)] * 3)


@pytest.mark.thorough
@pytest.mark.parametrize("outside", [False, True], ids=["inside the wrapper", "around it"])
def test_compiled_code_local_batches_draws_for_the_batch(ranks, outside):
    def wrap(model):
        torch.compiler.reset()
        if outside:
            return torch.compile(dist.DataParallel(model), backend="aot_eager")
        return dist.DataParallel(torch.compile(model, backend="aot_eager"))

    for call in zip(*ranks(3, "shm").run(drawn, five_draws, 5, wrap), strict=True):
        by_draw = list(zip(*(draws for draws, _ in call), strict=True))
        assert all(torch.equal(x, each[0]) for each in by_draw[:3] for x in each)
        assert all(map(all_differ, by_draw[3:]))


@pytest.mark.thorough
def test_a_full_graph_may_hold_only_per_sample_draws(ranks):
    def wrap(model):
        torch.compiler.reset()
        return dist.DataParallel(torch.compile(model, backend="aot_eager", fullgraph=True))

    def on_each_rank():
        with pytest.raises(RuntimeError, match="Make the draw outside the compiled code"):
            drawn(five_draws, 5, wrap)
        return drawn(drop_path, 5, wrap)[0][0]

    assert all_differ(ranks(3, "shm").run(on_each_rank))
