"""A program's nodes have typed metadata, which survives copying, rewriting and pickling."""

import pickle
import re
from pathlib import Path

import pytest
import torch
from captured_models import Net, captured

import oarlock
from oarlock.graph.program import InputRole, NodeMeta, meta_of, update_meta
from oarlock.graph.rewriter import GraphRewriter


def metas_of(program):
    return [meta_of(node) for node in program.graph.nodes]


@pytest.fixture
def program():
    return captured(Net(lambda self, x: self.layer(x).max(-1).values + torch.rand(()))).program


def test_capture_fills_in_the_metadata(program):
    weight = meta_of(program.inputs["layer.weight"])
    assert (weight.key, weight.role, weight.type.shape) == (
        "layer.weight",
        InputRole.PARAMETER,
        (4, 4),
    )
    calls = {node.name: meta_of(node) for node in program.calls()}
    assert (calls["addmm"].layer, calls["addmm"].backward) == ("layer", False)
    assert (calls["mm"].span, calls["mm"].backward) == (calls["addmm"].span, True)
    assert (calls["uniform"].draw, calls["addmm"].draw) == (0, None)


def test_a_change_to_a_copy_leaves_the_original_alone(program):
    before, copy = metas_of(program), program.copy()
    update_meta(next(copy.calls()), layer="elsewhere")
    assert metas_of(program) == before != metas_of(copy)


def test_a_misspelt_field_is_an_error(program):
    with pytest.raises((ValueError, TypeError), match="bakward"):
        update_meta(next(program.calls()), bakward=True)


def test_a_pickled_program_comes_back_whole(program):
    again = pickle.loads(pickle.dumps(program))
    assert (str(again), metas_of(again)) == (str(program), metas_of(program))


def test_a_rewriter_that_only_copies_writes_the_same_program(program):
    rewriter = GraphRewriter(program)
    for node in program.inputs.values():
        rewriter.copy_input(node)
    for node in program.calls():
        rewriter.copy_call(node, meta_of(node))
    copy = rewriter.finish(program.outputs)
    assert (str(copy), metas_of(copy)) == (str(program), metas_of(program))


def test_no_code_keeps_metadata_under_a_string_key(program):
    """`"key" in node.meta` would be false without any error."""
    assert all([*node.meta] == [NodeMeta] for node in program.graph.nodes)
    by_string = re.compile(r"""\.meta(\[|\.get\()["']|["'] (not )?in [\w.\[\]]+\.meta\b""")
    sources = Path(oarlock.__file__).parent.rglob("*.py")
    assert [each.name for each in sources if by_string.search(each.read_text("utf-8"))] == []
