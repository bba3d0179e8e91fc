"""Every Python block in the docs runs, and every link leads somewhere."""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
from building import fresh

import oarlock.fluid as fluid
from oarlock.spmd.rules.rule import RULES

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
#: The blocks of this page form one script, and each is followed by what it prints.
WALKTHROUGH = ROOT / "docs/architecture.md"


def python_blocks(page):
    """A diff stands for the script that it leaves."""
    for language, block in re.findall(r"```(python|diff)\n(.*?)```", page.read_text(), re.S):
        yield re.sub(r"^(-.*\n|[+ ])", "", block, flags=re.M) if language == "diff" else block


BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    if page != WALKTHROUGH
    for number, block in enumerate(python_blocks(page), 1)
}


def run_example(code):
    """As in a new process, whose default programs would be empty."""
    with fresh(), fluid.dygraph.guard():
        exec(code, {})


@pytest.mark.jobs
@pytest.mark.parametrize("name", BLOCKS)
def test_example(name, ranks, tmp_path, monkeypatch, save_tiny_llama):
    source = BLOCKS[name]
    if "__main__" in source:
        (tmp_path / "example.py").write_text(source)
        subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True, timeout=100)
    elif test := re.search(r"def (test_\w+)\(ranks\)", source):
        exec(source, names := {})
        names[test[1]](ranks)
    else:
        for size in (1, 3):
            (folder := tmp_path / str(size)).mkdir()
            monkeypatch.chdir(folder)
            for model in re.findall(r'"(HuggingFaceTB/.*?)"', source):  # a folder takes its place
                save_tiny_llama(model)
            ranks(size).run(run_example, compile(source, name, "exec"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        target = page.parent / path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def printed_by(name):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_example(BLOCKS[name])
    return output.getvalue()


def test_the_walkthrough_prints_what_it_shows(monkeypatch):
    # The page registers a sharding rule, which the other tests are not to see.
    monkeypatch.setattr("oarlock.spmd.rules.rule.RULES", rules := dict(RULES))
    monkeypatch.setattr("oarlock.spmd.rules.RULES", rules)
    text, names = WALKTHROUGH.read_text(), {}
    pairs = re.findall(r"```python\n([^`]*)```\n\n```text\n(.*?)```", text, re.S)
    assert len(pairs) == text.count("```python") > 0
    for block, shown in pairs:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(block, names)
        assert output.getvalue() == shown


def losses_in(text):
    return [float(each) for each in re.findall(r"^epoch \d: loss (\S+)", text, re.M)]


@pytest.mark.jobs
def test_the_tutorials_scripts_print_the_losses_that_it_shows(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, sharded, resumable = (
        losses_in(ranks(size).run(printed_by, f"tutorial.md-{number}")[0])
        for size, number in ((1, 1), (3, 2), (3, 4))
    )
    shown = losses_in((ROOT / "docs/tutorial.md").read_text())
    assert plain + sharded == pytest.approx(shown, abs=0.002)
    assert resumable == sharded
    assert losses_in(ranks(2).run(printed_by, "tutorial.md-4")[0]) == sharded[-1:]
