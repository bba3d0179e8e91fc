"""What the training loop draws for its samples is each rank's own, wherever they come from."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import oarlock.distributed as dist
from oarlock.base.errors import UsageError

DATA = torch.arange(36 * 5.0).view(36, 5) / 100
ALPHAS = torch.linspace(0.9, 0.1, 1000)


class Denoiser(nn.Linear):
    def forward(self, x, times):
        return super().forward(x) + times[:, None] / 1000


def sharded():
    return dist.shard_dataloader(DataLoader(DATA, 7))


def from_a_thread():
    batches = iter(sharded())
    with ThreadPoolExecutor(1) as thread:
        while (batch := thread.submit(next, batches, None).result()) is not None:
            yield batch


BATCHES = {
    "loaded": sharded,
    "stored": lambda: list(sharded()),
    "from a thread": from_a_thread,
    "sampled": lambda: DataLoader(DATA, 2, sampler=DistributedSampler(DATA)),
    "sliced": lambda: (each[dist.get_rank() :: 3] for each in DATA.split(6)),
}


def diffusion(batches):
    torch.manual_seed(0)
    model, found = dist.DataParallel(Denoiser(5, 5)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in batches():
        times, noise = torch.randint(1000, (len(x),)), torch.randn(x.shape)
        more, coin, shift = torch.randn_like(x), torch.rand(()), torch.rand(5)
        noisy = ALPHAS[times][:, None] * x + noise
        noisy += more + shift
        prediction = model(noisy, times)
        assert_close(noisy, ALPHAS[times][:, None] * x + noise + more + shift)
        target = noise + (late := torch.rand_like(prediction))
        dist.weighted_mean(F.mse_loss(prediction, target), len(x)).backward()
        optimizer.step()
        own = [each[0].tolist() for each in (times, noise, more, late)] if len(x) else None
        found.append((own, [coin.item(), shift.tolist()]))
    return found[:5]


@pytest.mark.parametrize("batches", BATCHES)
def test_a_diffusion_loop(ranks, batches):
    for step in zip(*ranks(3, "shm").run(diffusion, BATCHES[batches]), strict=True):
        own, shared = zip(*step, strict=True)
        assert all(len(set(map(str, each))) == 3 for each in zip(*own, strict=True))
        assert shared[0] == shared[1] == shared[2]


def test_a_generators_noise_and_an_augmentation(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        generator, critic = (dist.DataParallel(nn.Linear(5, 5)) for _ in range(2))
        found = []
        for whole in DATA.split(6):
            real = whole[dist.get_rank() :: 3].clone()
            scales = [torch.rand(()) for _ in real]
            fake = generator(noise := torch.randn(2, 5))
            mix = torch.rand(2, 1)
            critic(mix * real * scales[0] + (1 - mix) * fake).mean().backward()
            found += [noise[0, 0].item(), mix[0].item(), scales[0].item()]
        return found

    assert all(len(set(each)) == 3 for each in zip(*ranks(3, "shm").run(on_each_rank), strict=True))


def test_noise_from_nn_init_or_for_an_expanded_weight(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        model, found = dist.DataParallel(nn.Linear(5, 5)), []
        for x in dist.shard_dataloader(DataLoader(DATA, 6)):
            own = (
                nn.init.normal_(torch.empty_like(x)),
                torch.randn_like(model.bias.expand(len(x), 5)),
            )
            shared = torch.randn_like(model.bias.expand(4, 5))
            model(x + sum(own) + shared.sum(0)).mean().backward()
            found += [each[0, 0].item() for each in (*own, shared)]
        return found

    found = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert [len(set(each)) for each in found] == [3, 3, 1] * 6


def test_draws_for_the_global_batch_are_those_of_one_process(ranks):
    def train(is_sharded):
        torch.manual_seed(0)
        model = (dist.DataParallel if is_sharded else lambda x: x)(nn.Linear(5, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(5):
            x = (DATA + torch.randn_like(DATA))[torch.randperm(len(DATA))][:6]
            x = x + torch.randn(len(x), 1)
            loss = model(x[dist.get_rank() :: 3] if is_sharded else x).square().mean()
            (loss + model(torch.randn(7, 5)).mean()).backward()
            optimizer.step()
            model.weight.data.add_(torch.randn_like(model.weight.data), alpha=0.01)
        return model.state_dict(), torch.rand(())

    assert_close(ranks(3, "shm").run(train, True), [train(False)] * 3)


def test_a_draw_is_per_sample_only_if_all_its_rows_reach_the_model(ranks):
    def on_each_rank():
        model, rank = dist.DataParallel(nn.Linear(5, 5)), dist.get_rank()
        torch.manual_seed(0)
        # There are as many steps as a rank has samples, and then as many ranks.
        for x in (by_step := torch.randn(2, 6, 5)):
            model(x[rank::3]).mean().backward()
        model((by_rank := torch.randn(3, 3, 5))[rank]).mean().backward()
        x = DATA[rank::3]
        noise = torch.randn(len(x), 5)
        model(torch.stack([a + b for a, b in zip(x, noise, strict=True)])).mean().backward()
        return (by_step, by_rank), noise[0, 0].item()

    shared, own = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    torch.manual_seed(0)
    assert_close(shared, [(torch.randn(2, 6, 5), torch.randn(3, 3, 5))] * 3)
    assert len(set(own)) == 3


def test_a_draw_that_was_read_too_early_is_refused_unless_the_script_says_whose_it_is(ranks):
    def on_each_rank():
        model, x = dist.DataParallel(Denoiser(5, 5)), DATA[dist.get_rank() :: 3]
        torch.manual_seed(0)
        times = torch.randint(1000, (len(x),))
        times.tolist()
        with pytest.raises(UsageError, match=r"test_loop_draws.py:\d+ has one value for each"):
            model(x, times)
        with dist.rng_state("local_seed"):
            own = torch.randint(1000, (len(x),))
        with dist.rng_state("global_seed"):
            shared = torch.randint(1000, (len(x),))
        before = own.tolist(), shared.tolist()
        model(x, own + shared).mean().backward()
        assert before == (own.tolist(), shared.tolist())
        return before

    own, shared = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert len(set(map(str, own))) == 3
    assert shared[0] == shared[1] == shared[2]


def test_noise_that_begins_late(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        model = dist.DataParallel(nn.Linear(5, 5))
        for step in range(9):
            x = DATA[dist.get_rank() :: 3]
            noise = torch.randn_like(x) if step == 8 else 0
            model(x + noise).mean().backward()
        return noise[0, 0].item()

    assert len(set(ranks(3, "shm").run(on_each_rank))) == 3


def test_a_loop_that_draws_nothing_is_soon_left_alone(ranks):
    def on_each_rank():
        model = dist.DataParallel(nn.Sequential(nn.Linear(5, 5), nn.Dropout()))
        for _ in range(5):
            model(DATA).mean().backward()
        assert not torch.overrides.has_torch_function([DATA])

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_a_compiled_step(ranks):
    def on_each_rank():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = dist.DataParallel(nn.Linear(5, 5))

        @torch.compile(backend="aot_eager")
        def step(x):
            noisy = x + (noise := torch.randn_like(x))
            return model(noisy).mean(), noise, noisy

        found = []
        for x in BATCHES["sliced"]():
            loss, noise, noisy = step(x)
            loss.backward()
            assert_close(noisy, x + noise)
            found.append(noise[0, 0].item())
        return found

    assert all(len(set(each)) == 3 for each in zip(*ranks(3, "shm").run(on_each_rank), strict=True))


def test_noise_under_vmap_must_say_whom_it_is_for(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        model = dist.DataParallel(nn.Linear(5, 5))
        noise = torch.vmap(lambda _: torch.randn(5), randomness="different")
        x = next(iter(dist.shard_dataloader(DataLoader(DATA, 6))))
        with pytest.raises(UsageError, match=r"under vmap.*local_seed"):
            noise(x)
        with dist.rng_state("local_seed"):
            own = noise(x)
        model(x + own).mean().backward()
        return own[:, 0].tolist()

    assert len({x for each in ranks(3, "shm").run(on_each_rank) for x in each}) == 6
