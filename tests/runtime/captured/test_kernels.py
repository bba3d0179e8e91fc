"""A job with fused kernels computes what one process does, and its replicas stay alike."""

import gc
import itertools
import os
from unittest import mock

import pytest
import torch
import transformers as hf
import zoo
from torch import nn
from twins import ZERO, Twins

import oarlock
import oarlock.distributed as dist
from oarlock.graph.fusion.region import regions_in

SHAPES = [(7, 6), (5, 4), (8, 7), (2, 3), (4, 8)]


def has_kernels(step):
    regions = regions_in(step.dist_main_program())
    assert regions
    return all(each.launcher for each in regions)


def by_columns(model):
    mesh = dist.ProcessMesh(range(dist.get_world_size()))
    for layer in model.model.layers:
        for each in (layer.self_attn.q_proj, layer.mlp.up_proj):
            each.weight = dist.shard_tensor(each.weight, mesh, [dist.Shard(0)])


PLANS = {
    "ZeRO 3": ZERO[3],
    "tensor parallel": {"annotate": by_columns, "use_cache": False},
    "pipeline": {"pipeline": {"enable": True, "accumulate_steps": 2}},
    "recomputed": {"recompute": {"enable": True}},
}


@pytest.mark.quick_with(name="llama", plan="ZeRO 3")
@pytest.mark.parametrize(
    ("name", "plan"), [*(("llama", each) for each in PLANS), ("gpt2", "ZeRO 3")]
)
def test_uneven_and_changing_shapes(ranks, name, plan):
    def on_each_rank():
        def build():
            return zoo.build(name).model, lambda outputs: outputs.loss

        twins = Twins(build, fused_passes=True, **PLANS[plan])
        for shape in SHAPES:
            twins.train(**zoo.text(*shape))
        twins.assert_same_state()
        assert has_kernels(twins.step)

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_the_zoo(ranks, name):
    def on_each_rank():
        case = zoo.build(name)
        assert has_kernels(zoo.assert_trains_alike(case, lambda: case.step(fused_passes=True)))

    ranks(3, "shm").run(on_each_rank)


def wide():
    """It is large enough to be fused without a setting."""
    return nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.RMSNorm(512), nn.Linear(512, 8))


def trained_wide():
    twins = Twins(wide)
    for _ in range(2):
        twins.train(torch.randn(400, 8))
    return twins, [each.detach().clone() for each in twins.model.parameters()]


def test_fusion_needs_no_setting_and_repeats_with_a_warm_cache(ranks):
    def on_each_rank():
        (twins, cold), (_, warm) = trained_wide(), trained_wide()
        assert has_kernels(twins.step)
        assert all(map(torch.equal, cold, warm))

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("variable", [{"CC": "no-such-compiler"}, {"FLAGS_fuse_operators": "0"}])
def test_no_rank_has_kernels_unless_all_do(ranks, variable):
    def on_each_rank():
        with mock.patch.dict(os.environ, variable if dist.get_rank() == 1 else {}):
            twins, weights = trained_wide()
        assert dist.get_rank() == 1 or not has_kernels(twins.step)
        return weights

    first, second = ranks(2, "shm").run(on_each_rank)
    assert all(map(torch.equal, first, second))


@pytest.mark.thorough
@pytest.mark.parametrize("compiler", [{}, {"CC": "no-such-compiler"}])
def test_the_peak_is_within_the_plans_and_below_the_unfused(ranks, compiler):
    def peaks(fuses):
        oarlock.set_flags({"FLAGS_fuse_operators": fuses})
        sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
        config = hf.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=64, use_cache=False)
        ids = torch.randint(64, (16, 96))
        model, batch = hf.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}
        step = zoo.Case(model, lambda outputs: outputs.loss).step()
        gc.collect()  # What an earlier step has left must not be freed during the count.
        with torch.profiler.profile(profile_memory=True) as profile:
            step(**batch), step(**batch)
        events = (x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]")
        changes = (each.nbytes() for each in sorted(events, key=lambda x: x.start_ns()))
        return max(itertools.accumulate(changes)), step.plan.peak_bytes

    def on_each_rank():
        with mock.patch.dict(os.environ, compiler):
            unfused, (measured, planned) = peaks(False)[0], peaks(True)
        assert 0.8 * planned < measured <= planned
        assert measured < 0.9 * unfused

    ranks(2, "shm").run(on_each_rank)
