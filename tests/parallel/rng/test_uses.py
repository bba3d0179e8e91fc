"""Where a draw's size could be the batch's or the model's, its use or its source decides."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import oarlock.distributed as dist
from oarlock.base.errors import UsageError

LAYERS, LENGTH, WIDTH = 2, 4, 6


class Model(nn.Module):
    def __init__(self, body, size):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.body, self.rows, self.masks = body, size, 2

    def forward(self, x):
        assert x.shape[0] == len(x)  # From here on, any size may have come from the batch.
        return self.body(self, x.clone()) + 0 * sum(each.sum() for each in self.parameters())


def opaque(number):
    return number


def layer_drop(self, x):
    for coin, layer in zip(torch.rand(opaque(LAYERS)), self.layers, strict=True):
        x = layer(x) if coin < 0.5 else x
    return x


def layer_drop_by_index(self, x):
    coins = torch.empty(len(self.layers)).uniform_()
    for index in range(LAYERS):
        x = self.layers[index](x) if coins[index] < 0.7 and torch.rand(1) < 0.7 else x
    return x


def time_masks(self, x):
    for _ in range(self.masks):
        x[:, torch.randint(LENGTH, (1,)).item()] *= 2
    return x


def teacher_forcing(self, x):
    return torch.stack([x[:, step] * torch.rand(()) for step in range(x.size(1))], 1)


def shuffled_in_time(self, x):
    _, length, _ = x.shape
    return (x * torch.arange(4.0)[:, None])[:, torch.randperm(length)]


def noisy_weights(self, x):
    layer = self.layers[0]
    for_weight, for_bias = torch.randn(opaque(WIDTH), WIDTH), torch.randn(WIDTH)
    return F.linear(x, layer.weight + 0.1 * for_weight, layer.bias + for_bias)


def noise_over_time(self, x):
    _, length, width = x.shape
    noise = torch.randn(length, width).mul_(2)
    noise[0] = 0
    return x + noise


def told_to_share(self, x):
    with dist.rng_state("global_seed"):
        return x * torch.rand(opaque(WIDTH)).sum()


def drop_path(self, x):
    shape = (x.shape[0],) + (1,) * (x.ndim - 1)
    return x * x.new_empty(shape).uniform_().div_(0.5)


def drop_path_in_a_checkpoint(self, x):
    return checkpoint(drop_path, self, self.layers[0](x), use_reentrant=False)


def by_a_setting(self, x):
    return x * (torch.rand(self.rows) + 1).view(-1, 1, 1)


def each_sample(self, x):
    return torch.stack([sample * torch.rand(()) for sample in x])


def each_index(self, x):
    for index in range(self.rows):
        scale = torch.rand(1).item()
        x[index] *= scale
    return x


def each_coin(self, x):
    count = x.size(0)
    scales = torch.rand(count)
    for index in range(count):
        x[index] *= float(scales[index])
    return x


def masked_autoencoder(self, x):
    count, length, width = x.shape
    noise = torch.rand(count, length)
    kept = noise.argsort(1)[:, :2, None].expand(-1, -1, width)
    return (x * noise[..., None]).gather(1, kept)


def told_not_to_share(self, x):
    with dist.rng_state("local_seed"):
        return x * torch.rand(())


SHARED = [
    *(layer_drop, layer_drop_by_index, time_masks, teacher_forcing, shuffled_in_time),
    *(noisy_weights, noise_over_time, told_to_share),
]
PER_SAMPLE = [
    *(drop_path, drop_path_in_a_checkpoint, by_a_setting, each_sample, each_index, each_coin),
    *(masked_autoencoder, told_not_to_share),
]
#: Each is also the size of a coin, of the list of layers, of a sequence, or of a weight.
SIZES = [(1, 1, 1), (2, 2, 2), (4, 4, 4), (6, 6, 6), (2, 1, 3)]


def first_samples(body, size, wrap=dist.DataParallel):
    """Return the first sample's result in three steps, and a number that the script then draws."""
    torch.manual_seed(0)
    model, found = wrap(Model(body, size)), []
    for _ in range(3):
        found.append(model(torch.ones(size, LENGTH, WIDTH))[0])
        found[-1].sum().backward()
    return torch.stack(found).detach(), torch.rand(())


def on_each_rank(bodies):
    rank = dist.get_rank()
    return {(x.__name__, n): first_samples(x, n[rank]) for x in bodies for n in SIZES}


def test_a_draw_that_all_samples_meet_is_that_of_one_process(ranks):
    expected = {x.__name__: first_samples(x, 9, lambda model: model) for x in SHARED}
    for found in ranks(3, "shm").run(on_each_rank, SHARED):
        assert_close(found, {key: expected[key[0]] for key in found})


def test_a_draw_with_a_value_for_each_sample_is_each_ranks_own(ranks):
    found = ranks(3, "shm").run(on_each_rank, PER_SAMPLE)
    for key in found[0]:
        results, coins = zip(*(each[key] for each in found), strict=True)
        assert len({step.sum().item() for each in results for step in each}) == 9, key
        assert coins[0] == coins[1] == coins[2], key


def bare_loop(self, x):
    return x * sum(torch.rand(()) for _ in range(self.rows))


def while_loop(self, x):
    index = 0
    while index < len(x):
        x[index] *= torch.rand(())
        index += 1
    return x


def listed_coins(self, x):
    return x * sum(torch.rand(opaque(LAYERS)).tolist())


def ragged_order(self, x):
    x = x[:, : 2 + dist.get_rank()]
    return x[:, torch.randperm(x.size(1))] * torch.rand(())


@pytest.mark.parametrize("body", [bare_loop, while_loop, listed_coins, ragged_order])
def test_a_draw_that_may_be_either_is_refused(ranks, body):
    def refused():
        with pytest.raises(UsageError, match=r"draw at .*test_uses.py:\d+ .*rng_state"):
            first_samples(body, 2)

    ranks(3, "shm").run(refused)


def test_a_shared_draw_that_begins_unseen_is_refused(ranks):
    def refused():
        model = dist.DataParallel(nn.Linear(2, 2))
        for _ in range(5):
            model(torch.ones(3, 2))
        model._layers.register_forward_hook(lambda _, x, y: y * torch.rand(()))
        model(torch.ones(3, 2))
        with pytest.raises(UsageError, match="began when the model was not watched"):
            model(torch.ones(3, 2))

    ranks(3, "shm").run(refused)
