"""Loading, shuffling and merging, on one rank and on several."""

from pathlib import Path

import pytest
import torch
from slot_files import EXAMPLE, LINE, SLOTS, examples_in, numbered, opened, text_of

import oarlock.distributed as dist
from oarlock.base.errors import SlotFormatError
from oarlock.distributed import fleet

EXAMPLES = numbered(range(50))


@pytest.fixture
def dataset(write):
    torch.manual_seed(0)
    return opened(write(text_of(EXAMPLES)))


def test_loading_adds_until_memory_is_released(dataset, write):
    dataset.set_filelist(write(LINE))
    dataset.load_into_memory()
    assert examples_in(dataset) == [*EXAMPLES, EXAMPLE]
    assert dataset.get_memory_data_size() == dataset.get_shuffle_data_size(fleet) == 51
    dataset.release_memory()
    assert dataset.get_memory_data_size() == 0
    with pytest.raises(RuntimeError, match="Call load_into_memory first"):
        iter(dataset)


def test_the_next_files_are_preloaded_during_a_pass(dataset, write):
    dataset.set_filelist(write(LINE))
    dataset.preload_into_memory(2)
    assert examples_in(dataset) == EXAMPLES
    with pytest.raises(RuntimeError, match="Call wait_preload_done first"):
        dataset.load_into_memory()
    dataset.release_memory()
    dataset.wait_preload_done()
    assert examples_in(dataset) == [EXAMPLE]
    with pytest.raises(RuntimeError, match="Nothing is being preloaded"):
        dataset.wait_preload_done()


def test_a_failed_load_keeps_what_was_held(dataset, write):
    dataset.set_filelist(write(LINE, "1 x"))
    dataset.preload_into_memory()
    for load in (dataset.wait_preload_done, dataset.load_into_memory):
        with pytest.raises(SlotFormatError):
            load()
    assert examples_in(dataset) == EXAMPLES


def test_slots_cannot_change_under_loaded_examples(dataset):
    with pytest.raises(RuntimeError, match="release_memory"):
        dataset.set_use_var(SLOTS[:2])
    dataset.update_settings(batch_size=40)
    assert [len(batch["label"]) for batch in dataset] == [40, 10]


def test_a_shuffle_keeps_examples_whole_and_follows_the_seed(dataset, monkeypatch):
    monkeypatch.setattr("oarlock.data.columns._STRIDE", 7)
    dataset.local_shuffle()
    first = examples_in(dataset)
    dataset.global_shuffle()
    second = examples_in(dataset)
    assert EXAMPLES != first != second
    assert sorted(first) == sorted(second) == EXAMPLES
    torch.manual_seed(0)
    dataset.release_memory()
    dataset.load_into_memory(is_shuffle=True)
    assert examples_in(dataset) == first


def test_slots_shuffle_scrambles_only_the_last_calls_slots(dataset):
    with pytest.raises(RuntimeError, match="fea_eval"):
        dataset.slots_shuffle(["words"])
    dataset.set_fea_eval(100)
    with pytest.raises(ValueError, match="Did you mean 'words'"):
        dataset.slots_shuffle(["word"])
    before = list(zip(*EXAMPLES, strict=True))
    for names in (["words"], ["dense", "weights"], []):
        dataset.slots_shuffle(names)
        after = zip(*examples_in(dataset), strict=True)
        for slot, old, new in zip(SLOTS, before, after, strict=True):
            assert (sorted(new), new != old) == (sorted(old), slot.name in names)


def test_leading_words_are_not_slots(write):
    assert examples_in(opened(write(f"1 row0 {LINE}"), parse_ins_id=True)) == [EXAMPLE]
    both = {"parse_ins_id": True, "parse_content": True}
    assert examples_in(opened(write(f"1 row0 1 title {LINE}"), **both)) == [EXAMPLE]
    with pytest.raises(SlotFormatError, match="line 1, its ins_id: it takes 1 value"):
        opened(write(f"2 row 0 {LINE}"), parse_ins_id=True)


def halves(example):
    """Two lines, which merge into it."""
    label, dense, words, weights = example
    parts = (label, (0, 0), words, (0,)), ((0,), dense, (0,), weights)
    return [f"1 id{label[0]} {text_of([each])}" for each in parts]


def test_lines_with_one_id_are_merged(write):
    lines = [line for example in EXAMPLES for line in halves(example)]
    unfit = [f"1 alone {LINE}", *[f"1 filled-twice {LINE}"] * 2]
    dataset = opened(write("".join(lines[::2] + unfit + lines[1::2])), merge_size=2)
    with pytest.warns(UserWarning, match="dropped 2 ids of 52: 1 without .* 1 with a sparse slot"):
        dataset.global_shuffle()
    with pytest.raises(RuntimeError, match="cannot be added to merged ones"):
        dataset.load_into_memory()
    assert sorted(examples_in(dataset)) == EXAMPLES


def shuffle_globally(texts, folder, **settings):
    """The rank's examples after each of two shuffles, and the number on all ranks."""
    torch.manual_seed(0)
    file = Path(folder, str(dist.get_rank()))
    file.write_text(texts[dist.get_rank()])
    dataset, shares = opened([file], **settings), []
    for _ in range(2):
        dataset.global_shuffle(fleet)
        shares.append(examples_in(dataset))
    return *shares, dataset.get_memory_data_size(fleet)


@pytest.mark.parametrize(
    "parts",
    [
        [range(30), range(30, 51)],
        [range(0, 99, 6), range(0), range(1, 99, 2)],  # the first has one value in every slot
        [range(0), range(1), range(0)],
    ],
)
def test_global_shuffle_loses_and_repeats_nothing(ranks, backend, parts, tmp_path):
    texts = [text_of(numbered(each)) for each in parts]
    everything = numbered(sorted(number for each in parts for number in each))
    answers = ranks(len(parts), backend).run(shuffle_globally, texts, tmp_path)
    first, second, totals = zip(*answers, strict=True)
    assert set(totals) == {len(everything)}
    for shares in (first, second):
        assert sorted(each for share in shares for each in share) == everything
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
    if len(everything) > 1:
        assert all({x[0][0] for x in share} & {*each} for share in first for each in parts if each)
        assert set(first[0]) != set(second[0])


@pytest.mark.parametrize("size", [2, 3])
def test_lines_on_different_ranks_are_merged(ranks, size, tmp_path):
    lines = [line for example in EXAMPLES for line in halves(example)]
    texts = ["".join(lines[rank::size]) for rank in range(size)]
    answers = ranks(size).run(shuffle_globally, texts, tmp_path, merge_size=2)
    assert sorted(each for _, share, _ in answers for each in share) == EXAMPLES


def test_ranks_with_other_slots_are_named(ranks):
    def on_each_rank():
        dataset = opened([], use_var=SLOTS[dist.get_rank() :])
        with pytest.raises(RuntimeError, match=r"same slots .* rank 0 has \['label.* rank 1 has"):
            dataset.global_shuffle(fleet)

    ranks(2).run(on_each_rank)
