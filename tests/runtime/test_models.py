"""Unmodified models get the gradients and weights of one process, under plans of every kind."""

import random
from pathlib import Path

import pytest
import torch
import zoo
from drawn_plans import draw_plans

import oarlock.distributed as dist

slow = pytest.mark.slow
MODELS = "mlp convnet encoder recurrent lora gpt2 llama llama9 bert t5 vit resnet".split()  # noqa: SIM905
OTHERS = "bart neox gemma2 deberta bloom mamba convnext swin".split()  # noqa: SIM905


def slow_but(cases, kept):
    return [each if each in kept else pytest.param(*each, marks=slow) for each in cases]


@pytest.mark.quick_with(name="convnet")
@pytest.mark.parametrize(
    ("name", "size"),
    slow_but(
        [(name, size) for name in MODELS + OTHERS for size in (2, 3, 4)],
        [("mlp", 4), ("convnet", 3), ("gpt2", 2), ("llama9", 2)],
    ),
)
@pytest.mark.timeout(300)
def test_a_search_with_room_to_spare_and_with_none(ranks, name, size):
    def on_each_rank():
        limit = zoo.smallest_limit(zoo.build(name, rows=4), auto_mode="full")
        for settings in ({}, {"memory_limit": limit}):
            case = zoo.build(name, rows=4)
            step = zoo.assert_trains_alike(case, lambda: case.step(auto_mode="full", **settings))  # noqa: B023
        assert step.plan.peak_bytes <= limit
        assert step.plan.collectives

    # A mesh of two axes is solved too, and on two cores that may take most of a minute.
    (ranks(size, "shm", 240) if size == 4 else ranks(size, "shm")).run(on_each_rank)


@pytest.mark.quick_with(size=2)
@pytest.mark.parametrize(
    ("name", "size", "sharding"),
    slow_but(
        [(name, *way) for name in MODELS + OTHERS for way in [(2, None), (3, 3), (4, 2)]],
        [
            ("recurrent", 2, None),
            ("lora", 3, 3),
            ("resnet", 3, 3),
            ("t5", 2, None),
            ("bert", 4, 2),
            ("vit", 2, None),
        ],
    ),
)
def test_data_parallelism_and_zero(ranks, name, size, sharding):
    def on_each_rank():
        case = zoo.build(name, rows=6 if size == 4 else 7)
        settings = {"sharding": {"enable": bool(sharding), "stage": 3, "degree": sharding}}
        step = zoo.assert_trains_alike(case, lambda: case.step(**settings, recompute=size == 3))
        assert zoo.is_sharded(step) == bool(sharding)
        assert step.plan.mesh == ([2, 2] if size == 4 else [size])
        return step.plan.replicated_operators

    without_rules = ranks(size, "shm").run(on_each_rank)[0]
    assert without_rules == []


@pytest.mark.quick_with(name="convnet")
@pytest.mark.parametrize(
    ("name", "mesh"),
    slow_but(
        [(name, mesh) for name in MODELS for mesh in [(2,), (3,), (2, 2)]],
        [("gpt2", (2, 2)), ("encoder", (3,)), ("convnet", (2, 2))],
    ),
)
def test_any_choice_of_strategies_is_right(ranks, name, mesh):
    """Plans drawn at random reach the reshards that a sensible one avoids."""

    def on_each_rank():
        with pytest.MonkeyPatch.context() as patch:
            draw_plans(patch, random.Random(0), mesh, regather=len(mesh) == 1)
            case = zoo.build(name, rows=6 if name == "gpt2" else 7)
            zoo.assert_trains_alike(case, lambda: case.step(auto_mode="full", use_cache=False))

    ranks(torch.Size(mesh).numel(), "gloo" if len(mesh) == 2 else "shm").run(on_each_rank)


@pytest.mark.quick_with(full_graph=False)
@pytest.mark.parametrize("full_graph", [True, False])
def test_a_mixture_of_experts_trains_both_ways(ranks, full_graph):
    def on_each_rank():
        case, zero = zoo.build("mixtral"), {"enable": True, "stage": 3}
        step = zoo.assert_trains_alike(
            case, lambda: case.step(full_graph=full_graph, sharding=zero)
        )
        step.verify(**case.kwargs)

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_a_fused_qkv_is_sharded_in_three_groups(ranks):
    def on_each_rank():
        case, mesh = zoo.build("gpt2", rows=1), dist.ProcessMesh([1, 0])
        for block in case.model.transformer.h:
            projection = block.attn.c_proj
            projection.weight = dist.shard_tensor(projection.weight, mesh, [dist.Shard(0)])
        step = case.step(memory_limit=zoo.smallest_limit(case))
        step.verify(**case.kwargs)
        return step.plan.parameters["transformer.h.0.attn.c_attn.weight"].stored

    assert ranks(2, "shm").run(on_each_rank)[0] == ["S1/3x2"]


@slow
@pytest.mark.timeout(900)
def test_a_real_model_is_fine_tuned_under_a_limit_and_exported(tmp_path):
    import subprocess
    import sys

    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, script = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[2] / "examples"
    (tmp_path / "text.txt").write_text(text := Path(random.__file__).read_text()[:1500])
    run = ["run", "--nproc_per_node", "2", script / "finetune_auto.py", "--model", name]
    export = ["checkpoint", "export", "checkpoints/finetune", "tuned", "--config", name]
    for command in (
        [*run, "--text", "text.txt", "--steps", "6", "--memory_limit", "1.5GiB"],
        export,
    ):
        subprocess.run([sys.executable, "-m", "oarlock", *command], cwd=tmp_path, check=True)
    before, after = (
        AutoModelForCausalLM.from_pretrained(x, dtype="float32") for x in (name, tmp_path / "tuned")
    )
    assert 16 * before.num_parameters() > 1.5 * 2**30  # what data parallelism holds
    ids = torch.tensor([AutoTokenizer.from_pretrained(name)(text).input_ids])
    assert after(ids, labels=ids).loss < before(ids, labels=ids).loss
