"""Models that were built without values are sharded and initialised on several ranks."""

import contextlib
import gc

import pytest
import torch
import zoo
from torch import nn
from torch.distributed.tensor import DTensor
from torch.profiler import profile
from torch.testing import assert_close

import oarlock
import oarlock.distributed as dist

ZERO_3 = {"sharding": {"enable": True, "stage": 3}}
PIPELINE = {"pipeline": {"enable": True}}


class Net(nn.Module):
    def __init__(self, width=8, depth=2):
        super().__init__()
        self.embed = nn.Embedding(11, width, padding_idx=0)
        self.blocks = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
        self.head = nn.Linear(width, 11)
        self.head.weight = self.embed.weight
        self.embed.weight.data[1:].normal_(std=0.02)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("shift", torch.randn(width), persistent=False)
        self.scale = torch.linspace(1, 2, width)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids) * self.scale + self.shift)).square().mean()


def by_to_static(model, **settings):
    strategy = dist.Strategy(ZERO_3 | settings)
    return dist.to_static(model, None, lambda loss: loss, adagrad(model), strategy)


def stepping(model, optimizer):
    def step(ids):
        model(ids).backward()
        optimizer.step()

    return step


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)


def by_zero(model, level="p_g_os"):
    sharded = dist.group_sharded_parallel(
        model, adagrad(model), level, sync_buffers=True, segment_size=9
    )
    return stepping(*sharded[:2])


def shard_by_rows(model):
    def by_rows(_, layer, mesh):
        if isinstance(layer, nn.Linear):
            layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(0)])

    return dist.shard_layer(model, dist.ProcessMesh(range(dist.get_world_size())), by_rows)


def by_shard_layer(model):
    optimizer = adagrad(model)
    return stepping(shard_by_rows(model), dist.shard_optimizer(optimizer))


WAYS = {
    "to_static": by_to_static,
    "eager": lambda model: by_to_static(model, full_graph=False),
    "p_g_os": by_zero,
    "os": lambda model: by_zero(model, "os"),
    "shard_layer": by_shard_layer,
    "DataParallel": lambda model: stepping(dist.DataParallel(model), adagrad(model)),
}


def whole_state(model):
    return {name: dist.unshard_dtensor(each) for name, each in model.state_dict().items()}


@pytest.mark.parametrize("way", WAYS)
def test_it_starts_and_trains_as_one_process_does_without_the_guard(ranks, way):
    def on_each_rank():
        torch.manual_seed(0)
        plain, ids = Net(), torch.arange(9)
        torch.manual_seed(0 if way == "DataParallel" else dist.get_rank())
        with oarlock.LazyGuard():
            model = Net()
        step = WAYS[way](model)
        assert_close(whole_state(model), plain.state_dict(), rtol=0, atol=0)
        step(ids), stepping(plain, adagrad(plain))(ids)
        assert_close(whole_state(model), plain.state_dict())

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize("way", ["to_static", "p_g_os", "shard_layer"])
def test_no_rank_holds_the_whole_model(ranks, way):
    def on_each_rank():
        torch.manual_seed(0)
        gc.collect()  # or the end of an earlier model would count
        with profile(profile_memory=True) as profiled:
            with oarlock.LazyGuard():
                model = Net(width=128, depth=24)
            if way == "shard_layer":
                shard_by_rows(model)
            elif way == "to_static":
                dist.to_static(model)
            else:
                sgd = torch.optim.SGD(model.parameters())
                dist.group_sharded_parallel(model, sgd, way, segment_size=0)
        events = profiled.profiler.kineto_results.events()
        changes = sorted((x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]")
        peak = torch.tensor([change for _, change in changes]).cumsum(0).max()
        assert 0.3 < peak / sum(each.nbytes for each in model.parameters()) < 0.62

    ranks(3, "shm").run(on_each_rank)


def test_a_constructor_may_shard_its_own_weights(ranks):
    def on_each_rank():
        def built(guard):
            torch.manual_seed(0)
            with guard:
                layer, mesh = nn.Linear(4, 5), dist.ProcessMesh([2, 0, 1])
                layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(0)])
                nn.init.normal_(layer.weight)
                layer.weight.data.mul_(torch.arange(4.0))
                return dist.shard_layer(layer, mesh)

        layer = built(oarlock.LazyGuard())
        assert all(isinstance(each, DTensor) for each in layer.parameters())
        assert_close(whole_state(layer), whole_state(built(contextlib.nullcontext())))
        with pytest.raises(oarlock.OarlockError, match="End its `with`"), oarlock.LazyGuard():
            dist.to_static(nn.Linear(2, 2))

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "settings"), [("lora", ZERO_3), ("mlp", PIPELINE)])
def test_adapters_and_stages(ranks, name, settings):
    def on_each_rank():
        plain = zoo.build(name, rows=6)
        with oarlock.LazyGuard():
            case = zoo.build(name, rows=6)
        case.args, case.kwargs = plain.args, plain.kwargs
        step = case.step(**settings)
        zoo.assert_same_state(step, plain.model, rtol=0, atol=0)
        assert_close(case.run(step), plain.eager_loss(plain.model))

    ranks(3, "shm").run(on_each_rank)


def test_a_checkpoint_loads_into_it(ranks, tmp_path):
    def on_each_rank():
        torch.manual_seed(0)
        dist.save_state_dict({"model": (saved := Net())}, tmp_path)
        with oarlock.LazyGuard():
            model = Net()
        dist.load_state_dict({"model": model}, tmp_path)
        assert_close(model.state_dict(), saved.state_dict())

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [ZERO_3, PIPELINE])
def test_a_model_on_the_meta_device_is_loaded_by_shards(ranks, tmp_path, settings):
    def on_each_rank():
        case = zoo.build("llama", rows=6)
        with torch.device("meta"):
            case.model = zoo.build("llama").model
        step = case.step(loader=[case.kwargs], **settings)
        dist.load_state_dict({"model": step}, tmp_path)
        assert zoo.is_sharded(step)
        return case.run(step)

    (case := zoo.build("llama", rows=6)).model.save_pretrained(tmp_path)
    assert_close(ranks(2, "shm").run(on_each_rank)[1], case.eager_loss(case.model))


class Shifted(nn.Linear):
    def __init__(self, fill, device="meta"):
        self.fill = None
        super().__init__(3, 3, device=device)
        self.register_buffer("shift", torch.empty(3, device=device), persistent=False)
        self.fill = fill
        self.reset_parameters()

    def reset_parameters(self):
        super().reset_parameters()
        if self.fill:
            self.fill(self.shift)

    def forward(self, x):
        return super().forward(x) + self.shift


def test_the_meta_device_invents_nothing(ranks):
    def on_each_rank():
        plain, x = Shifted(nn.init.ones_, "cpu"), torch.ones(4, 3)
        step = dist.to_static(model := Shifted(nn.init.ones_))
        assert dist.unshard_dtensor(model.weight).isnan().all()
        for use in (lambda: step(x), step.gather_model, step.state_dict):
            with pytest.raises(oarlock.OarlockError, match=r"for weight, bias: .*LazyGuard"):
                use()
        step.set_state_dict(plain.state_dict())
        assert_close(step(x), plain(x))

        for fill in (None, nn.init.normal_):
            (step := dist.to_static(Shifted(fill))).set_state_dict(plain.state_dict())
            with pytest.raises(oarlock.OarlockError, match=r"for shift: .*LazyGuard"):
                step(x)
        with pytest.raises(oarlock.OarlockError, match="LazyGuard"):
            by_zero(Shifted(None))

    ranks(2, "shm").run(on_each_rank)


def test_nor_what_a_checkpoint_lacks(ranks, tmp_path):
    def on_each_rank():
        dist.save_state_dict({"model": nn.Linear(3, 3, bias=False)}, tmp_path)
        step = dist.to_static(nn.Linear(3, 3, device="meta"))
        with pytest.warns(UserWarning, match="lacks"):
            dist.load_state_dict({"model": step}, tmp_path, strict=False)
        with pytest.raises(oarlock.OarlockError, match=r"for bias: .*LazyGuard"):
            step(torch.ones(2, 3))

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.thorough
@pytest.mark.parametrize("full_graph", [None, False])
def test_a_lazy_teacher_in_the_loss(ranks, full_graph):
    def on_each_rank():
        def first_loss(guard):
            torch.manual_seed(0)
            with guard:
                model, teacher = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)

            def loss(outputs, x):
                return (outputs - teacher(x) * teacher.bias.exp()).square().mean()

            strategy = dist.Strategy({"full_graph": full_graph})
            return dist.to_static(model, None, loss, adagrad(model), strategy)(x, x)

        x = torch.ones(4, 3)
        assert_close(first_loss(oarlock.LazyGuard()), first_loss(contextlib.nullcontext()))

    ranks(2, "shm").run(on_each_rank)
