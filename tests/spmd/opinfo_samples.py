"""PyTorch's own samples of its operators, each as its OpInfo, dtype, index and arguments."""

import functools
import operator
import random
from unittest import mock

import numpy as np
import pytest
import torch

HELPERS = "torch.testing._internal.common_methods_invocations"

#: Their results' values are not defined.
UNINITIALIZED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
UNINITIALIZED |= {"new_empty_strided"}


@functools.cache
def opinfos():
    # The import freezes `torch.backends`' flags and seeds the generator, for other tests too.
    with torch.backends.__allow_nonbracketed_mutation(), torch.random.fork_rng([]):
        return pytest.importorskip(HELPERS, exc_type=ImportError).op_db


def a_few_samples(count, dtype=None, names=None):
    """So many of each operator, with dims to shard if it has such."""
    for info in (each for each in opinfos() if names is None or each.full_name in names):
        samples = _samples_of(info, dtype or _main_dtype(info))
        large = [each for each in samples if _has_a_dim_to_shard(each[-1].input)] or samples
        yield from random.Random(info.full_name).sample(large, min(len(large), count))


def all_samples():
    for info in opinfos():
        yield from _samples_of(info, _main_dtype(info))
        # The dtype seldom matters but to casts and to sums, so a few samples do for the others.
        for other in (torch.int64, torch.bool, torch.complex128):
            yield from _samples_of(info, other)[::16]


def without_reseeding():
    """Random operators' samples reseed the generator, which a captured step may not do."""
    return mock.patch(f"{HELPERS}.wrapper_set_seed", operator.call)


def _samples_of(info, dtype):
    if dtype not in info.supported_dtypes("cpu") or info.name.startswith("jiterator"):  # CUDA's
        return []
    trains = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    # `sample_inputs` walks the stack at each call, which takes longer than the checks do.
    samples = info.sample_inputs_func(info, "cpu", dtype, trains)
    return [(info, dtype, *each) for each in enumerate(samples)]


def _main_dtype(info):
    dtypes = torch.float64, torch.float32, torch.complex128, torch.int64
    return next((each for each in dtypes if each in info.supported_dtypes("cpu")), None)


def _has_a_dim_to_shard(first):
    return isinstance(first, torch.Tensor) and first.dim() > 1 and first.numel() > 3
