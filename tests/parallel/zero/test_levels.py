"""Every ZeRO level against one process: gradients, clipped norm and weights."""

import copy
import functools
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import oarlock.distributed as dist
from oarlock.distributed import unshard_dtensor as whole

close = functools.partial(assert_close, rtol=1e-7, atol=1e-9)
adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4, fused=True)


@pytest.fixture(params=["os", "os_g", "p_g_os"])
def level(request):
    return request.param


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        normed = self.norm(x)
        return x + self.gain * self.attention(normed, normed, normed, need_weights=False)[0]


class Model(nn.Module):
    """Has tied weights, a frozen layer, an unused one, a scalar, and fewer rows than ranks."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.unused = nn.Linear(8, 8)
        self.gate = nn.Linear(8, 1)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, route=(0, 1, 2, 3), call=lambda block, x: block(x)):
        x = self.frozen(self.embed(tokens))
        for index in route:
            x = call(self.blocks[index], x)
        logits = self.head(x * self.gate(x).sigmoid())
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


class Pair:
    """A plain model and its sharded twin, each with an optimizer."""

    def __init__(self, level, make_model=Model, make_optimizer=adamw, **options):
        torch.manual_seed(0)
        self.reference = make_model().double()
        twin = copy.deepcopy(self.reference)
        self.plain_optimizer = make_optimizer(self.reference.parameters())
        self.model, self.optimizer, self.scaler = dist.group_sharded_parallel(
            twin, make_optimizer(twin.parameters()), level, **{"segment_size": 9} | options
        )

    def backward(self, counts, forward=lambda model, tokens: model(tokens)):
        tokens = torch.randint(11, (sum(counts), 5))
        (expected := forward(self.reference, tokens)).backward()
        own = tokens.split(counts)[dist.get_rank()]
        loss = dist.weighted_mean(forward(self.model, own) if len(own) else 0.0, len(own))
        loss.backward()
        assert_close(loss.item(), expected.item(), rtol=1e-5, atol=1e-6)

    def check_gradients(self, close=close):
        pairs = zip(self.reference.named_parameters(), self.model.parameters(), strict=True)
        for (name, expected), ours in pairs:
            assert (ours.grad is None) == (expected.grad is None), name
            if expected.grad is not None:
                close(whole(ours.grad), expected.grad.to_dense())

    def step(self, close=close, set_to_none=True):
        self.check_gradients(close)
        norm = dist.clip_grad_norm_(self.model.parameters(), 0.5)
        close(norm, nn.utils.clip_grad_norm_(self.reference.parameters(), 0.5))
        assert type(norm) is torch.Tensor
        for optimizer in (self.optimizer, self.plain_optimizer):
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        self.check_weights(close)
        return norm.item()

    def check_weights(self, close=close):
        state = {name: whole(each) for name, each in self.model.state_dict().items()}
        close(state, self.reference.state_dict())


@pytest.mark.quick_with(backend="shm", counts=[3, 1, 2])
@pytest.mark.parametrize(
    ("backend", "counts"),
    [("shm", [3]), ("shm", [2, 2]), ("shm", [3, 1, 2]), ("shm", [2, 0, 1]), ("gloo", [2, 0, 1])],
    ids=str,
)
def test_training_with_accumulation_equals_one_process(ranks, backend, level, counts):
    def on_each_rank():
        pair, norms = Pair(level), []
        optimizers = (pair.optimizer, pair.plain_optimizer)
        schedules = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]
        for passes in (1, 3, 2):
            for _ in range(passes):
                pair.backward(counts)
            norms.append(pair.step(set_to_none=passes > 1))
            for schedule in schedules:
                schedule.step()
        return norms

    first, *others = ranks(len(counts), backend).run(on_each_rank)
    assert all(other == first for other in others)


def test_ranks_may_take_different_paths(ranks, backend, level):
    def on_each_rank():
        pair = Pair(level, buffer_max_size=300)
        first, second = [[0, 1, 2], [2, 1, 0], []], [[3, 3], [0], [1, 3]]
        # On Gloo, each step prefetches by the last one's routes.
        for routes in (first, first, second, first[::-1], [[0, 1, 0, 2, 0]] * 3, second):
            tokens = torch.randint(11, (3, 1, 5))
            (sum(map(pair.reference, tokens, routes)) / 3).backward()
            pair.model(tokens[dist.get_rank()], routes[dist.get_rank()]).backward()
            pair.step()

    ranks(3, backend).run(on_each_rank)


@pytest.mark.quick_with(reentrant=False)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_and_a_penalty_on_the_weights(ranks, level, reentrant):
    def forward(model, tokens):
        def call(block, x):
            return checkpoint(
                lambda x: block(x) @ block.attention.out_proj.weight, x, use_reentrant=reentrant
            )

        penalty = sum(each.square().sum() for each in model.blocks.parameters())
        return model(tokens, (0, 1, 0, 2), call) + penalty / 100

    def on_each_rank():
        pair = Pair(level)
        for _ in range(2):
            pair.backward([1, 1, 1], forward)
            pair.step()

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.quick_with(architecture="llama")
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_hugging_face_models(ranks, level, hugging_face, architecture):
    def on_each_rank():
        # These compute their loss in float32, and SGD does not magnify its rounding as Adam would.
        near = functools.partial(assert_close, rtol=1e-4, atol=1e-6)
        sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
        pair = Pair(level, lambda: hugging_face(architecture), sgd)
        for counts in ([2, 1, 2], [1, 0, 2]):
            for _ in range(2):
                pair.backward(counts, lambda model, tokens: model(tokens, labels=tokens).loss)
            pair.step(near)
        prompt = torch.tensor([[3, 4]])
        samples = (each.generate(prompt, max_new_tokens=3) for each in (pair.model, pair.reference))
        assert_close(*samples)

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.quick_with(backend="shm", level="p_g_os")
def test_sharding_within_replicas(ranks, backend, level):
    def on_each_rank():
        rank = dist.get_rank()
        rows, columns = (
            [dist.new_group(each) for each in lines]
            for lines in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
        )
        pair = Pair(level, group=rows[rank // 2], dp_group=columns[rank % 2])
        for counts in ([1, 2, 1, 1], [0, 0, 2, 1]):
            pair.backward(counts)
            pair.backward(counts)
            pair.step()

    ranks(4, backend).run(on_each_rank)


@pytest.mark.quick_with(name="Adafactor")
@pytest.mark.parametrize("name", ["Adafactor", "LBFGS", "Adagrad", "NAdam"])
def test_other_optimizers_are_right(ranks, level, name):
    def on_each_rank():
        make = functools.partial(
            getattr(torch.optim, name), **{"max_iter": 3} if name == "LBFGS" else {}
        )
        with warnings.catch_warnings(record=True, action="always") as heard:
            pair = Pair(level, make_optimizer=make)
        assert bool(heard) == (name in ("Adafactor", "LBFGS"))

        def closure(model, optimizer, tokens, mean):
            optimizer.zero_grad()
            (loss := mean(model(tokens), len(tokens))).backward()
            return loss

        for tokens in torch.randint(11, (2, 4, 5)):
            own = tokens.tensor_split(3)[dist.get_rank()]
            pair.plain_optimizer.step(
                lambda t=tokens: closure(
                    pair.reference, pair.plain_optimizer, t, lambda loss, _: loss
                )
            )
            pair.optimizer.step(
                lambda t=own: closure(pair.model, pair.optimizer, t, dist.weighted_mean)
            )
            pair.check_weights(functools.partial(assert_close, rtol=1e-5, atol=1e-6))

    ranks(3, "shm").run(on_each_rank)


def test_each_level_local_batches_out_what_it_says(ranks, level):
    def on_each_rank():
        def held(tensors):
            return sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors)

        layers = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        pair = Pair(level, lambda: layers, segment_size=0)
        pair.model(torch.ones(6).double()).sum().backward()
        pair.optimizer.step()
        parameters = list(pair.model.parameters())
        state = [pair.optimizer.state[each]["exp_avg"] for each in parameters]
        return held(parameters), held(each.grad for each in parameters), held(state)

    expected = {"os": (84, 84, 28), "os_g": (84, 28, 28), "p_g_os": (28, 28, 28)}[level]
    assert ranks(3, "shm").run(on_each_rank) == [expected] * 3


def test_gathered_weights_do_not_outlive_their_use(ranks):
    def on_each_rank():
        pair, gathered, alive = Pair("p_g_os"), [], []

        def watch(block, x):
            gathered.append(weakref.ref(block.attention.in_proj_weight.untyped_storage()))
            alive.append(sum(each() is not None for each in gathered))
            return block(x)

        loss = pair.model(torch.ones(1, 5).long(), call=watch)
        alive.append(sum(each() is not None for each in gathered))
        loss.backward()
        return alive

    assert ranks(2, "shm").run(on_each_rank) == [[1, 2, 2, 2, 0]] * 2


@pytest.mark.thorough
def test_state_moves_between_levels_and_from_a_plain_model(ranks, level):
    def on_each_rank():
        first = Pair("p_g_os")
        first.backward([1, 2])
        first.step()
        for source in ((first.model, first.optimizer), (first.reference, first.plain_optimizer)):
            second = Pair(level)
            assert second.optimizer.state_dict()["state"] == {}
            second.reference.load_state_dict(first.reference.state_dict())
            second.plain_optimizer.load_state_dict(
                copy.deepcopy(first.plain_optimizer.state_dict())
            )
            second.model.load_state_dict(source[0].state_dict())
            second.optimizer.load_state_dict(copy.deepcopy(source[1].state_dict()))
            second.backward([2, 1])
            second.step()
        close(
            second.model.get_all_parameters(convert2cpu=True), list(second.reference.parameters())
        )

    ranks(2, "shm").run(on_each_rank)


def test_a_scaler_skips_the_step_on_every_rank_or_on_none(ranks, level):
    def on_each_rank():
        pair = Pair(level, scaler=torch.amp.GradScaler("cpu", init_scale=8), offload=True)
        tokens = torch.randint(11, (2, 1, 5))
        for overflows in (True, False):
            pair.optimizer.zero_grad()
            pair.scaler.scale(pair.model(tokens[dist.get_rank()])).backward()
            if overflows and dist.get_rank() == 1:
                gradient = pair.model.embed.weight.grad
                (gradient if level == "os" else gradient.to_local())[-1] = torch.inf
            pair.scaler.step(pair.optimizer)
            pair.scaler.update()
        pair.reference(tokens[:, 0]).backward()
        pair.check_gradients()
        pair.plain_optimizer.step()
        pair.check_weights()
        return pair.scaler.get_scale()

    assert ranks(2, "shm").run(on_each_rank) == [4, 4]


def test_convolutions_recurrence_and_large_sparse_tables(ranks, level):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9001, 8, sparse=True)
            self.convolution = nn.Conv2d(2, 5, 2).to(memory_format=torch.channels_last)
            self.recurrence = nn.LSTM(3, 2, batch_first=True)

        def forward(self, tokens):
            images = self.table(tokens).unflatten(-1, (2, 4)).transpose(1, 2)
            return self.recurrence(self.convolution(images).flatten(1, 2))[0].square().mean()

    def on_each_rank():
        pair = Pair(level, Mixed)
        pair.reference.table.sparse = False
        for _ in range(2):
            pair.backward([1, 2, 1])
            pair.step(lambda a, b: close(a.to_dense() if isinstance(a, torch.Tensor) else a, b))

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize("sync_buffers", [True, False])
def test_excluded_layers_and_buffers(ranks, sync_buffers):
    def on_each_rank():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 1))
        model[1].running_mean.fill_(dist.get_rank())
        options = {"segment_size": 4, "exclude_layer": ["BatchNorm1d", id(model[2])]}
        dist.group_sharded_parallel(
            model, adamw(model.parameters()), "p_g_os", sync_buffers=sync_buffers, **options
        )
        sharded = [name for name, each in model.named_parameters() if isinstance(each, DTensor)]
        assert sharded == ["0.weight", "0.bias", "3.weight"]
        return model[1].running_mean[0].item()

    assert ranks(2, "shm").run(on_each_rank) == [0, 0 if sync_buffers else 1]


def test_bad_arguments_are_explained(ranks):
    def on_each_rank():
        model = Model()
        for level, optimizer, options, words in (
            ("os_p", adamw(model.parameters()), {}, "Unknown level"),
            ("os", adamw(Model().parameters()), {}, "not the model's"),
            ("p_g_os", adamw(model.parameters()), {"exclude_layer": ["Blok"]}, "mean 'Block'"),
            ("os", adamw(model.parameters()), {"dp_group": dist.get_group()}, "separate groups"),
        ):
            with pytest.raises(ValueError, match=words):
                dist.group_sharded_parallel(model, optimizer, level, **options)

        pair, tokens = Pair("p_g_os"), torch.ones(1, 5).long()
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            pair.model(tokens, call=lambda block, x: block(x).exp().add_(1)).backward()
        pair.optimizer.zero_grad()
        pair.backward([1, 1])
        pair.step()

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("write", ["in place", "through data", "by assigning data"])
def test_a_forward_may_write_to_its_weights(ranks, level, write):
    class Clamped(nn.Embedding):
        def forward(self, tokens):
            if write == "by assigning data":
                self.weight.data = self.weight.data.clamp(-0.5, 0.5)
            else:
                with torch.no_grad():
                    (self.weight if write == "in place" else self.weight.data).clamp_(-0.5, 0.5)
            return (super().forward(tokens) @ self.weight.T).square().mean()

    def on_each_rank():
        pair = Pair(level, lambda: Clamped(11, 3))
        for _ in range(2):
            pair.backward([1, 1, 2])
            pair.step()

    ranks(3, "shm").run(on_each_rank)


def test_gradient_hooks_and_later_groups(ranks, level):
    def on_each_rank():
        model = nn.Linear(3, 3)
        model.weight.register_hook(torch.zeros_like)
        model, optimizer, _ = dist.group_sharded_parallel(
            model, adamw([model.weight]), level, segment_size=0
        )
        optimizer.add_param_group({"params": [model.bias]})
        with pytest.raises(ValueError, match="Only parameters of the sharded model"):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
        model(torch.ones(3)).sum().backward()
        return [whole(each.grad).sum().item() for each in model.parameters()]

    assert ranks(2, "shm").run(on_each_rank) == [[0, 3]] * 2
