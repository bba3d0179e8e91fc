"""A strategy refuses settings that it would not carry out."""

import pytest
from torch import nn

import oarlock.distributed as dist


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"shardng": {}}, "Did you mean 'sharding'"),
        ({"amp": {"dtyp": "bfloat16"}}, "Did you mean 'amp.dtype'"),
        ({"sharding": {"stage": 4}}, "sharding.stage to 4"),
        ({"memory_limit": "lots"}, "4GiB"),
        ({"pipeline": {"enable": True, "schedule_mode": "1F1"}}, "Did you mean '1F1B'"),
        ("full", "must be a dict"),
    ],
)
def test_a_strategy_refuses_what_it_would_not_do(config, words):
    with pytest.raises(ValueError, match=words):
        dist.Strategy(config)


def test_strategies_share_nothing_and_a_forgotten_enable_is_noticed(ranks):
    first, second = dist.Strategy(), dist.Strategy()
    first.sharding.stage = 3
    first.recompute.layers.append("0")
    assert (second.sharding.stage, second.recompute.layers) == (1, [])
    with pytest.raises(ValueError, match="is a section"):
        first.sharding = None

    def on_each_rank():
        with pytest.warns(UserWarning, match="sharding has settings"):
            dist.to_static(nn.Linear(1, 1), strategy=first)

    ranks(1, "shm").run(on_each_rank)
