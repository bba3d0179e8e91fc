"""What is stored of a table."""

from pathlib import Path

import pytest
import torch
from torch import optim

import oarlock
import oarlock.distributed as dist
from oarlock.sparse import contents

FIXTURE = Path(__file__).parent / "table-1"
IDS = torch.tensor([-(2**63), -3, 0, 5, 2**63 - 1])


def new(width=2):
    table = dist.SparseEmbedding(width, entry=dist.CountFilterEntry(2), seed=7, name="words")
    return {"table": table, "optimizer": optim.Adam(table.parameters(), 0.1)}


def stepped(state, ids):
    (rows := state["table"](ids)).sin().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return rows.detach()


def trained():
    """As the fixture was: three ids have a row, and two wait."""
    stepped(state := new(), IDS)
    stepped(state, IDS[:3])
    return state


def assert_goes_on_alike(state):
    expected = trained()
    assert state["table"].num_rows == 3
    for _ in range(3):
        torch.testing.assert_close(stepped(state, IDS), stepped(expected, IDS))


def test_version_1_opens():
    dist.load_state_dict(state := new(), FIXTURE)
    assert_goes_on_alike(state)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_table_of_many_parts_replaces_the_rows_that_were_there(
    tmp_path, monkeypatch, in_background
):
    monkeypatch.setattr(contents, "_PART_BYTES", 1)
    dist.save_state_dict(saved := trained(), tmp_path, async_save=in_background)
    stepped(saved, IDS)
    oarlock.clear_async_save_task_queue()
    stepped(state := new(), torch.tensor([9, 9]))
    dist.load_state_dict(state, tmp_path)
    assert_goes_on_alike(state)


def test_oarlock_save_has_the_rows(tmp_path):
    oarlock.save((table := trained()["table"]).state_dict(), tmp_path / "table.pdparams")
    (loaded := new()["table"]).load_state_dict(oarlock.load(tmp_path / "table.pdparams"))
    assert torch.equal(loaded.eval()(IDS), table.eval()(IDS))


def test_another_width_is_refused_and_nothing_is_lost():
    stepped(state := new(width=3), torch.tensor([9, 9]))
    with pytest.raises(oarlock.CheckpointError, match="width 3 here, but was saved with 2"):
        dist.load_state_dict(state, FIXTURE)
    assert state["table"].ids().tolist() == [9]
