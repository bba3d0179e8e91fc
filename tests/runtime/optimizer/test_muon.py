"""Muon beside AdamW ends with one process's weights, and orthogonalises each matrix once."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import zoo
from torch import nn, optim
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from twins import ZERO, energy

import oarlock.distributed as dist
from oarlock.base.errors import UsageError
from oarlock.parallel.update import _torch

STAGES = {"pipeline": {"enable": True, "pp_degree": 3, "accumulate_steps": 2}}
PLANS = {
    "replicas": (3, {}),
    "stage 1": (3, ZERO[1]),
    "stage 3": (3, ZERO[3] | {"clip_norm": 0.05}),
    "stages": (3, STAGES),
    "eager": (3, ZERO[3] | {"full_graph": False}),
    "stages of two": (4, ZERO[1] | {"pipeline": STAGES["pipeline"] | {"pp_degree": 2}}),
    "one rank": (1, {}),
}
#: The model's four matrices have these shapes.
SHAPES = [(6, 13), (7, 11), (11, 6), (13, 7)]


def pair(dtype=torch.float64):
    """In float64, the order of a gradient's sum does not show in its rounding to bfloat16."""
    torch.manual_seed(0)
    layers = [x for rows, columns in SHAPES for x in (nn.Linear(columns, rows), nn.Tanh())]
    plain = nn.Sequential(*layers[4:6], *layers[2:4], *layers[6:], layers[0]).to(dtype)
    return copy.deepcopy(plain), plain


def batches(count):
    return torch.randn(count, 7, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def muon_and_adamw(model):
    matrices, others = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    groups = [
        {"params": matrices[:1], "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"params": matrices[1:], "ns_steps": 4},
    ]
    return [optim.Muon(groups, lr=0.02), optim.AdamW(others, lr=0.01)]


def step_of(model, optimizers, settings, loss=energy):
    return dist.to_static(model, None, loss, optimizers, dist.Strategy(settings))


def by_hand(model, optimizers, x, clip_norm=None):
    model.zero_grad()
    energy(model(x)).backward()
    if clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    for each in optimizers:
        each.step()


def assert_same(model, plain, tolerance=1e-7):
    whole = {key: dist.unshard_dtensor(each) for key, each in model.state_dict().items()}
    assert_close(whole, plain.state_dict(), rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def orthogonalized_shapes():
    with mock.patch.object(_torch, "orthogonalized", wraps=_torch.orthogonalized) as spy:
        yield (shapes := [])
    shapes += [tuple(each.args[0].shape) for each in spy.call_args_list]


def elements_of_state(optimizer):
    state = (x for each in optimizer.state.values() for x in each.values() if x.dim())
    return sum((x.to_local() if isinstance(x, DTensor) else x).numel() for x in state)


@pytest.mark.parametrize(
    "plan",
    [
        x if x in ("stage 1", "stages") else pytest.param(x, marks=pytest.mark.thorough)
        for x in PLANS
    ],
)
def test_each_matrix_is_orthogonalised_once_and_no_state_is_kept_twice(ranks, plan):
    size, settings = PLANS[plan]

    def on_each_rank():
        model, plain = pair()
        ours, theirs = muon_and_adamw(model), muon_and_adamw(plain)
        schedules = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (*ours, *theirs)]
        step = step_of(model, ours, settings)
        for x in batches(3):
            with orthogonalized_shapes() as shapes:
                step(x)
            by_hand(plain, theirs, x, settings.get("clip_norm"))
            for each in schedules:
                each.step()
            assert_same(model, plain)
        return shapes, [*map(elements_of_state, ours)], [*map(elements_of_state, theirs)]

    shapes, held, whole = zip(*ranks(size, "shm").run(on_each_rank), strict=True)
    assert sorted(each for own in shapes for each in own) == SHAPES
    assert max(map(len, shapes)) <= 2 or size == 1
    copies = size if plan == "replicas" else 1
    assert [*map(sum, zip(*held, strict=True))] == [copies * each for each in whole[0]]


class WithLoss(nn.Sequential):
    def forward(self, x):
        return energy(super().forward(x))


@pytest.mark.quick_with(plan="stage 1")
@pytest.mark.parametrize("plan", ["replicas", "stage 1", "stage 3", "stages", "eager"])
def test_under_prepare(ranks, plan):
    def on_each_rank():
        model, plain = (WithLoss(*each) for each in pair())
        strategy, theirs = (
            dist.Strategy(PLANS[plan][1] | {"clip_norm": None}),
            muon_and_adamw(plain),
        )
        model, *ours = dist.prepare(model, *muon_and_adamw(model), strategy=strategy)
        for x in batches(3):
            with orthogonalized_shapes() as shapes:
                by_hand(model, ours, x, clip_norm=0.05)
            by_hand(plain, theirs, x, clip_norm=0.05)
        assert_same(model, plain)
        return shapes, [*map(elements_of_state, ours)], [*map(elements_of_state, theirs)]

    shapes, held, whole = zip(*ranks(3, "shm").run(on_each_rank), strict=True)
    assert sorted(each for own in shapes for each in own) == SHAPES
    copies = 3 if plan == "replicas" else 1
    assert [*map(sum, zip(*held, strict=True))] == [copies * each for each in whole[0]]


@pytest.mark.quick_with(plan="stage 3")
@pytest.mark.parametrize("plan", ["stage 1", "stage 3", "stages"])
def test_a_hook_of_one_optimizer_sees_all_gradients(ranks, plan):
    def make(model):
        optimizers = muon_and_adamw(model)
        optimizers[0].register_step_pre_hook(
            lambda *_: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
        )
        return optimizers

    def on_each_rank():
        model, plain = pair()
        step, theirs = (
            step_of(model, make(model), PLANS[plan][1] | {"clip_norm": None}),
            make(plain),
        )
        for x in batches(2):
            with orthogonalized_shapes() as shapes:
                step(x)
            by_hand(plain, theirs, x)
        assert_same(model, plain)
        assert_close([*map(dist.unshard_dtensor, norms[::2])], norms[1::2])
        return shapes

    norms = []
    assert sorted(x for own in ranks(3, "shm").run(on_each_rank) for x in own) == SHAPES


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["checkpoint", "state_dict"])
def test_it_resumes_under_other_plans(ranks, tmp_path, how):
    def on_each_rank():
        _, plain = pair()
        theirs, state = muon_and_adamw(plain), None
        for number, settings in enumerate([ZERO[3], STAGES, ZERO[1], {}]):
            model, x = pair()[0], batches(4)[number]
            step = step_of(model, muon_and_adamw(model), settings)
            if number and how == "checkpoint":
                dist.load_state_dict(step, tmp_path / str(number - 1))
            elif number:
                step.set_state_dict(state)
            step(x)
            by_hand(plain, theirs, x)
            assert_same(model, plain)
            dist.save_state_dict(step, tmp_path / str(number))
            state = step.state_dict()

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_tensor_parallelism_with_a_fused_projection_that_is_sharded_in_groups(ranks):
    def on_each_rank():
        case, mesh = zoo.build("gpt2", rows=1), dist.ProcessMesh([1, 0])
        plain = copy.deepcopy(case.model.double())
        for projection in (each.attn.c_proj for each in case.model.transformer.h):
            projection.weight = dist.shard_tensor(projection.weight, mesh, [dist.Shard(0)])
        ours, theirs = muon_and_adamw(case.model), muon_and_adamw(plain)
        case.loss, case.kwargs = lambda x: energy(x.logits), {"input_ids": case.kwargs["input_ids"]}
        step = case.step(ours, memory_limit=zoo.smallest_limit(case, optimizer=ours))
        for _ in range(2):
            case.run(step)
            plain.zero_grad()
            case.eager_loss(plain).backward()
            for each in theirs:
                each.step()
        assert_same(case.model, plain, 1e-6)
        return step.plan.parameters["transformer.h.0.attn.c_attn.weight"].updated

    assert ranks(2, "shm").run(on_each_rank)[0] == ["S1/3x2"]


@pytest.mark.quick_with(front="os_g")
@pytest.mark.parametrize("front", ["os", "os_g", "p_g_os"])
def test_under_hand_made_zero(ranks, front):
    def on_each_rank():
        model, plain = pair()
        own, theirs = (muon_and_adamw(each)[0] for each in (model, plain))
        wrapped, own, _ = dist.group_sharded_parallel(model, own, front, segment_size=0)
        for x in batches(2):
            with orthogonalized_shapes() as shapes:
                by_hand(wrapped, [own], x)
            by_hand(plain, [theirs], x)
        assert_same(model, plain)
        return shapes

    assert sorted(x for own in ranks(3, "shm").run(on_each_rank) for x in own) == SHAPES


def test_bfloat16_matrices_with_fewer_rows_than_ranks_are_updated_bit_for_bit(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        mesh = dist.ProcessMesh(range(3))
        plain = [nn.Parameter(torch.randn(each).bfloat16()) for each in ((2, 5), (7, 4))]
        sharded = [dist.shard_tensor(copy.deepcopy(x), mesh, [dist.Shard(0)]) for x in plain]
        ours, theirs = (
            optim.Muon([{"params": x[:1]}, {"params": x[1:], "nesterov": False}], lr=0.125)
            for x in (sharded, plain)
        )
        ours = dist.shard_optimizer(ours)
        for _ in range(3):
            for own, whole in zip(sharded, plain, strict=True):
                whole.grad = torch.randn_like(whole)
                own.grad = dist.shard_tensor(whole.grad.clone(), mesh, [dist.Shard(0)])
            ours.step()
            theirs.step()
        momenta = [[x["momentum_buffer"] for x in each.state.values()] for each in (ours, theirs)]
        assert_close([*map(dist.unshard_dtensor, momenta[0])], momenta[1], rtol=0, atol=0)
        assert_close([*map(dist.unshard_dtensor, sharded)], plain)

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_a_model_in_16_bits_has_sharded_master_weights(ranks):
    def on_each_rank():
        model, plain = pair(torch.bfloat16)
        masters = copy.deepcopy(plain).float()
        step, theirs = step_of(model, muon_and_adamw(model), ZERO[1]), muon_and_adamw(masters)
        for x in batches(2):
            step(x.bfloat16())
            by_hand(masters, theirs, x.float())
        master = step.state_dict()["optimizer.0.weight.master_weight"]
        assert isinstance(master, DTensor)
        moved = (masters[0].weight - plain[0].weight).norm()
        assert (dist.unshard_dtensor(master) - masters[0].weight).norm() < 0.2 * moved

    ranks(3, "shm").run(on_each_rank)


def test_adamw_stays_sharded_beside_an_optimizer_that_needs_whole_tensors(ranks):
    def on_each_rank():
        model, _ = pair()
        optimizers = [optim.Adafactor(model[0].parameters()), optim.AdamW(model[1:].parameters())]
        (step := step_of(model, optimizers, ZERO[1]))(batches(1)[0])
        assert [step.plan.parameters[f"{x}.weight"].updated != ["R"] for x in "02"] == [False, True]

        model, _ = pair()
        optimizers = [optim.LBFGS(model[0].parameters()), optim.AdamW(model[1:].parameters())]
        with pytest.raises(UsageError, match="needs a closure cannot be one of a list"):
            step_of(model, optimizers, {})(batches(1)[0])

    ranks(2, "shm").run(on_each_rank)
