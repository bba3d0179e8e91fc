"""PyTorch's own samples of its operators run on distributed tensors in every kind of layout."""

import functools
import random
import re
import warnings

import pytest
import torch
from opinfo_samples import UNINITIALIZED, a_few_samples
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import oarlock.distributed as dist
from oarlock.tensor import dtensors
from oarlock.tensor._torch import grouped_shard
from oarlock.tensor.gather import declare_stage_meshes
from oarlock.tensor.layout import Layout
from oarlock.tensor.operators import register_dtensor_rules
from oarlock.tensor.patches import fill_from
from oarlock.tensor.planned import mark_planned

LINE, GRID = dist.ProcessMesh([2, 0, 1]), dist.ProcessMesh([[0, 1], [2, 3]])
STAGE = dist.ProcessMesh([1, 2])

#: Their results depend on where the tensor lies in memory.
UNLIKE = {"as_strided", "as_strided_copy", "as_strided_scatter", "resize_", "resize_as_", "stft"}
#: These take what cannot be distributed.
SKIPPED = re.compile("attention|sparse|linear_cross_entropy")
#: DTensor's own rules get these wrong.
MENDED = {"argmin", "cov", "gather", "imag", "nn.functional.group_norm", "norm.inf", "polar"}
MENDED |= {"nn.functional.soft_margin_loss", "quantile", "scatter_reduce.amin", "select", "t"}
MENDED |= {"_unsafe_masked_index", "svd_lowrank", "diagonal", "narrow", "unbind", "index_put"}


def by_dim(dim, tensor):
    return dist.shard_tensor(tensor, LINE, [Shard(dim) if tensor.dim() else Replicate()])


def on_grid(tensor):
    placements = [Shard(0), Shard(-1)] if tensor.dim() else [Replicate()] * 2
    return dist.shard_tensor(tensor, GRID, placements)


def as_terms(tensor):
    if tensor.dtype is not torch.float64 or not tensor.isfinite().all():
        return by_dim(0, tensor)
    # Each is exact, so the sum is.
    term = tensor * (2, -2, 1)[dist.get_rank()]
    return dtensors.wrap(term.contiguous().clone(), Layout(LINE, (Partial(),)), tensor.shape)


def planned(tensor):
    mark_planned(tensor)
    return tensor


def replicated(tensor):
    return dist.shard_tensor(tensor, dist.ProcessMesh(range(dist.get_world_size())), [Replicate()])


def in_groups(tensor):
    dims = [dim for dim, size in enumerate(tensor.shape) if size and size % 4 == 0]
    if not dims:
        return planned(dist.shard_tensor(tensor, GRID, [Replicate()] * 2))
    shape = [size // (1 + (dim == dims[0])) for dim, size in enumerate(tensor.shape)]
    layout = Layout(GRID, (Replicate(), grouped_shard(dims[0], 2)))
    fill_from(result := dtensors.wrap(tensor.new_empty(shape), layout, tensor.shape), tensor, "")
    return planned(result)


def on_stage(tensor):
    declare_stage_meshes([STAGE])
    return planned(dist.shard_tensor(tensor, STAGE, [Shard(0) if tensor.dim() else Replicate()]))


def mixed(tensor):
    """Give each operand a layout of its own, which all ranks choose alike from its values."""
    ways = [as_terms, as_maximum, *(functools.partial(by_dim, dim) for dim in range(tensor.dim()))]
    return random.Random(repr(tensor.flatten()[:3].tolist())).choice(ways)(tensor)


def as_maximum(tensor):
    if tensor.dtype is not torch.float64 or not tensor.isfinite().all():
        return dist.shard_tensor(tensor, LINE, [Replicate()])
    return dtensors.wrap(tensor - dist.get_rank(), Layout(LINE, (Partial("max"),)), tensor.shape)


LAYOUTS = {
    "first dim": (3, functools.partial(by_dim, 0)),
    "last dim": (3, functools.partial(by_dim, -1)),
    "grid": (4, on_grid),
    "partial": (3, as_terms),
    "mixed": (3, mixed),
    "groups": (4, in_groups),
    "stage": (3, on_stage),
}


def outcome(function, sample, lay_out, trains):
    """The results, the operands afterwards, and their gradients."""

    def leaf(tensor):
        if tensor.layout is not torch.strided:
            return tensor
        with torch.no_grad():
            new = lay_out(tensor.detach().clone(memory_format=torch.contiguous_format))
        return new.requires_grad_(trains and tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, leaf, ((sample.input, *sample.args), sample.kwargs))
    operands = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    torch.manual_seed(0)
    results = tree_leaves(function(*args, **kwargs))
    wholes = [dist.unshard_dtensor(x) if isinstance(x, DTensor) else x for x in results]
    terms = [x for x in wholes if torch.is_tensor(x) and x.requires_grad and not x.is_sparse]
    if terms:
        sum(x.abs().mul(torch.arange(x.numel()).view(x.shape)).sum() for x in terms).backward()
    elif not trains and torch.is_tensor(view := results[0]) and is_writable_view(view):
        view.fill_(3)
    afterwards = [(each.detach(), each.grad) for each in operands]
    return wholes if trains else None, tree_map_only(DTensor, dist.unshard_dtensor, afterwards)


def is_writable_view(tensor):
    return tensor._is_view() and 0 not in tensor.stride()


def differences(count, layout, names=None):
    warnings.simplefilter("ignore")
    register_dtensor_rules()
    found = []
    for info, _, index, sample in a_few_samples(count, names=names):
        if info.name in UNINITIALIZED | UNLIKE or SKIPPED.search(info.name):
            continue
        for function, trains in ((info.op, True), (info.op, False), (info.inplace_variant, False)):
            try:
                expected = outcome(function, sample, lambda x: x, trains)
            except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
                continue  # it has no such variant, or the sample does not fit that
            has_drawn = not torch.get_rng_state().equal(torch.manual_seed(0).get_state())
            try:
                if has_drawn and layout not in ("groups", "stage"):
                    expected = outcome(function, sample, replicated, trains)
                actual = outcome(function, sample, LAYOUTS[layout][1], trains)
                assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-5)
            except Exception as error:
                name = "in place" if function is not info.op else trains
                found.append(f"{info.full_name} {index} {name}: {error!r:.200}")
    return found


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["first dim", "grid"])
def test_operators_that_dtensor_gets_wrong(ranks, layout):
    assert ranks(LAYOUTS[layout][0], "shm").run(differences, 2, layout, MENDED)[0] == []


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operators_give_what_they_give_in_one_process(ranks, layout):
    assert ranks(LAYOUTS[layout][0], "shm").run(differences, 3, layout)[0] == []
