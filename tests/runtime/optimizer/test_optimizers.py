"""Optimizers, their hooks, merged gradients and bad batches behave as in one process."""

import copy
import warnings

import pytest
import torch
import zoo
from optimizer_setups import SETUPS, Sam
from torch import nn, optim
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from twins import ZERO, Net, energy, tensor_parallel

import oarlock
import oarlock.distributed as dist
from oarlock.base.errors import UsageError

STAGES = {"pipeline": {"enable": True, "pp_degree": 3, "accumulate_steps": 2}}
MERGED = {"gradient_merge": {"enable": True, "k_steps": 3}}
PLANS = {"stage 1": ZERO[1], "stage 3": ZERO[3], "eager": ZERO[3] | {"full_graph": False}}
FRONTS = ["stage 1", "stage 3", "shard_layer", "os", "os_g", "p_g_os"]


def pair(build=Net):
    torch.manual_seed(0)
    plain = build().double()
    return copy.deepcopy(plain), plain


def batches(count):
    return torch.randn(count, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def step_of(model, optimizer, settings):
    return dist.to_static(model, None, energy, optimizer, dist.Strategy(settings))


def assert_same(model, plain):
    whole = {key: dist.unshard_dtensor(each) for key, each in model.state_dict().items()}
    assert_close(whole, plain.state_dict(), rtol=1e-6, atol=1e-6)


def by_hand(model, optimizer, x):
    def closure():
        optimizer.zero_grad()
        (loss := energy(model(x))).backward()
        return loss

    inner = getattr(optimizer, "_inner", optimizer)
    if not isinstance(inner, optim.LBFGS):
        closure()
    optimizer.step(*[closure] if isinstance(inner, Sam | optim.LBFGS) else [])


def sharded(model, make, front):
    """The optimizer, and a function that trains on a global batch."""
    if front in PLANS:
        return (optimizer := make(model)), step_of(model, optimizer, PLANS[front])
    if front == "shard_layer":
        tensor_parallel(model)
        optimizer = dist.shard_optimizer(make(model))
    else:
        with warnings.catch_warnings(action="ignore"):  # of what a whole step costs
            model, optimizer, _ = dist.group_sharded_parallel(
                model, make(model), front, segment_size=0
            )
    return optimizer, lambda x: by_hand(model, optimizer, x)


@pytest.mark.parametrize(
    "front",
    [
        x if x in ("stage 3", "os_g") else pytest.param(x, marks=pytest.mark.thorough)
        for x in FRONTS
    ],
)
@pytest.mark.parametrize("setup", SETUPS)
def test_an_optimizer_sees_what_it_would_in_one_process(ranks, front, setup):
    def on_each_rank():
        model, plain = pair()
        kept = model.first.weight
        (optimizer, train), theirs = sharded(model, SETUPS[setup], front), SETUPS[setup](plain)
        try:
            for x in batches(3):
                train(x)
                by_hand(plain, theirs, x)
                assert_same(model, plain)
                for mode in ("eval", "train") if setup == "schedule-free" else ():
                    for each in (optimizer, theirs):
                        getattr(each, mode)()
                    assert_same(model, plain)
        finally:
            for each in (model, plain) if setup == "global hook" else ():
                each.handle.remove()
        assert getattr(model, "calls", 3) == 3
        optimizer.load_state_dict(optimizer.state_dict())
        weight = model.first.weight if front == "shard_layer" else kept
        for name, expected in theirs.state[plain.first.weight].items():
            if isinstance(expected, torch.Tensor):
                own = dist.unshard_dtensor(optimizer.state[weight][name])
                assert_close(own, expected, rtol=1e-6, atol=1e-6)

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.quick_with(front="os_g")
@pytest.mark.parametrize("front", FRONTS[2:])
def test_sam_in_two_steps(ranks, front):
    def on_each_rank():
        model, plain = pair()
        optimizer, _ = sharded(model, SETUPS["SAM"], front)
        for layers, each in ((model, optimizer), (plain, Sam(plain.parameters()))):
            for x in batches(2):
                for half in (each.first_step, each.second_step):
                    energy(layers(x)).backward()
                    half()
                each.zero_grad()
        assert_same(model, plain)

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.quick_with(front="p_g_os")
@pytest.mark.parametrize("front", FRONTS[2:])
def test_a_second_optimizer_and_a_kept_view_outside_to_static(ranks, front):
    def on_each_rank():
        model, plain = pair()
        first, _ = sharded(model, lambda x: optim.Adam(x.first.parameters()), front)
        rows = []
        for layers, own in ((model, first), (plain, optim.Adam(plain.first.parameters()))):
            second = optim.Adafactor(layers.second.parameters())
            rows.append(layers.first.weight.detach()[1])
            for x in batches(2):
                energy(layers(x)).backward()
                nn.utils.clip_grad_norm_(layers.parameters(), 0.1)
                for each in (own, second):
                    each.step()
                layers.zero_grad()
        assert_same(model, plain)
        assert_close(dist.unshard_dtensor(rows[0]), rows[1])

    ranks(3, "shm").run(on_each_rank)


def three_layers():
    layers = nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 6)
    return nn.Sequential(*layers)


def test_a_hook_sees_all_stages_of_a_pipeline(ranks):
    def make(model):
        optimizer = optim.SGD(model.parameters(), 1.0, momentum=0.9)
        optimizer.register_step_pre_hook(
            lambda *_: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
        )
        return optimizer

    def on_each_rank():
        model, plain = pair(lambda: three_layers()[::2])
        step, theirs = step_of(model, make(model), STAGES), make(plain)
        for x in batches(2):
            step(x)
            by_hand(plain, theirs, x)
        assert_close(norms[::2], norms[1::2])
        zoo.assert_same_state(step, plain)

    norms = []
    ranks(3, "shm").run(on_each_rank)


def test_whatever_looks_for_the_steps_gradients_is_told_the_way_out(ranks):
    def on_each_rank():
        model, plain = pair()
        own, second = (optim.AdamW(x.parameters(), fused=True) for x in (model.first, model.second))
        step, x = step_of(model, own, ZERO[1]), batches(1)[0]
        for look in (
            second.step,
            own.step,
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
            lambda: nn.utils.clip_grad_value_(model.parameters(), 1),
            lambda: dist.clip_grad_norm_(model.parameters(), 1),
        ):
            model.zero_grad()
            step(x)
            with pytest.raises(oarlock.OarlockError, match=r"weight has no gradient.*clip_norm"):
                look()
        own.zero_grad(set_to_none=False)
        plain.load_state_dict(copy.deepcopy(model.to(torch.float64)).state_dict())
        for each in (model, plain):
            energy(each(x)).backward()
        assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))

    ranks(2, "shm").run(on_each_rank)


def test_two_steps_may_each_train_a_part_of_one_sharded_model_as_in_a_gan(ranks):
    def on_each_rank():
        model, plain = pair()
        losses = [lambda y, sign=sign: nn.functional.softplus(sign * y).mean() for sign in (-1, 1)]
        ours, theirs = ([optim.Adam(x.parameters()) for x in y.children()] for y in (model, plain))
        steps = [
            dist.to_static(model, None, loss, optimizer, dist.Strategy(ZERO[3]))
            for loss, optimizer in zip(losses, ours, strict=True)
        ]
        for x in batches(3)[:, :5]:
            for step, loss, optimizer in zip(steps, losses, theirs, strict=True):
                plain.zero_grad()
                (expected := loss(plain(x))).backward()
                optimizer.step()
                assert_close(step(x), expected)
        assert all(isinstance(each.weight, DTensor) for each in model.children())
        assert_same(model, plain)

    ranks(3, "shm").run(on_each_rank)


def test_a_list_of_optimizers_trains_and_resumes(ranks, tmp_path):
    def make(model):
        matrices, others = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        return [optim.Adafactor(matrices), optim.AdamW(others)]

    def on_each_rank():
        _, plain = pair()
        theirs = make(plain)
        for number, x in enumerate(batches(2)):
            model, _ = pair()
            step = step_of(model, make(model), ZERO[3])
            if number:
                dist.load_state_dict(step, tmp_path / "0")
            step(x)
            dist.save_state_dict(step, tmp_path / str(number))
            plain.zero_grad()
            energy(plain(x)).backward()
            for each in theirs:
                each.step()
            assert_same(model, plain)

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize(
    "settings",
    [ZERO[3], PLANS["eager"], ZERO[1] | MERGED | {"clip_norm": 0.1}, STAGES],
    ids=["captured", "eager", "merged", "stages"],
)
def test_a_bad_batch_changes_nothing_and_can_be_skipped(ranks, settings):
    def on_each_rank():
        steps = [step_of(x, optim.AdamW(x.parameters()), settings) for x in pair(three_layers)]
        for number, x in enumerate(batches(4)):
            if number != 1:
                (bad := x.clone())[-1, 0] = torch.inf
                with pytest.raises(oarlock.NotFiniteError, match=r"gradient of 0\.weight"):
                    steps[0](bad)
            for step in steps:
                step(x)
        states = [
            {k: x.to_local() if isinstance(x, DTensor) else x for k, x in each.state_dict().items()}
            for each in steps
        ]
        assert_close(*states, rtol=0, atol=0)

    ranks(3, "shm").run(on_each_rank)


def test_a_bad_gradient_in_a_closure_puts_the_weights_back(ranks):
    def on_each_rank():
        model, plain = pair()
        start = plain.first.bias.detach().clone()

        def loss(outputs):
            return energy(outputs) / (model.first.bias.detach() == start).all()

        step = dist.to_static(model, None, loss, Sam(model.parameters()), dist.Strategy(ZERO[3]))
        with pytest.raises(oarlock.NotFiniteError):
            step(batches(1)[0])
        assert_same(model, plain)

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("spoilt", [0, 2**16])
def test_one_bad_element_is_found_and_a_huge_one_is_not_bad(ranks, spoilt):
    def on_each_rank():
        model = nn.Linear(2**16 + 1, 1, bias=False)
        step = dist.to_static(model, None, torch.sum, optim.SGD(model.parameters(), 1e-30))
        x, before = torch.zeros(3, 2**16 + 1), model.weight.detach().clone()
        x[0, spoilt] = torch.nan
        with pytest.raises(oarlock.NotFiniteError):
            step(x)
        x[0, spoilt] = 1e30
        step(x)
        assert_close(model.weight, before - x[0] * 1e-30)

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize("plan", ["stage 1", "eager"])
def test_merged_gradients_outlast_the_loops_zero_grad(ranks, plan):
    def on_each_rank():
        (model, plain), seen = pair(), []
        optimizer, theirs = (optim.SGD(each.parameters(), 1.0) for each in (model, plain))
        for each in (model, plain) if plan == "eager" else ():
            each.first.weight.register_post_accumulate_grad_hook(
                lambda weight: seen.append(weight.grad.norm().item())
            )
        step = step_of(model, optimizer, PLANS[plan] | MERGED)
        for number, x in enumerate(batches(9), 1):
            step(x)
            (energy(plain(x)) / 3).backward()
            if number % 3 == 0:
                theirs.step()
                theirs.zero_grad()
            optimizer.zero_grad(set_to_none=bool(number % 2))
        assert_same(model, plain)
        assert_close(seen[::2], seen[1::2])

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize("way", ["step", "flat", "shard_optimizer"])
def test_a_save_between_merged_steps_resumes_on_other_ranks(ranks, tmp_path, way):
    def train(start, stop, settings):
        model, _ = pair()
        if way == "shard_optimizer":
            tensor_parallel(model)
            optimizer = dist.shard_optimizer(optim.Adam(model.parameters()), None, 3)
            state, step = {"model": model, "opt": optimizer}, lambda x: by_hand(model, optimizer, x)
        else:
            state = step = step_of(model, optim.Adam(model.parameters()), settings | MERGED)
        if start and way == "flat":
            step.set_state_dict(torch.load(tmp_path / "flat.pt"))
        elif start:
            dist.load_state_dict(state, tmp_path / str(start))
        elif way == "step":  # going back to a checkpoint forgets what has been merged since
            dist.save_state_dict(state, tmp_path / f"start of {stop}")
            for x in batches(2) if stop < 9 else ():
                step(x)
                dist.load_state_dict(state, tmp_path / f"start of {stop}")
        for x in batches(9)[start:stop]:
            step(x)
        dist.save_state_dict(state, tmp_path / f"{stop}{'' if stop < 9 else start}")
        if way == "flat" and stop < 9:
            whole = {key: dist.unshard_dtensor(x) for key, x in step.state_dict().items()}
            if dist.get_rank() == 0:
                torch.save(whole, tmp_path / "flat.pt")
        return {key: dist.unshard_dtensor(each) for key, each in model.state_dict().items()}

    expected = ranks(3, "shm").run(lambda: train(0, 9, ZERO[1]))[0]
    ranks(3, "shm").run(lambda: train(0, 5, ZERO[1]))
    assert_close(ranks(2, "shm").run(lambda: train(5, 9, ZERO[3]))[0], expected)


def test_a_hook_may_log_on_one_rank_alone(ranks):
    def on_each_rank():
        (model, plain), rates = pair(), []
        optimizer, theirs = (optim.Adam(each.parameters()) for each in (model, plain))
        if dist.get_rank() == 0:
            optimizer.register_step_post_hook(lambda x, *_: rates.append(x.param_groups[0]["lr"]))
        step = step_of(model, optimizer, PLANS["stage 1"])
        for x in batches(2):
            step(x)
            by_hand(plain, theirs, x)
        assert_same(model, plain)
        return len(rates)

    assert ranks(3, "shm").run(on_each_rank) == [2, 0, 0]


def test_a_gradient_from_before_to_static_is_refused(ranks):
    def on_each_rank():
        model, plain = pair()
        optimizer, (x,) = optim.SGD(model.parameters(), 0.1), batches(1)
        energy(model(x)).backward()
        with pytest.raises(UsageError, match=r"gradient from before.*zero_grad"):
            step_of(model, optimizer, ZERO[3])
        optimizer.zero_grad(set_to_none=False)
        step_of(model, optimizer, ZERO[3])(x)
        by_hand(plain, optim.SGD(plain.parameters(), 0.1), x)
        assert_same(model, plain)

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_the_pipelines_of_two_models_may_share_a_weight(ranks):
    def build():
        return nn.ModuleList(nn.Sequential(*(nn.Linear(6, 6) for _ in range(3))) for _ in range(2))

    def on_each_rank():
        models, plain = pair(build)
        for first, second in (models, plain):
            second[2].weight = first[0].weight
        steps = [step_of(each, optim.SGD(each.parameters(), 0.1), STAGES) for each in models]
        for x in batches(2):
            for step, each in zip(steps, plain, strict=True):
                step(x)
                each.zero_grad()
                by_hand(each, optim.SGD(each.parameters(), 0.1), x)
        assert_same(models, plain)
        (first, second), _ = pair(build)
        second[0].weight.data = first[0].weight.data
        steps = [step_of(x, optim.SGD(x.parameters(), 0.1), STAGES) for x in (first, second)]
        steps[0](x)
        with pytest.raises(UsageError, match="assign the parameter itself"):
            steps[1](x)

    ranks(3, "shm").run(on_each_rank)
