"""What scripts do with parameters, under ZeRO and in one process."""

import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import oarlock
import oarlock.distributed as dist
from oarlock.distributed import unshard_dtensor as whole

close = functools.partial(assert_close, rtol=1e-7, atol=1e-9)
COUNTS = [3, 1, 2]


@pytest.fixture(params=["os", "os_g", "p_g_os"])
def level(request):
    return request.param


class Net(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.teacher = nn.Linear(5, 5).requires_grad_(False)
        self.kept, self.body = [self.layers[0].weight], body

    def forward(self, x):
        if self.body:
            x = self.body(self, x)
        for layer in self.layers:
            x = layer(x).tanh()
        return x - self.teacher(x)


def plain_loss(model, x):
    return model(x).square().mean()


def state_of(model):
    return {name: whole(each) for name, each in model.state_dict().items()}


def trained(
    level, body=None, loss=plain_loss, before=None, after=None, counts=COUNTS, small=6, make=None
):
    """The model and its losses. Without a level, those of one process."""
    torch.manual_seed(0)
    model, losses = (make() if make else Net(body)).double(), []
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.3, 0.5)
    if before:
        before(model)
    if level:
        model, optimizer, _ = dist.group_sharded_parallel(
            model, optimizer, level, segment_size=small
        )
    if after:
        after(model)
    for batches in torch.randn(2, 2, sum(counts), 5).double():
        for x in batches:
            x = x.split(counts)[dist.get_rank()] if level else x
            value = loss(model, x) if len(x) else 0.0
            (value := dist.weighted_mean(value, len(x)) if level else value).backward()
            losses.append(value.item())
        optimizer.step()
        optimizer.zero_grad()
    return model, losses


def assert_trains_alike(level, **options):
    (model, losses), (expected, expected_losses) = (trained(x, **options) for x in (level, None))
    close(losses, expected_losses)
    close(state_of(model), expected.state_dict())


@pytest.mark.parametrize("when", ["before", "after"])
def test_gradient_hooks_see_the_whole_batchs_gradient(ranks, level, when):
    def on_each_rank():
        seen = []

        def add_hooks(model):
            seen.append(notes := [])
            first, second = model.layers[:2]
            for each in first.parameters():
                each.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
                each.register_post_accumulate_grad_hook(lambda x: notes.append(whole(x.grad) + 0))
            second.bias.register_hook(torch.zeros_like).remove()
            if dist.get_rank() == 0:
                second.weight.register_hook(lambda gradient: notes.append(gradient.clone()))

        assert_trains_alike(level, **{when: add_hooks})
        ours, expected = (sorted(x.sum().item() for x in notes) for notes in seen)
        close(ours, expected)

    ranks(3, "shm").run(on_each_rank)


def by_lerp(model, x):
    with torch.no_grad():
        for own, other in zip(
            model.teacher.parameters(), model.layers[0].parameters(), strict=True
        ):
            own.lerp_(other, 0.5)
    return x


def by_assigning_data(model, x):
    x = model.teacher(x)
    for own, other in zip(model.teacher.parameters(), model.layers[0].parameters(), strict=True):
        own.data = own.data * 0.5 + other.data * 0.5
    return x


def by_foreach(model, x):
    weights = [each.weight for each in model.layers]
    with torch.no_grad():
        torch._foreach_mul_(weights, 0.9)
        torch._foreach_add_([model.teacher.weight], [model.kept[0]])
    return x


def by_loading(model, x):
    model.teacher.load_state_dict(model.layers[1].state_dict())
    return x


def through_a_view_kept_for_long(model, x):
    row = model.teacher.weight[4]
    for layer in model.layers:
        x = layer(x)
    row.mul_(0.5)
    return x


@pytest.mark.parametrize(
    "body", [by_lerp, by_assigning_data, by_foreach, by_loading, through_a_view_kept_for_long]
)
def test_forward_may_write_to_weights_though_a_rank_sits_out(ranks, body):
    ranks(3, "shm").run(assert_trains_alike, "p_g_os", body=body, counts=[2, 0, 1], small=0)


def test_writes_that_depend_on_a_ranks_samples_are_merged_or_refused(ranks):
    def from_samples(model, x):
        model.teacher.weight.data.add_(x.mean())
        return x

    def on_each_rank():
        torch.manual_seed(0)
        plain, ids = nn.Embedding(6, 4, max_norm=0.5), torch.tensor([[5, 2], [0, 2], [1, 1]])
        table = copy.deepcopy(plain)
        sgd = torch.optim.SGD(table.parameters())
        dist.group_sharded_parallel(table, sgd, "p_g_os", segment_size=0)
        table(ids[dist.get_rank()]), plain(ids)
        close(state_of(table), plain.state_dict())
        with pytest.raises(oarlock.OarlockError, match="have written different values"):
            trained("p_g_os", from_samples)

    ranks(3, "shm").run(on_each_rank)


def test_a_write_through_data_to_another_ranks_shard_is_kept(ranks):
    def on_each_rank():
        def mark(model, x):
            model.teacher.weight[4 - 2 * dist.get_rank()].data.fill_(dist.get_rank())
            return x

        model = Net(mark)
        sgd = torch.optim.SGD(model.parameters())
        dist.group_sharded_parallel(model, sgd, "p_g_os", segment_size=0)[0](torch.ones(5))
        return state_of(model)["teacher.weight"][::2, 0].tolist()

    assert ranks(3, "shm").run(on_each_rank) == [[2, 1, 0]] * 3


def with_squares(model, x):
    return plain_loss(model, x) + sum(each.square().sum() for each in model.parameters()) / 50


def with_norms(model, x):
    total = torch.stack([each.norm(1) for each in model.parameters()]).mean()
    total += plain_loss(model, x)
    return total


def with_an_anchor(model, x):
    weight, anchor = model.layers[1].weight, torch.eye(5).double()
    return plain_loss(model, x) + (weight @ weight.T - anchor).square().mean() + weight[1, 2]


def with_a_weight_outside_forward(model, x):
    with torch.no_grad():
        targets = x @ model.teacher.weight.t()
    outputs = F.linear(model(x), model.layers[2].weight) @ whole(model.layers[3].weight)
    return F.mse_loss(outputs, targets)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


def inside_forward(model, x):
    x = Product.apply(x @ model.kept[0], next(model.parameters()))
    return x + sum(each.square().mean() for each in model.parameters())


@pytest.mark.quick_with(level="p_g_os")
@pytest.mark.parametrize(
    "usage",
    [
        *({"loss": x} for x in (with_squares, with_norms, with_an_anchor)),
        *({"loss": with_a_weight_outside_forward}, {"body": inside_forward}),
    ],
    ids=lambda usage: next(iter(usage.values())).__name__,
)
def test_weights_may_be_used_anywhere(ranks, level, usage):
    ranks(3, "shm").run(assert_trains_alike, level, **usage)


@pytest.mark.quick_with(level="p_g_os")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_the_whole_model(ranks, level, reentrant):
    def loss(model, x):
        def twice(x):
            calls.append(None)
            return model(model(x).sin()).exp()

        x = x.clone().requires_grad_()
        return checkpoint(twice, x, use_reentrant=reentrant).mean()

    def on_each_rank():
        assert_trains_alike(level, loss=loss)
        assert len(calls) == 16

    calls = []
    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("level", "what"),
    [("os_g", "the wrapper"), *(("p_g_os", x) for x in ("the model", "its layers", "the wrapper"))],
)
def test_torch_compile(ranks, level, what):
    def on_each_rank():
        def layers():
            return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 2))

        def compiled(model):
            for each in model if what == "its layers" else [model]:
                each.compile(backend="aot_eager")

        torch.compiler.reset()
        when = "after" if what == "the wrapper" else "before"
        assert_trains_alike(level, make=layers, **{when: compiled})

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_compiled_code_may_reach_weights_by_any_way(ranks):
    def compiled(model):
        torch.compiler.reset()
        model.compile(backend="aot_eager")

    def body(model, x):
        return by_lerp(model, x) @ model.kept[0] @ next(model.parameters())

    ranks(3, "shm").run(assert_trains_alike, "p_g_os", body=body, before=compiled)


def test_optimizers_of_the_scripts_own_may_step_in_backward(ranks, level):
    def add_optimizers(model):
        optimizers = {each: torch.optim.Adam([each]) for each in model.layers[0].parameters()}
        for each in optimizers:
            each.register_post_accumulate_grad_hook(lambda x: optimizers[x].step())

    ranks(3, "shm").run(assert_trains_alike, level, after=add_optimizers)


def test_copies_and_averages(ranks, level):
    def on_each_rank():
        def results(level):
            model, _ = trained(level)
            x = torch.arange(30.0).double().view(6, 5).cos()
            averages = (
                AveragedModel(model),
                AveragedModel(model, None, None, get_ema_multi_avg_fn(0.5)),
            )
            twin, part = copy.deepcopy(model), copy.deepcopy(model.layers[1])
            for _ in range(2):
                for each in averages:
                    each.update_parameters(model)
                for each in model.to("cpu").parameters():
                    each.data.mul_(2)
            plain_loss(twin, x.chunk(3)[dist.get_rank()] if level else x).backward()
            torch.optim.Adam(twin.parameters()).step()
            assert all(each.grad is None for each in model.parameters())
            mine = x.chunk(3)[dist.get_rank()]
            return [each(mine) for each in (model, twin, part, *averages)]

        close(results(level), results(None))

    ranks(3, "shm").run(on_each_rank)


def test_what_one_rank_saves_is_whole_or_refused(ranks, level):
    def on_each_rank():
        (model, _), (expected, _) = trained(level), trained(None)
        gathered = model.gather_model()
        if dist.get_rank():
            return
        x = torch.ones(5).double()
        close(gathered(x), expected(x))
        assert gathered.kept[0] is gathered.layers[0].weight
        assert not any(each._forward_hooks for each in gathered.modules())
        if level == "p_g_os":
            for whatever in (model.teacher, model.state_dict()):
                with pytest.raises(oarlock.OarlockError, match="gather_model"):
                    torch.save(whatever, io.BytesIO())
        torch.save((gathered if level == "p_g_os" else model).state_dict(), file := io.BytesIO())
        close(torch.load(io.BytesIO(file.getvalue())), expected.state_dict())

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_generate_and_save_pretrained(ranks, level, hugging_face, tmp_path):
    def on_each_rank():
        torch.manual_seed(0)
        plain, rank = hugging_face("llama").eval(), dist.get_rank()
        model = copy.deepcopy(plain)
        sgd = torch.optim.SGD(model.parameters())
        model, *_ = dist.group_sharded_parallel(model, sgd, level, segment_size=0)
        prompt, settings = torch.tensor([[3, 4 + rank]]), {"max_new_tokens": 2 + rank}
        assert_close(model.generate(prompt, **settings), plain.generate(prompt, **settings))
        dist.barrier()
        if level == "p_g_os":
            if rank == 0:
                with pytest.raises(oarlock.OarlockError, match="gather_model"):
                    model.save_pretrained(tmp_path / "refused")
            model = model.gather_model()
        if rank == 0:
            model.save_pretrained(tmp_path)
            assert_close(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())

    ranks(3, "shm").run(on_each_rank)


def test_a_view_of_a_weight_that_forward_has_kept_follows_its_updates(ranks):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.view = nn.Linear(5, 7), None

        def forward(self, x):
            if self.view is None:
                self.view = self.layer.weight.detach().t()
            return (x @ self.view) * self.layer(x)

    def losses(is_sharded):
        model = Cached()
        optimizer, found = torch.optim.SGD(model.parameters(), 0.05), []
        if is_sharded:
            model, optimizer, _ = dist.group_sharded_parallel(
                model, optimizer, "p_g_os", segment_size=0
            )
        for _ in range(3):
            (loss := model(torch.ones(2, 5)).mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    torch.testing.assert_close(
        ranks(3, "shm").run(losses, True), [losses(False)] * 3, rtol=1e-5, atol=1e-6
    )
