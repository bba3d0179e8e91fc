"""The API reference has the public modules, and words for all that it shows."""

import inspect
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PUBLIC = runpy.run_path(str(ROOT / "tests" / "test_api.py"))["PUBLIC"]
REFERENCE = runpy.run_path(str(ROOT / "docs" / "reference.py"))


@pytest.fixture(scope="module")
def pages():
    return REFERENCE["pages"]()


def test_it_has_the_pinned_modules_and_besides_only_paddles_submodules(pages):
    assert PUBLIC.keys() <= pages.keys()
    others = pages.keys() - PUBLIC.keys()
    assert [x for x in others if not x.startswith(("oarlock.fluid.", "oarlock.framework."))] == []


def test_every_public_method_and_property_has_a_docstring(pages):
    classes = {each.obj: each for page in pages.values() for each in page.classes}
    assert [
        member.fullname
        for each in classes.values()
        for member in each.own_members
        if not member.name.startswith("_")
        and (
            member.kind == "function"
            or isinstance(inspect.getattr_static(each.obj, member.name, None), property)
        )
        and not member.docstring
    ] == []


def test_it_shows_names_that_are_lazy_renamed_or_inherited(pages, tmp_path):
    REFERENCE["write"]({x: pages[x] for x in ("oarlock.static", "oarlock.distributed")}, tmp_path)
    assert 'id="Program.global_block"' in (tmp_path / "oarlock/static.html").read_text("utf-8")
    distributed = (tmp_path / "oarlock/distributed.html").read_text("utf-8")
    assert 'id="DistModel.verify"' in distributed
    assert 'id="InMemoryDataset.set_filelist"' in distributed
