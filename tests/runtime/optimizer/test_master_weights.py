"""A model that is stored in 16 bits is updated through float32 master weights."""

import copy

import pytest
import torch
from optimizer_setups import Lookahead, Sam
from torch import nn
from torch.testing import assert_close
from twins import ZERO

import oarlock.distributed as dist
from oarlock.parallel.update.optimizers import with_inner
from oarlock.tensor.gather import on_every_rank

PLANS = {
    "plain": {},
    "zero 1": ZERO[1],
    "zero 3": ZERO[3],
    "eager": ZERO[3] | {"full_graph": False},
    "stages": {"pipeline": True},
    "merged": ZERO[1] | {"gradient_merge": {"enable": True, "k_steps": 2}},
}
OPTIMIZERS = {
    "adam": lambda x: torch.optim.AdamW(x.parameters(), lr=1e-4),
    "sgd": lambda x: torch.optim.SGD(x.parameters(), lr=1e-4, momentum=0.5),
    "adagrad": lambda x: torch.optim.Adagrad(x.parameters(), lr=1e-4),
    "adafactor": lambda x: torch.optim.Adafactor(x.parameters(), lr=1e-4),
    "lookahead": Lookahead,
    "sam": lambda x: Sam(x.parameters()),
}


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.rand(7, 5))

    def forward(self, x):
        return x * self.weight.sum(0)


class Scales(nn.Module):
    """With whole numbers for a batch, its gradients are exact in any dtype."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Scale(), Scale()])

    def forward(self, x):
        return sum(each(x).float() for each in self.layers)


BATCH = torch.arange(30.0).view(6, 5) % 4 + 1


def started(dtype=torch.bfloat16, kind="adam", **settings):
    torch.manual_seed(0)
    model = Scales().to(dtype)
    reference, optimizer = copy.deepcopy(model).float(), OPTIMIZERS[kind](model)
    step = dist.to_static(model, None, torch.sum, optimizer, dist.Strategy(settings))
    return model, optimizer, step, reference


def train(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        (loss := model(BATCH).sum()).backward()
        return loss

    for _ in range(steps):
        closure()
        optimizer.step(*[closure] * isinstance(optimizer, Sam))


def whole_state(step):
    return {key: on_every_rank(each).clone() for key, each in step.state_dict().items()}


def assert_follows(step, optimizer, model, reference):
    state = with_inner(optimizer)[-1].state
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    for (own, expected), stored in zip(pairs, step.gather_model().parameters(), strict=True):
        assert_close(master := on_every_rank(state[own]["master_weight"]), expected.detach())
        assert torch.equal(stored, master.to(stored.dtype))


@pytest.mark.quick_with(dtype=torch.bfloat16)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("plan", PLANS)
def test_small_updates_add_up_and_writes_take_effect(ranks, plan, dtype):
    def on_each_rank():
        model, optimizer, step, reference = started(dtype, **PLANS[plan])
        theirs = OPTIMIZERS["adam"](reference)
        for _ in range(2):
            for _ in range(4 * (1 + (plan == "merged"))):
                step(BATCH.to(dtype))
            train(reference, theirs, 4)
            assert_follows(step, optimizer, model, reference)
            for each in model.parameters():  # as when averaged weights are swapped in and out
                kept = each.data.clone()
                each.data.zero_()
                each.data.copy_(kept)
            for each in (model, reference):
                each.layers[0].weight.data[1:3] = 0.5

    ranks(2 if plan == "stages" else 3, "shm").run(on_each_rank)


@pytest.mark.quick_with(kind="adafactor")
@pytest.mark.parametrize("kind", ["sgd", "adagrad", "adafactor", "lookahead", "sam", "hooked"])
def test_any_optimizer_steps_on_them(ranks, kind):
    def on_each_rank():
        name = "adam" if kind == "hooked" else kind
        model, optimizer, step, reference = started(kind=name, **ZERO[3])
        theirs, seen = OPTIMIZERS[name](reference), set()
        if kind == "hooked":
            optimizer.register_step_pre_hook(lambda *_: seen.add(model.layers[0].weight.grad.dtype))
        for _ in range(5):
            step(BATCH.bfloat16())
        train(reference, theirs, 5)
        assert_follows(step, optimizer, model, reference)
        assert seen == ({torch.bfloat16} if kind == "hooked" else set())

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.quick_with(way="step")
@pytest.mark.parametrize("way", ["step", "parts", "flat"])
def test_a_checkpoint_resumes_exactly_on_other_ranks_and_one_without_them_loads(
    ranks, tmp_path, way
):
    def state_of(model, optimizer, step):
        parts = {"step": {"step": step}, "parts": {"model": model, "optimizer": optimizer}}
        return parts.get(way) or step.state_dict()

    def save(folder, **settings):
        *parts, _ = started(**ZERO[1], **settings)
        for _ in range(3):
            parts[2](BATCH.bfloat16())
        dist.save_state_dict(state_of(*parts), tmp_path / folder)
        parts[2](BATCH.bfloat16())
        return whole_state(parts[2])

    def resume(folder, **settings):
        *parts, _ = started(**ZERO[3], **settings)
        dist.load_state_dict(state := state_of(*parts), tmp_path / folder)
        if way == "flat":
            parts[2].set_state_dict(state)
        parts[2](BATCH.bfloat16())
        return whole_state(parts[2])

    exact, old = ranks(2, "shm").run(lambda: (save("new"), save("old", master_weights=False)))[0]
    resumed, upgraded, without = ranks(3, "shm").run(
        lambda: (resume("new"), resume("old"), way == "flat" or resume("new", master_weights=False))
    )[0]
    assert_close(resumed, exact, rtol=0, atol=0)
    assert upgraded.keys() == exact.keys() > old.keys()
    for each in (upgraded, without)[: 1 + (way != "flat")]:
        assert_close({key: each[key] for key in old}, old, rtol=0.02, atol=0, check_dtype=False)


def test_the_plan_counts_them_and_merged_gradients_are_summed_in_float32(ranks):
    def on_each_rank():
        merge = {"enable": True, "k_steps": 3, "avg": False}
        model, optimizer, step, _ = started(kind="sgd", gradient_merge=merge)
        for value in (256, 1, 2):
            step(torch.full((1, 5), value, dtype=torch.bfloat16))
        assert step.plan.memory["optimizer"] == 70 * 8
        return optimizer.state[model.layers[0].weight]["momentum_buffer"].unique().tolist()

    assert ranks(2, "shm").run(on_each_rank) == [[259.0]] * 2


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.parametrize(("reduce_dtype", "total"), [("float32", 257), ("bfloat16", 256)])
def test_ranks_sum_gradients_in_the_reduce_dtype(ranks, reduce_dtype, total, full_graph):
    def on_each_rank():
        totals = set()
        for dtype in (torch.float32, torch.bfloat16):
            model = nn.Linear(2, 2, bias=False, dtype=dtype)
            nn.init.ones_(model.weight)
            optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
            settings = ZERO[3] | {"reduce_dtype": reduce_dtype, "full_graph": full_graph}
            strategy = dist.Strategy(settings)
            step = dist.to_static(model, None, lambda y: y.abs().sum(), optimizer, strategy)
            with torch.autocast("cpu"):
                step(torch.tensor([[256.0, 256.0], [1.0, 1.0]]))
            gradient = on_every_rank(optimizer.state[model.weight]["momentum_buffer"])
            totals |= {(gradient.dtype, *gradient.unique().tolist())}
            gathered = {
                x.nbytes // x.count for x in step.plan.collectives if "gather" in x.collective
            }
            assert gathered == {2 * 2 * 2}
        return totals

    assert ranks(2, "shm").run(on_each_rank)[0] == {(torch.float32, total)}


def test_verify_allows_for_each_way_of_computing_in_16_bits(ranks):
    def on_each_rank():
        def tolerance(dtype=torch.float32, autocasts=False, **settings):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 5)).to(dtype)
            optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(7, 5).to(dtype)
            step = dist.to_static(model, None, nn.MSELoss(), optimizer, dist.Strategy(settings))
            with torch.autocast("cpu", enabled=autocasts):
                return step.verify(x, x).tolerance

        narrow = tolerance(torch.bfloat16, pipeline=True)
        assert narrow == tolerance(reduce_dtype="bfloat16", pipeline=True)
        assert narrow == tolerance(autocasts=True) > tolerance()

    ranks(2).run(on_each_rank)


def test_a_deep_copy_of_the_state_between_merged_steps_restores_them(ranks):
    def on_each_rank():
        model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(8)))  # Gradients share buckets.
        optimizer, strategy = OPTIMIZERS["adam"](model), dist.Strategy(PLANS["merged"])
        step = dist.to_static(model, None, torch.sum, optimizer, strategy)
        step(BATCH)
        saved = copy.deepcopy(step.state_dict())
        step(BATCH)
        expected = {key: on_every_rank(x).clone() for key, x in step.state_dict().items()}
        step.set_state_dict(saved)
        step(BATCH)
        assert_close({key: on_every_rank(x) for key, x in step.state_dict().items()}, expected)

    ranks(2).run(on_each_rank)


def test_a_step_without_them_loads_a_flat_state_that_has_them(ranks):
    def on_each_rank():
        (*_, saving, _), (*_, loading, _) = started(), started(torch.float32, **ZERO[3])
        saving(BATCH.bfloat16())
        loading.set_state_dict(saved := whole_state(saving))
        expected = {key: x for key, x in saved.items() if not key.endswith("master_weight")}
        assert len(expected) < len(saved)
        assert_close(whole_state(loading), expected, rtol=0, atol=0, check_dtype=False)

    ranks(2).run(on_each_rank)
