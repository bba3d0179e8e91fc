"""Builds the API reference from the docstrings: `python docs/reference.py FOLDER`."""

import importlib
import inspect
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import get_type_hints

import pydantic
from pdoc import doc, render

#: These are public, and so is each module that a public one lists in its `__all__`.
ROOTS = (
    "oarlock",
    "oarlock.cluster",
    "oarlock.data.generators",
    "oarlock.distributed",
    "oarlock.fluid",
    "oarlock.framework",
    "oarlock.planner",
    "oarlock.static",
    "oarlock.testing",
)


def with_submodules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name in module.__all__:
        # pdoc reads a module's dict, which lacks the names that are imported on first use.
        setattr(module, name, member := getattr(module, name))
        if inspect.ismodule(member):
            yield from with_submodules(member)


def completed(shown: doc.Class) -> doc.Class:
    # Most base classes have no page of their own, to which pdoc could link.
    shown.own_members = [
        each for each in shown.members.values() if each.taken_from[0].startswith("oarlock")
    ]
    shown.inherited_members = {}
    if issubclass(shown.obj, pydantic.BaseModel):
        plain_types = get_type_hints(shown.obj)  # without their validators
        for name in shown.obj.model_fields:
            shown.members[name].annotation = plain_types[name]
    return shown


def page_of(module: ModuleType) -> doc.Module:
    page = doc.Module(module)
    for name, member in page.members.items():
        if inspect.isclass(value := getattr(module, name)):
            # pdoc takes a class under another name for a variable.
            page.members[name] = completed(
                doc.Class(module.__name__, name, value, member.taken_from)
            )
        elif isinstance(member, doc.Function):
            # They are internal, and pdoc cannot parse a function that comes from a table.
            member.decorators = []
    return page


def pages() -> dict[str, doc.Module]:
    roots = map(importlib.import_module, ROOTS)
    modules = {each.__name__: each for root in roots for each in with_submodules(root)}
    return {name: page_of(modules[name]) for name in sorted(modules)}


def write(pages: dict[str, doc.Module], folder: Path) -> None:
    render.configure(docformat="google", show_source=False)
    files = {
        f"{name.replace('.', '/')}.html": render.html_module(page, pages)
        for name, page in pages.items()
    }
    files |= {"index.html": render.html_index(pages), "search.js": render.search_index(pages)}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


if __name__ == "__main__":
    # NetworkX's classes are generic only to a type checker.
    warnings.filterwarnings("ignore", "Error parsing type annotation nx")
    write(pages(), folder := Path(sys.argv[1]))
    print(f"Open {folder / 'index.html'}")
