"""This module writes the API reference as Markdown, from the public modules' docstrings."""

import importlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from enum import Enum
from types import ModuleType
from typing import get_type_hints

import pydantic
from pdoc import doc, docstrings

#: These are public, and so is each module that a public one lists in its `__all__`.
ROOTS = (
    "oarlock",
    "oarlock.cluster",
    "oarlock.data.generators",
    "oarlock.distributed",
    "oarlock.fluid",
    "oarlock.framework",
    "oarlock.integrations.lightning",
    "oarlock.integrations.transformers",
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
    # Most base classes have no page of their own, to which an entry could link.
    shown.own_members = [
        each for each in shown.members.values() if each.taken_from[0].startswith("oarlock")
    ]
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
    return page


def pages() -> dict[str, doc.Module]:
    roots = map(importlib.import_module, ROOTS)
    modules = {each.__name__: each for root in roots for each in with_submodules(root)}
    return {name: page_of(modules[name]) for name in sorted(modules)}


def prose_of(member: doc.Doc) -> str:
    text = docstrings.google(member.docstring)
    return re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.M)


def shortened(code: object) -> str:
    """Put a signature or a type on one line, without the modules that its classes come from."""
    return re.sub(r"\b([a-z_]+\.)+(?=[A-Z])", "", " ".join(str(code).split()))


def listed_members(shown: doc.Class) -> list[doc.Doc]:
    """An attribute is public if it has a docstring, or is a field of a record or an enum."""
    has_fields = is_dataclass(shown.obj) or issubclass(shown.obj, pydantic.BaseModel | Enum | tuple)
    named = (x for x in shown.own_members if not x.name.startswith("_") or x.name == "__call__")
    return [each for each in named if each.docstring or has_fields]


def entry_of(member: doc.Doc, is_in_class: bool = False) -> str:
    """Return the Sphinx directive that describes a name, and so adds it to the search index."""
    kind, signature, options = "attribute" if is_in_class else "data", "", ""
    body = [prose_of(member)]
    if isinstance(member, doc.Class):
        kind = "exception" if issubclass(member.obj, BaseException) else "class"
        if (constructor := member.members.get("__init__")) in member.own_members:
            signature = shortened(constructor.signature_without_self)
            body.append(prose_of(constructor))
        body += [entry_of(each, is_in_class=True) for each in listed_members(member)]
    elif isinstance(member, doc.Function):
        kind = "method" if is_in_class else "function"
        signature = shortened(member.signature_without_self if is_in_class else member.signature)
    elif member.annotation_str:
        options = f":type{shortened(member.annotation_str)}\n"
    fence = "`" * (4 if is_in_class else 5)  # an outer fence must be the longer one
    return "\n\n".join([f"{fence}{{py:{kind}}} {member.name}{signature}\n{options}", *body, fence])


def markdown_of(page: doc.Module) -> str:
    entries = [entry_of(x) for x in page.members.values() if not isinstance(x, doc.Module)]
    heading = f"# `{page.fullname}`", f"```{{py:module}} {page.fullname}\n```"
    return "\n\n".join([*heading, prose_of(page), *entries]) + "\n"
