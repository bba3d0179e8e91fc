"""`BoxPSDataset`. The tests of sparse tables train through its passes."""

from pathlib import Path

import pytest
import torch
from slot_files import opened

import oarlock.distributed as dist
from oarlock.base.errors import SlotFormatError
from oarlock.distributed import fleet

#: Search n has shown n adverts.
ADVERTS = [(search, rank) for rank in range(1, 6) for search in range(rank, 6)]
SETTINGS = {
    "use_var": [dist.Slot("advert", [2], "int64")],
    "parse_logkey": True,
    "enable_pv_merge": True,
    "merge_by_sid": True,
    "rank_offset": "rank_offset",
    "pv_batch_size": 2,
}


def line(search, rank, channel=222):
    return f"1 {'x' * 11}{channel:03x}{rank:02x}{2**64 - search * 6:016x} 2 {search} {rank}\n"


def adverts_in(dataset):
    return [[tuple(each) for each in batch["advert"].tolist()] for batch in dataset]


@pytest.fixture
def dataset(write):
    torch.manual_seed(0)
    return opened(write("".join(line(*each) for each in ADVERTS)), "BoxPSDataset", **SETTINGS)


def test_batches_have_whole_page_views_in_the_join_phase(dataset):
    assert dataset.get_pv_data_size() == 0
    for regroup in (dataset.preprocess_instance, dataset.local_shuffle):
        regroup()
        batches = adverts_in(dataset)
        assert dataset.get_pv_data_size() == 5
        assert [len({search for search, _ in batch}) for batch in batches] == [2, 2, 1]
        assert sorted(each for batch in batches for each in batch) == sorted(ADVERTS)
    dataset.set_current_phase(0)
    assert [*map(len, adverts_in(dataset))] == [3] * 5
    dataset.set_current_phase(1)
    dataset.postprocess_instance()
    assert ([*map(len, adverts_in(dataset))], dataset.get_pv_data_size()) == ([3] * 5, 0)


def test_without_merge_by_sid_each_example_is_a_page_view(dataset):
    dataset.set_merge_by_sid(False)
    dataset.preprocess_instance()
    assert ([*map(len, adverts_in(dataset))], dataset.get_pv_data_size()) == ([2] * 7 + [1], 15)


def test_rank_offset_points_at_the_pages_top_adverts(dataset, write):
    dataset.set_filelist(write(line(6, 1, channel=5)))
    dataset.preprocess_instance()
    dataset.load_into_memory()
    for batch, adverts in zip(dataset, adverts_in(dataset), strict=True):
        for (search, rank), found in zip(adverts, batch["rank_offset"].tolist(), strict=True):
            expected = [-1] * 7
            if rank <= 3 and search != 6:
                expected[0] = rank
                for top in range(1, min(search, 3) + 1):
                    expected[2 * top - 1 : 2 * top + 1] = top, adverts.index((search, top))
            assert found == expected


def test_no_examples_make_no_page_views():
    dataset = opened([], "BoxPSDataset", **SETTINGS)
    dataset.preprocess_instance()
    assert (list(dataset), dataset.get_pv_data_size()) == ([], 0)


def test_global_shuffle_gathers_each_search_on_one_rank(ranks, tmp_path):
    def on_each_rank():
        file = Path(tmp_path, str(rank := dist.get_rank()))
        file.write_text("".join(line(*each) for each in ADVERTS[rank::3]))
        dataset = opened([file], "BoxPSDataset", **SETTINGS)
        dataset.global_shuffle(fleet)
        return [each for batch in adverts_in(dataset) for each in batch]

    shares = ranks(3).run(on_each_rank)
    assert sorted(each for share in shares for each in share) == sorted(ADVERTS)
    assert sum(len({search for search, _ in share}) for share in shares) == 5
    assert max(map(len, shares)) < len(ADVERTS)


def test_a_bad_log_key_is_named(write):
    with pytest.raises(SlotFormatError, match=r"part-0\.txt, line 3, its logkey: 'short' is not"):
        opened(write(f"{line(1, 1)}\n1 short 2 1 1\n"), "BoxPSDataset", **SETTINGS)


def test_calls_out_of_turn_are_refused(dataset):
    with pytest.raises(RuntimeError, match="Call begin_pass first"):
        dataset.end_pass(False)
    dataset.begin_pass()
    with pytest.raises(RuntimeError, match="Call end_pass first"):
        dataset.begin_pass()
    dataset.end_pass(False)
    with pytest.raises(ValueError, match="phase is 1"):
        dataset.set_current_phase(2)
    dataset.preprocess_instance()
    with pytest.raises(RuntimeError, match="Call postprocess_instance first"):
        dataset.set_merge_by_sid(False)
    with pytest.raises(RuntimeError, match="needs parse_logkey"):
        opened([], "BoxPSDataset", enable_pv_merge=True).preprocess_instance()
