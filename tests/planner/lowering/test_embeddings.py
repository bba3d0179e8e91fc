"""ZeRO 3 sends the rows that are looked up in a large table, and computes what one process does."""

import pytest
import torch
from torch import nn

import oarlock.distributed as dist
from oarlock.graph.program import meta_of, result_types

WORDS, WIDTH = 2**16 + 1, 65
AMP = {"enable": True, "dtype": "bfloat16"}
SETTINGS = {
    "plain": {},
    "micro-batches": {"pipeline": {"enable": True, "pp_degree": 1, "accumulate_steps": 2}},
    "autocast": {"amp": AMP},
    "cast table": {"amp": AMP | {"level": "o2"}},
}


def holds_whole_table(step, backward):
    calls = (x for x in step.dist_main_program().calls() if meta_of(x).backward <= backward)
    return any(x.shape == (WORDS, WIDTH) for node in calls for x in result_types(node) if x)


@pytest.mark.quick_with(way="plain")
@pytest.mark.parametrize("way", SETTINGS)
def test_no_rank_holds_the_whole_table(ranks, way):
    def on_each_rank():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(WORDS, WIDTH, padding_idx=0), nn.Linear(WIDTH, 3))
        strategy = dist.Strategy({"sharding": {"enable": True, "stage": 3}} | SETTINGS[way])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = dist.to_static(model, None, nn.MSELoss(), optimizer, strategy)
        for samples, length in ((7, 5), (8, 4), (2, 6)):
            ids = torch.randint(5, (samples, length)) * (WORDS // 4)
            step.verify(ids, torch.randn(samples, length, 3))
            if samples > 2:
                assert not holds_whole_table(step, backward=way != "cast table")

    ranks(3, "shm").run(on_each_rank)
