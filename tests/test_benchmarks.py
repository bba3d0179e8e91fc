"""CI does not run the benchmarks, so this checks that they have not fallen behind the source."""

import ast
import importlib
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = sorted(ROOT.glob("benchmarks/**/*.py"))


def nodes_of(kind):
    trees = (ast.parse(each.read_text()) for each in FILES)
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def test_every_name_that_they_import_from_oarlock_exists():
    imports = {ast.unparse(x) for x in nodes_of(ast.ImportFrom) if x.module.startswith("oarlock")}
    assert imports
    for statement in imports:
        exec(statement, {})


def test_every_worker_is_started_by_some_suite():
    texts = {str(each.value) for each in nodes_of(ast.Constant)}
    workers = {str(x.relative_to(ROOT / "benchmarks")) for x in FILES if x.parent.name == "workers"}
    assert {each for each in texts if "/workers/" in each} == workers


@pytest.mark.thorough
def test_every_suite_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    for name in runpy.run_path(str(ROOT / "benchmarks/__main__.py"))["SUITES"]:
        suite = importlib.import_module(f"benchmarks.{name}")
        assert hasattr(suite, "results") != hasattr(suite, "table")
