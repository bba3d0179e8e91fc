"""A round brings each tensor whole to its owner and back, from any layout."""

import pytest
import torch
from torch.testing import assert_close

import oarlock.distributed as dist
from oarlock.parallel.update.owners import Distribution, OwnerRound
from oarlock.tensor._torch import grouped_shard, local_of
from oarlock.tensor.dtensors import wrap
from oarlock.tensor.gather import whole_value
from oarlock.tensor.layout import Layout

TENSORS = [
    ((5, 12), (dist.Shard(0), grouped_shard(1, 3))),
    ((3, 7), (dist.Replicate(), dist.Shard(1))),
    ((3, 2), (dist.Shard(0), dist.Shard(0))),  # this leaves a rank nothing
    ((2, 3), (dist.Replicate(), dist.Replicate())),
]


@pytest.mark.thorough
@pytest.mark.parametrize("count", [3, 4])
def test_there_and_back(ranks, backend, count):
    def on_each_rank():
        torch.manual_seed(0)
        mesh, tensors = dist.ProcessMesh([[3, 1], [0, 2]]), TENSORS[:count]
        wholes = [torch.randn(shape) for shape, _ in tensors]
        spread = [Distribution(Layout(mesh, x), torch.Size(shape)) for shape, x in tensors]
        owners, own = OwnerRound(range(4), spread), [*wholes, None][dist.get_rank()]
        shards = owners.scatter(own, wholes[0])
        distributed = [wrap(shard, *each) for shard, each in zip(shards, spread, strict=True)]
        assert_close([*map(whole_value, distributed)], wholes)
        assert_close(owners.gather([*map(local_of, distributed)]), own)

    ranks(4, backend).run(on_each_rank)
