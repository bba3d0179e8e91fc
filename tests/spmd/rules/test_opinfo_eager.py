"""The eager interpreter runs PyTorch's OpInfo samples on real ranks, with sharded operands."""

import collections
import functools
import random
import warnings

import pytest
import torch
from opinfo_samples import UNINITIALIZED, a_few_samples, opinfos, without_reseeding
from simulated_ranks import tolerances
from torch import nn
from torch.utils import _pytree as pytree

import oarlock.distributed as dist
from oarlock.base.errors import UnsupportedError
from oarlock.testing import Ranks

#: A sharded tensor has no memory of one piece, whose size they could change.
RESIZING = {"resize_", "resize_as_"}


class Calls(nn.Module):
    """Its forward is whatever function it was last given."""

    def forward(self):
        return self.function()


def outcome(function, sample, place, writes):
    """The results, the operands afterwards, and the gradients."""
    leaves, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    tensors = {i: x for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
    sources = {i: x.detach().clone().requires_grad_(x.requires_grad) for i, x in tensors.items()}
    with torch.enable_grad():
        operands = {index: place(each) for index, each in sources.items()}
        args, kwargs = pytree.tree_unflatten([operands.get(*x) for x in enumerate(leaves)], spec)
        results = pytree.tree_leaves(function(*args, **kwargs))
        results = [each for each in results if isinstance(each, torch.Tensor | bool | int | float)]
        trained = [each for each in sources.values() if each.requires_grad]
        terms = [weighted(x) for x in results if getattr(x, "requires_grad", False)]
        gradients = torch.autograd.grad(sum(terms), trained, allow_unused=True) if terms else ()
    return results, [*operands.values()] * writes, gradients


def weighted(result):
    """A sum in which each element has a weight of its own."""
    weights = torch.arange(1.0, result.numel() + 1).view(result.shape).sin()
    return (result * weights).real.sum()


def placed(mesh, chance, tensor):
    """Mostly sharded. Only float64 has the digits to be split into terms."""
    offered = [dist.Shard(dim) for dim, size in enumerate(tensor.shape) if size >= 3] * 3
    offered += [None, dist.Replicate()] + [dist.Partial()] * (tensor.dtype is torch.float64)
    placement = chance.choice(offered)
    return dist.reshard(tensor, mesh, [placement]) if placement else dense(tensor)


def dense(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


def compare(step, model, function, info, sample, place):
    writes, state = function is not info.op, torch.get_rng_state()
    try:
        wanted = outcome(function, sample, dense, writes)
    except (RuntimeError, TypeError):
        return "invalid"
    tensors = [x for x in pytree.tree_leaves((sample.input, wanted)) if isinstance(x, torch.Tensor)]
    if any(each.layout is not torch.strided for each in tensors):
        return "sparse"
    is_defined = info.name not in UNINITIALIZED and torch.equal(state, torch.get_rng_state())
    model.function = functools.partial(outcome, function, sample, place, writes)
    try:
        got = step()
    except UnsupportedError:
        if info.name in RESIZING:
            return "refused"
        raise
    if not is_defined:
        got, wanted = pytree.tree_map_only(torch.Tensor, torch.zeros_like, (got, wanted))
    torch.testing.assert_close(got, wanted, **tolerances(tensors))
    return "equal"


def on_each_rank(count, dtype):
    warnings.simplefilter("ignore")
    model, mesh = Calls(), dist.ProcessMesh(range(dist.get_world_size()))
    step = dist.to_static(model, None, None, None, dist.Strategy({"full_graph": False}))
    step.predict()
    outcomes, faults = collections.Counter(), []
    for info, _, index, sample in a_few_samples(count, dtype):
        for function in filter(None, [info.op, info.inplace_variant]):
            what = f"{info.full_name}{'_' * (function is not info.op)}, sample {index}"
            place = functools.partial(placed, mesh, random.Random(what))
            try:
                with without_reseeding():
                    outcomes[compare(step, model, function, info, sample, place)] += 1
            except Exception as error:  # which the step raises on all ranks
                faults.append(f"{what}: {error!r}")
    return outcomes, faults


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("count", "dtype"), [(4, None), (1, torch.complex128), (1, torch.int64)])
def test_each_operator_and_its_in_place_twin_give_what_one_process_does(count, dtype):
    opinfos()  # or skips
    # Not the fixture's pool, whose processes would keep what PyTorch's test helpers change.
    with Ranks(3, "shm", timeout=1700) as ranks:
        for outcomes, faults in ranks.run(on_each_rank, count, dtype):
            assert not faults, "\n".join(faults)
            assert outcomes["equal"] > 0.85 * outcomes.total(), outcomes
