"""A distributed tensor's random values are the same in any layout, and on one rank."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import oarlock.distributed as dist
from oarlock.distributed import Partial, ProcessMesh, Replicate, Shard
from oarlock.distributed import unshard_dtensor as whole

DRAWS = [
    *(F.dropout, F.dropout1d, lambda x: F.alpha_dropout(x, training=True)),
    lambda x: torch.native_dropout(x, 0.3, True)[0],
    lambda x: F.dropout(x.permute(2, 0, 1)),
    lambda x: F.rrelu(x - 0.5, training=True),
    lambda x: x * F.gumbel_softmax(x, hard=True),
    lambda x: x * torch.bernoulli(x.detach()),
    lambda x: x * torch.randint_like(x, 9) * torch.randn_like(x),
    lambda x: x * torch.normal(x.detach(), torch.ones(7)),
    lambda x: x * torch.poisson(x.detach()),
]
INITIALISERS = [
    *(nn.init.normal_, nn.init.kaiming_uniform_, nn.init.trunc_normal_),
    lambda x: (x[1:, 1].normal_(), x)[1],
]
LAYOUTS = {
    3: [([2, 0, 1], [each]) for each in (Shard(0), Shard(1), Shard(2), Replicate(), Partial())],
    4: [([[0, 1], [2, 3]], [Shard(2), each]) for each in (Shard(0), Shard(2), Replicate())],
}


def outcomes(ranks, placements):
    """Only rank 0 has the seed 0."""
    mesh, values = ProcessMesh(ranks), torch.linspace(0, 1, 70).view(5, 2, 7)
    torch.manual_seed(dist.get_rank())
    trained = []
    for draw in DRAWS:
        x = dist.shard_tensor(values, mesh, placements, stop_gradient=False)
        (result := whole(draw(x))).sum().backward()
        trained.append((result.detach(), whole(x.grad)))
    return trained, [
        whole(each(dist.shard_tensor(values, mesh, placements))) for each in INITIALISERS
    ]


@pytest.mark.quick_with(size=3)
@pytest.mark.parametrize("size", LAYOUTS)
def test_any_layout_gives_the_values_of_one_rank(ranks, size):
    ((trained, initialised),) = ranks(1).run(outcomes, [0], [Replicate()])
    for layout in LAYOUTS[size]:
        for each in ranks(size, "shm").run(outcomes, *layout):
            assert_close(each[0], trained)
            assert_close(each[1], initialised, rtol=0, atol=0)


def test_a_rank_initialises_only_its_shard_and_one_outside_the_mesh_keeps_in_step(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        weight = dist.shard_tensor(torch.zeros(64, 64), ProcessMesh([1, 2]), [Shard(1)])
        with torch.profiler.profile(profile_memory=True) as profiled:
            nn.init.normal_(weight)
        events = profiled.profiler.kineto_results.events()
        assert max(x.nbytes() for x in events if x.name() == "[memory]") <= weight.nbytes // 2
        return torch.rand(1).item()

    assert len(set(ranks(3, "shm").run(on_each_rank))) == 1
