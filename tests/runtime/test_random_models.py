"""Random models train on ranks as in one process: captured and eagerly, under plans of each kind.

To repeat one seed: `pytest tests/runtime/test_random_models.py -m "" -k seed17-`.
"""

import random
import warnings
from typing import NamedTuple

import pytest
import random_models
import torch
from drawn_plans import draw_plans
from torch import nn

import oarlock.distributed as dist

#: The models are float64 and well conditioned, so no fault can hide in the rounding.
CLOSE = {"rtol": 1e-8, "atol": 1e-8}


def shard_like_megatron(model, mesh, _chance, _patch):
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Embedding)]
    for index, each in enumerate(layers):
        each.weight = dist.shard_tensor(each.weight, mesh, [dist.Shard(index % 2)])


def shard_at_random(model, mesh, chance, _patch):
    for module in model.modules():
        for name, each in [*module.named_parameters(recurse=False)]:
            offered = [*map(dist.Shard, range(each.dim())), dist.Replicate()]
            if chance.random() < 0.7:
                placements = chance.choices(offered, k=mesh.ndim)
                setattr(module, name, dist.shard_tensor(each, mesh, placements))


def draw_strategies(_model, mesh, chance, patch):
    draw_plans(patch, chance, mesh.shape, regather=chance.random() < 0.5)


class Plan(NamedTuple):
    settings: dict
    mesh: tuple = (3,)
    prepare: object = None
    #: How many of the model's values are annotated.
    annotations: int = 0


def zero(stage):
    return {"sharding": {"enable": True, "stage": stage}}


def pipeline(stages, micro_batches, **others):
    settings = {"enable": True, "pp_degree": stages, "accumulate_steps": micro_batches}
    return {"pipeline": settings | others}


SEARCH = {"auto_mode": "full", "use_cache": False}
PLANS = {
    "data_parallel": Plan({}),
    "zero1": Plan(zero(1)),
    "zero2": Plan(zero(2) | pipeline(1, 2)),
    "zero3": Plan(zero(3)),
    "tensor_parallel": Plan({}, (3,), shard_like_megatron),
    "annotated": Plan({}, (3,), shard_at_random, 4),
    "pipeline": Plan(pipeline(3, 3)),
    "interleaved": Plan(pipeline(3, 3, schedule_mode="VPP")),
    "stages_only": Plan(pipeline(3, 1)),
    "drawn": Plan(SEARCH, (3,), draw_strategies),
    "searched": Plan(SEARCH),
    "annotated_2d": Plan({}, (2, 2), shard_at_random, 4),
    "drawn_2d": Plan(SEARCH, (2, 2), draw_strategies),
    "pipeline_zero3": Plan(pipeline(2, 2) | zero(3), (2, 2)),
}
#: Each way's `full_graph`, and which of its steps must be captured.
WAYS = {
    "captured": (True, [True] * 4),
    "eager": (False, [False] * 4),
    "reading_data": (None, [False] * 4),
    "switching": (None, [True, False, False, False, True]),
}
#: The seeds of each way in `make test`, and those in `make thorough`. Together they have each plan.
QUICK = {"captured": [3], "eager": [], "reading_data": [5], "switching": [6]}
THOROUGH = {
    "captured": [2, 4, 6, 9, 10],
    "eager": [0, 3, 12],
    "reading_data": [1, 4],
    "switching": [5, 7, 8, 11, 13],
}


def script_for(seed, plan, way):
    staged = plan.settings.get("pipeline", {})
    return random_models.generate(
        seed,
        layers=7 if "schedule_mode" in staged else 4,
        is_separable=staged.get("accumulate_steps", 1) > 1,
        is_capturable=way != "reading_data",
        annotations=plan.annotations,
    )


def step_for(script, seed, plan, full_graph, patch):
    mesh = dist.ProcessMesh(torch.arange(dist.get_world_size()).view(plan.mesh).tolist())

    def place(tensor, placement):
        return dist.reshard(tensor, mesh, [*[dist.Shard(0)] * (mesh.ndim - 1), placement])

    model, loss = script.load(lambda x, placement: place(x, placement) if x.dim() else x.clone())
    if plan.prepare:
        plan.prepare(model, mesh, random.Random(seed), patch)
    strategy = dist.Strategy(plan.settings | {"full_graph": full_graph})
    return model, dist.to_static(model, None, loss, random_models.optimizer_for(model), strategy)


def compare(got, wanted, what):
    torch.testing.assert_close(got, wanted, **CLOSE, msg=lambda why: f"{what}: {why}")


def prevent_capture(_model, inputs):
    inputs[0].sum().item()


def train_both(script, seed, plan, way):
    full_graph, are_captured = WAYS[way]
    reference, loss = script.load()
    optimizer, batches = random_models.optimizer_for(reference), script.batches()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is replicated")  # too small to be sharded so
        model, step = step_for(script, seed, plan, full_graph, patch)
        for (*inputs, labels), is_captured in zip(batches * 2, are_captured, strict=False):
            where = f"at a batch of {[*labels.shape]}"
            optimizer.zero_grad()
            wanted = loss(reference(*inputs), labels)
            wanted[0].backward()
            optimizer.step()
            with model.register_forward_pre_hook(prevent_capture) as hook:
                if way != "switching" or is_captured:
                    hook.remove()
                compare(step(*inputs, labels), wanted, f"The loss and the metrics {where}")
            compare(step.gather_model().state_dict(), reference.state_dict(), f"The state {where}")
            assert step.is_captured == is_captured, where
        step.predict()
        with torch.no_grad():
            compare(step(*batches[1][:-1]), reference.eval()(*batches[1][:-1]), "The prediction")


def check(ranks, seed, name, way, script=None):
    plan = PLANS[name]
    script = script or script_for(seed, plan, way)
    size, is_in_ci = torch.Size(plan.mesh).numel(), seed in QUICK[way] + THOROUGH[way]
    # Some models take ten seconds to capture with symbols, on each rank, and the ranks share cores.
    pool = ranks(size, "shm", 240) if not is_in_ci or size == 4 else ranks(size, "shm")
    try:
        pool.run(train_both, script, seed, plan, way)
    except BaseException as error:
        error.add_note(f"Seed {seed}, {name}, {way}, sizes {script.sizes}:\n\n{script.text}")
        raise


def ways_of(name):
    """A pipeline is planned from a capture."""
    return ["captured", "switching"] if "pipeline" in PLANS[name].settings else [*WAYS]


def cases():
    for seed in range(10 * len(PLANS)):
        name = [*PLANS][seed % len(PLANS)]
        for way in ways_of(name):
            mark = pytest.mark.thorough if seed in THOROUGH[way] else pytest.mark.slow
            marks = [] if seed in QUICK[way] else [mark]
            yield pytest.param(seed, name, way, marks=marks, id=f"seed{seed}-{name}-{way}")


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("seed", "plan", "way"), [*cases()])
def test_a_random_model_trains_as_in_one_process(ranks, seed, plan, way):
    check(ranks, seed, plan, way)


#: What the generator and PyTorch's samples have found, each in the fewest lines.
FOUND_EAGERLY = {
    "a write through an expanded view": (
        "v1 = v0 * 2",
        "v1.unsqueeze(-1).expand(*v1.shape, 2)[..., 0].mul_(3)",
    ),
    "a write through one of two windows": (
        "v1 = v0 * 2",
        "v1.detach().unfold(2, 2, 1)[..., 1].add_(3)",
    ),
    "the gradient of a complex product": (
        "z = torch.view_as_complex(v0.unflatten(-1, (3, 2)))",
        "v1 = torch.view_as_real(z * z.sin())",
    ),
    "a kernel that takes conjugates itself": (
        "z = torch.view_as_complex(v0.unflatten(-1, (3, 2)))",
        "v1 = torch.view_as_real(torch.linalg.pinv(z.mT @ z + 9 * torch.eye(3)).resolve_conj())",
    ),
    "an operator that writes beside its result": ("v1 = F.rrelu(v0, 0.2, 0.2, training=True)",),
    "indices that C++ reads from memory": (
        "v1 = v0.tensor_split(place(torch.tensor([1, 3, 4]), Shard(0)), 2)[1]",
    ),
    "no gradient through an annotation": ("v1 = v0 + place(self.scale * 2, Shard(0)).norm(0)",),
}


@pytest.mark.quick_with(fault="the gradient of a complex product")
@pytest.mark.parametrize("fault", FOUND_EAGERLY)
def test_what_the_eager_way_once_got_wrong(ranks, fault):
    check(ranks, 0, "data_parallel", "eager", random_models.script_of(*FOUND_EAGERLY[fault]))
