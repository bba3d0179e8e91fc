"""Pointwise operators and reductions on the same rows become one call."""

import pickle

import torch
import torch.nn.functional as F
from fused_functions import FusedFunction, built, program_for
from small_programs import assert_computes_the_step, calls, mlp, program_of, rank_program
from torch import nn
from torch.testing import assert_close

from oarlock.graph.analysis import memory
from oarlock.graph.fusion.region import regions_in
from oarlock.graph.fusion.selection import Fusion
from oarlock.spmd.passes import optimize
from oarlock.spmd.passes.fusion import fuse_operators


def random(*shapes):
    return [torch.randn(each) for each in shapes]


def checked(function, *shapes, trains=False):
    (function,) = built(FusedFunction(function, *random(*shapes), trains=trains))
    assert_close(function.computed(), function.expected(), rtol=1e-4, atol=1e-4)
    return function


def test_a_norm_is_one_kernel_with_its_residual_and_its_cast():
    def norm(x, residual, weight):
        x = x.view(2, 3, 8) + residual
        return (weight * (x * (x.square().mean(-1, True) + 1e-6).rsqrt())).bfloat16()

    function = checked(norm, (6, 8), (2, 3, 8), (8,))
    assert function.regions() == "<add pow sum div add rsqrt mul mul _to_copy>"


def test_a_rotary_embedding_is_one_kernel_each_way():
    def rotary(x, angles):
        x, angles = x.transpose(1, 2), angles.detach()
        return x * angles + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles

    function = checked(rotary, (2, 5, 3, 8), (5, 8), (2, 3, 5, 8), trains=True)
    assert calls(function.fused, "fused", "neg", "cat", "add", "slice_backward") == "fused fused"


def test_a_call_moves_up_to_the_kernel_that_has_its_operands():
    def function(x, y, weight):
        product = x * y
        first = (product + 1) @ weight
        return first, product.exp().view(-1), first * x

    assert checked(function, (4, 4), (4, 4), (4, 4)).regions() == "<mul add exp>"


def test_a_sum_over_rows_ends_a_kernel():
    function = checked(lambda x: (x - (x * x).sum(0)).exp(), (5, 4))
    assert function.regions() == "<mul sum> <sub exp>"


def test_a_long_sum_does_not_keep_all_its_terms_alive():
    def summed(x, weight):
        total = x
        for _ in range(50):
            total = total + (x := x @ weight)
        return total

    function = FusedFunction(summed, *random((16, 16), (16, 16)))
    assert max(nbytes for _, nbytes in memory.bytes_in_use(function.fused)) < 16 * 1024


def test_backward_computes_again_what_follows_from_kept_values():
    def gated(x, gate, up):
        return F.silu(x @ gate) * (x @ up) @ up

    function = checked(gated, (6, 4), (4, 4), (4, 4), (6, 4), trains=True)
    forward = regions_in(function.fused)[0]
    assert (str(forward), len(forward.body.outputs.results)) == ("<silu mul>", 1)
    assert "<silu mul mul silu_backward>" in function.regions()


def test_calls_that_this_rank_does_not_read_become_no_kernel():
    """A batch that is too small to shard leaves such calls on all ranks but the first."""
    program = program_for(lambda x, y: ((x + 1).exp(), y.square().sum()), random((4, 4), (3, 5)))
    program.graph.erase_node(program.graph.find_nodes(op="output")[0])
    program.finish(program.outputs._replace(results=program.outputs.results[:1]))
    fuse_operators(program, Fusion.ALL)
    assert [*map(repr, regions_in(program))] == ["<add exp>"]
    assert calls(program) == "fused"


def test_like_layers_share_a_region():
    program = program_of(mlp(4, 4, 4, 4, 4))
    fuse_operators(program, Fusion.ALL)
    assert calls(program).count("fused") > len(regions_in(program)) > 0


def test_small_or_narrow_calls_and_other_dtypes_are_left_to_pytorch():
    def regions(tensor):
        program = program_for(lambda x: (x + 1).tanh(), [tensor])
        fuse_operators(program, Fusion.LARGE)
        return len(regions_in(program))

    tensors = [*random((256, 256), (255, 256), (2**16, 2)), torch.randn(256, 256).double()]
    assert [*map(regions, tensors)] == [1, 0, 0, 0]


def test_a_random_operator_is_left_out():
    program = program_of(nn.Sequential(*mlp(4, 6), nn.Dropout()))
    fuse_operators(program, Fusion.ALL)
    assert not any("dropout" in str(each) for each in regions_in(program))
    assert "dropout" in calls(program)


def test_collectives_still_overlap_with_the_same_matmuls():
    def order(fusion):
        local = rank_program(program_of(mlp(4, 6, 8, 4)), zero=3)
        optimize(local, overlaps=True, keeps_buffers=False, fusion=fusion)
        assert bool(regions_in(local)) == (fusion is Fusion.ALL)
        return calls(local, "mm", "all_gather", "reduce_scatter", "all_reduce", "wait")

    assert order(Fusion.ALL) == order(Fusion.NONE)


def test_collectives_on_weights_and_gradients_divide_no_region():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(4, 6, bias=False), nn.Linear(4, 6, bias=False)
            self.down = nn.Linear(6, 4, bias=False)

        def forward(self, x):
            return self.down(F.silu(self.gate(x)) * self.up(x))

    def regions(ranks):
        local = rank_program(program_of(Gated()), ranks, zero=3 * (ranks > 1))
        fuse_operators(local, Fusion.ALL)
        return [*map(repr, regions_in(local))]

    assert regions(2) == regions(1)


def test_a_program_without_kernels_computes_the_same_even_after_pickling():
    fuse_operators(program := program_of(model := mlp(4, 6, 8)), Fusion.ALL)
    assert regions_in(program)
    assert_computes_the_step(pickle.loads(pickle.dumps(program)), model)
