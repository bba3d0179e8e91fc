"""Build the manual and the API reference as one site: `python docs/build_site.py FOLDER`.

The pages are plain Markdown, which reads as well in the repository. Sphinx works on a copy of them,
to which the navigation is added from the README's table of pages.
"""

import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

import reference
from sphinx.cmd.build import build_main

ROOT = Path(__file__).parents[1]
SETTINGS = {
    "project": "oarlock",
    "html_title": "oarlock",
    "html_theme": "furo",
    "html_show_copyright": False,
    "extensions": ["myst_parser"],
    "myst_heading_anchors": 4,
    "add_module_names": False,
    "python_maximum_signature_line_length": 90,
    # A docstring's sections skip heading levels, and Paddle has some classes in several modules.
    "suppress_warnings": ["myst.header", "ref.python"],
}


def toctree(pages: Iterable[str], *options: str) -> str:
    return "\n".join(["\n```{toctree}", *options, "", *pages, "```\n"])


def with_navigation(readme: str) -> str:
    """Each bold cell of the table of pages starts a section of the sidebar."""
    sections = re.findall(r"^\| \*\*(.*?)\*\* (.*\n(?:\| \| .*\n)*)", readme, re.M)
    links = ((name, re.findall(r"\| \[(.*?)\]\((.*?)\) \|", rows)) for name, rows in sections)
    return readme + "".join(
        toctree(
            (f"{title.replace('`', '')} <{path}>" for title, path in pages),
            ":hidden:",
            f":caption: {name}",
        )
        for name, pages in links
    )


def write_sources(folder: Path) -> None:
    for name in ("docs", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    readme = (ROOT / "README.md").read_text("utf-8")
    (folder / "index.md").write_text(with_navigation(readme), "utf-8")
    (folder / "conf.py").write_text("".join(f"{k} = {x!r}\n" for k, x in SETTINGS.items()))

    pages = reference.pages()
    (folder / "docs/api").mkdir()
    for name, page in pages.items():
        (folder / f"docs/api/{name}.md").write_text(reference.markdown_of(page), "utf-8")
    with (folder / "docs/api.md").open("a", encoding="utf-8") as api:
        api.write(toctree((f"api/{name}.md" for name in pages), ":titlesonly:"))


def build(site: Path) -> int:
    """Return Sphinx's exit code. A broken link, or a page that the README omits, is an error."""
    with tempfile.TemporaryDirectory() as folder:
        write_sources(sources := Path(folder, "sources"))
        options = ["--quiet", "--fail-on-warning", "--doctree-dir", f"{folder}/cache"]
        return build_main([*options, str(sources), str(site)])


if __name__ == "__main__":
    # NetworkX's classes are generic only to a type checker.
    warnings.filterwarnings("ignore", "Error parsing type annotation nx")
    if code := build(site := Path(sys.argv[1])):
        sys.exit(code)
    print(f"Open {site / 'index.html'}")
