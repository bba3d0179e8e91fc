"""The API reference has the public modules, and words for all that it shows."""

import inspect
import json
import runpy
import subprocess
import sys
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


def test_it_shows_names_that_are_lazy_renamed_or_inherited(pages):
    static, distributed = (
        REFERENCE["markdown_of"](pages[f"oarlock.{each}"]) for each in ("static", "distributed")
    )
    assert "{py:class} Program(" in static
    assert "{py:method} verify(" in distributed
    assert "{py:method} set_filelist(" in distributed


@pytest.mark.jobs
@pytest.mark.timeout(600)
def test_one_search_covers_the_manual_and_the_reference(tmp_path):
    subprocess.run([sys.executable, ROOT / "docs/build_site.py", tmp_path], check=True)
    script = (tmp_path / "searchindex.js").read_text("utf-8")
    index = json.loads(script.removeprefix("Search.setIndex(").removesuffix(")"))
    pages = {str(x.relative_to(ROOT).with_suffix("")) for x in ROOT.glob("docs/**/*.md")}
    assert pages <= set(index["docnames"])
    assert "verify" in [name for *_, name in index["objects"]["oarlock.distributed.DistModel"]]
