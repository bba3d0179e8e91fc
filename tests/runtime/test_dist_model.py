"""These tests cover `DistModel`'s calls, modes, settings and state."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import oarlock
import oarlock.distributed as dist

ZERO_3 = {"sharding": {"enable": True, "stage": 3}}
WAYS = pytest.mark.parametrize("graph", [True, False], ids=["graph", "eager"])


@pytest.mark.quick_with(stage=3)
@WAYS
@pytest.mark.parametrize("stage", [1, 3])
def test_schedulers_groups_merging_clipping_and_short_batches(ranks, graph, stage):
    def optimized(model):
        model[0].bias.requires_grad_(False)
        model[0].unused = nn.Parameter(torch.ones(3))
        groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2:].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
        return optimizer, torch.optim.lr_scheduler.OneCycleLR(
            optimizer, [0.02, 0.01], total_steps=9
        )

    def loss(outputs, labels):
        return F.cross_entropy(outputs, labels), {"right": (outputs.argmax(1) == labels).sum()}

    def on_each_rank():
        reference = zoo.build("mlp").model
        model = copy.deepcopy(reference)
        (plain, plain_schedule), (optimizer, schedule) = optimized(reference), optimized(model)
        settings = {"gradient_merge": {"enable": True, "k_steps": 2}, "clip_norm": 0.5}
        settings |= {"full_graph": graph, "sharding": {"enable": True, "stage": stage}}
        step = dist.to_static(model, None, loss, optimizer, dist.Strategy(settings))
        for pair in [(7, 7), (2, 4), (1, 7)]:
            for rows in pair:
                x, y = torch.randn(rows, 6), torch.randint(5, (rows,))
                expected = loss(reference(x), y)
                (expected[0] / 2).backward()
                assert_close(step(x, y.numpy()), expected)
            assert_close(step.grad_norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.5))
            for each in (plain.step, plain.zero_grad, plain_schedule.step, schedule.step):
                each()
        zoo.assert_same_state(step, reference, atol=1e-4)

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize("kind", ["Adagrad", "RMSprop", "NAdam", "Adafactor"])
def test_other_optimizers(ranks, kind):
    def on_each_rank():
        case = zoo.build("mlp")
        reference, make = copy.deepcopy(case.model), getattr(torch.optim, kind)
        plain, step = (
            make(reference.parameters()),
            case.step(make(case.model.parameters()), **ZERO_3),
        )
        for _ in range(3):
            plain.zero_grad()
            case.eager_loss(reference).backward()
            plain.step()
            case.run(step)
        zoo.assert_same_state(step, reference, atol=1e-3)

    ranks(2, "shm").run(on_each_rank)


@WAYS
def test_modes(ranks, graph):
    def on_each_rank():
        case = zoo.build("mlp")
        case.model.insert(2, nn.Dropout(0.5)).insert(0, frozen := nn.BatchNorm1d(6).eval())
        (x, y), step = case.args, case.step(full_graph=graph, return_numpy=True, **ZERO_3)
        step.eval()
        assert step(x, y) == step(x, y)
        step.train()
        assert (case.model.training, frozen.training) == (True, False)
        assert isinstance(step(x, y), np.ndarray)
        step.predict()
        assert_close(torch.from_numpy(step(x)), step.gather_model()(x))
        with pytest.raises(ValueError, match="model cannot take these arguments"):
            (step if graph else dist.to_static(nn.Linear(6, 1)))(x, y)
        with pytest.raises(RuntimeError, match="needs a loss"):
            dist.to_static(nn.Linear(6, 1)).train()

    ranks(2, "shm").run(on_each_rank)


@WAYS
def test_a_sharded_loader_and_ranks_that_disagree(ranks, graph):
    def on_each_rank():
        case = zoo.build("mlp", rows=23)
        reference, data = copy.deepcopy(case.model), TensorDataset(*case.args)
        plain, own = (
            DataLoader(data, 7, True, generator=torch.Generator().manual_seed(1)) for _ in "ab"
        )
        optimizer, step = (
            zoo.sgd(reference),
            case.step(loader=(own := dist.shard_dataloader(own)), full_graph=graph),
        )
        assert "data parallel" in str(step.plan)
        for (x, y), (rows, labels) in zip(plain, own, strict=True):
            assert len(rows.to_local()) <= 3
            optimizer.zero_grad()
            (expected := F.mse_loss(reference(x), y)).backward()
            optimizer.step()
            assert_close(step(rows, labels), expected)
        zoo.assert_same_state(step, reference)
        with pytest.raises(oarlock.CollectiveMismatchError, match="batch on ranks 1, 2 differs"):
            step(x + dist.get_rank(), y)

    ranks(3, "shm").run(on_each_rank)


def test_annotations_are_kept_and_completed(ranks):
    def on_each_rank():
        case, mesh = zoo.build("mlp", rows=6), dist.ProcessMesh([[0, 1], [3, 2]], ["dp", "tp"])

        def by_columns(name, layer, mesh):
            if name == "0":
                layer.weight = dist.shard_tensor(
                    layer.weight, mesh, [dist.Replicate(), dist.Shard(0)]
                )

        def annotated():
            dist.shard_layer(
                case.model, mesh, by_columns, lambda x, mesh: dist.shard_tensor(x[0], mesh, by_rows)
            )
            case.model[2].register_forward_hook(
                lambda *io: dist.reshard(io[2], mesh, [dist.Shard(0), dist.Partial()])
            )
            case.model[3].forward = dist.shard_op(torch.tanh, mesh, [["tp", "dp"]])
            return case.step()

        by_rows = [dist.Shard(0), dist.Replicate()]
        step = zoo.assert_trains_alike(case, annotated)
        assert step.state_dict()["0.weight"].placements == (dist.Replicate(), dist.Shard(0))
        assert "float32[3, 33] = alias" in str(step.dist_main_program())
        step.verify(*case.args)

    ranks(4, "shm").run(on_each_rank)


@pytest.mark.parametrize(
    ("dtype", "level"), [("bfloat16", "O1"), ("bfloat16", "o2"), ("float16", "o1")]
)
def test_mixed_precision(ranks, dtype, level):
    def on_each_rank():
        case, amp = zoo.build("mlp"), {"enable": True, "dtype": dtype, "level": level}
        reference = copy.deepcopy(case.model)
        step = case.step(amp=amp | {"init_loss_scaling": 2.0**24, "decr_ratio": 2.0**-14}, **ZERO_3)
        for _ in range(2 * (dtype == "float16")):
            case.run(step)
            zoo.assert_same_state(step, reference, atol=0, rtol=0)  # it overflowed
        step.verify(*case.args)
        case.run(step)
        case.eager_loss(reference).backward()
        zoo.sgd(reference).step()
        zoo.assert_same_state(step, reference, atol=1e-3)
        assert f"{dtype}[4, 66] = addmm" in str(step.dist_main_program()) or dist.get_rank()

    ranks(2, "shm").run(on_each_rank)


class Dropping(nn.Module):
    def __init__(self, rewinds):
        super().__init__()
        self.weight, self.rewinds = nn.Parameter(torch.ones(4, 64)), rewinds
        self.inner = nn.Dropout(0.5)

    def forward(self, x):
        if self.rewinds:
            return checkpoint(self.inner, x * self.weight, use_reentrant=False)
        return self.inner(x * self.weight)


@pytest.mark.parametrize("again", ["never", "recompute", "checkpoint"])
def test_dropout_differs_across_shards_and_agrees_across_replicas_and_with_backward(ranks, again):
    def on_each_rank():
        torch.manual_seed(dist.get_rank())
        model, mesh = Dropping(again == "checkpoint"), dist.ProcessMesh([[0, 1], [2, 3]])
        model.weight = dist.shard_tensor(model.weight, mesh, [dist.Shard(0), dist.Replicate()])
        strategy = dist.Strategy({"recompute": again == "recompute"})
        model.register_forward_hook(lambda *io: dist.reshard(io[2], mesh, model_layout))
        model_layout, optimizer = model.weight.placements, torch.optim.SGD(model.parameters(), lr=1)
        step = dist.to_static(model, None, lambda y: (y.sum(), {"y": y}), optimizer, strategy)
        first = step(torch.ones(4, 64))[1]["y"]
        assert_close(1 - step.gather_model().weight, first)
        return first, step(torch.ones(4, 64))[1]["y"] != 0

    (first, second), *others = ranks(4, "shm").run(on_each_rank)
    assert all(first.equal(each) for each, _ in others)
    assert not first[:2].equal(first[2:])
    assert not second.equal(first != 0)
    assert 90 < first.eq(2).sum() == first.ne(0).sum() < 166


def adam_step(name="mlp", seed=0, **settings):
    case = zoo.build(name)
    for each in case.model.parameters():
        each.data += seed
    return (
        case,
        case.step(optimizer := torch.optim.Adam(case.model.parameters()), **settings),
        optimizer,
    )


@pytest.mark.quick_with(form="step")
@pytest.mark.parametrize("form", ["step", "both", "parts", "flat"])
def test_state_moves_between_plans_and_into_the_plain_model(ranks, tmp_path, form):
    def state_of(case, step, optimizer):
        forms = {"step": {"model": step}, "both": {"model": step, "optimizer": optimizer}}
        forms["parts"] = {"model": case.model, "optimizer": optimizer}
        return step.state_dict() if form == "flat" else forms[form]

    def train(load, settings):
        case, step, _ = parts = adam_step(seed=load, **settings)
        if load:
            dist.load_state_dict(state := state_of(*parts), tmp_path)
            step.set_state_dict(state) if form == "flat" else None
        else:
            case.run(step)
            dist.save_state_dict(state_of(*parts), tmp_path)
        case.run(step)
        return step.gather_model().state_dict()

    unbroken = ranks(2, "shm").run(train, False, ZERO_3)[0]
    for settings in ({"sharding": True}, ZERO_3 | {"full_graph": False}):
        assert_close(ranks(3, "shm").run(train, True, settings)[0], unbroken)
    if form != "flat":
        case = zoo.build("mlp")
        optimizer = torch.optim.Adam(case.model.parameters())
        dist.load_state_dict({"model": case.model, "optimizer": optimizer}, tmp_path)
        case.eager_loss(case.model).backward()
        optimizer.step()
        assert_close(case.model.state_dict(), unbroken)


@WAYS
def test_resuming_with_dropout_is_bit_identical(ranks, tmp_path, graph):
    def train(folder, until):
        case = zoo.build("mlp")
        case.model.insert(2, nn.Dropout(0.5))
        step = case.step(torch.optim.Adam(case.model.parameters()), full_graph=graph, **ZERO_3)
        checkpointer = dist.Checkpointer(tmp_path / folder, step=step)
        for _ in range(checkpointer.resume(), until):
            case.run(step)
        checkpointer.save(until)
        return step.gather_model().state_dict()

    ranks(2, "shm").run(train, "broken", 2)
    resumed, unbroken = (ranks(2, "shm").run(train, each, 4) for each in ("broken", "unbroken"))
    assert_close(resumed, unbroken, rtol=0, atol=0)


def test_verify_changes_nothing_and_can_fail(ranks):
    class Fickle(nn.Linear):
        calls = None

        def forward(self, x):
            return super().forward(x) * next(Fickle.calls)

    def on_each_rank():
        case = zoo.build("convnet")
        case.model.append(nn.Dropout())
        step = case.step(**ZERO_3)
        case.run(step)
        before = copy.deepcopy(step.state_dict()), torch.get_rng_state()
        assert "agree with the unsharded step" in str(step.verify(*case.args))
        assert_close(
            *([*map(dist.unshard_dtensor, x.values())] for x in (step.state_dict(), before[0]))
        )
        assert torch.get_rng_state().equal(before[1])

        Fickle.calls, model = itertools.count(1), Fickle(2, 1)
        with pytest.raises(AssertionError, match="the gradient of weight is off"):
            dist.to_static(model, None, torch.sum, zoo.sgd(model)).verify(torch.ones(3, 2))

    ranks(2, "shm").run(on_each_rank)


def test_a_loss_with_parameters_and_a_model_with_state_of_its_own(ranks):
    class Remembering(nn.Linear):
        def forward(self, x):
            self.memory = 0.5 * self.memory + x.detach().mean(0)
            return super().forward(x - self.memory)

    def train(sharded):
        torch.manual_seed(0)
        model, temperature = Remembering(3, 2), nn.Parameter(torch.ones(()))
        model.memory, losses = torch.zeros(3), []
        optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
        loss = functools.partial(lambda t, y: (y * t).square().mean(), temperature)
        step = sharded and dist.to_static(model, None, loss, optimizer, dist.Strategy(ZERO_3))
        for x in torch.randn(3, 5, 3):
            losses.append(step(x) if sharded else loss(model(x)))
            if not sharded:
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
        return [each.detach() for each in (*losses, temperature, model.memory)]

    assert_close(ranks(2, "shm").run(train, True)[1], train(False))
