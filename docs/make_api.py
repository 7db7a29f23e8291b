"""Writes docs/api.md from the docstrings of the public names: python docs/make_api.py"""

import ast
import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import bipcl
import bipcl_kernels

PAGE = Path(__file__).with_name("api.md")
PACKAGES = (bipcl_kernels, bipcl)
INTRODUCTION = """# API reference

This page lists every public name of the two packages. `python docs/make_api.py` writes it from their docstrings.
Shapes stand in square brackets: [N, d] is a matrix, and [..., d] has any leading dimensions.
A layer's arguments mean what they mean in its function. For examples, see [ops](ops.md), [training](training.md) and
[serving](serving.md). The classes for [RecTools](rectools.md) and [sentence-transformers](integrations.md) have those
libraries' own interfaces."""


def page() -> str:
    contents, sections = [], []
    for package in PACKAGES:
        members = {name: getattr(package, name) for name in package.__all__}
        names = sorted(members, key=lambda name: (inspect.isclass(members[name]), name))
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        contents.append(textwrap.fill(f"- `{package.__name__}`: {links}", width=120, subsequent_indent="  "))
        sections += [f"## {package.__name__}", markdown(package)]
        for name in names:
            sections += [f"### {name}", *entry(name, members[name])]
    return "\n\n".join(filter(None, [INTRODUCTION, "\n".join(contents), *sections])) + "\n"


def entry(name: str, member: Any) -> Iterator[str]:
    if not inspect.isclass(member):
        yield from (signature(name, member), markdown(member))
        return
    if inspect.isfunction(member.__init__) and not dataclasses.is_dataclass(member):
        yield signature(name, member.__init__)
    yield markdown(member)
    for method_name, method in methods(member).items():
        yield f"#### {name}.{method_name}"
        if isinstance(method, property | functools.cached_property):
            yield f"A property. {markdown(method)}".strip()
        else:
            function = inspect.unwrap(method)
            yield signature(method_name if inspect.isfunction(method) else f"{name}.{method_name}", function)
            yield markdown(function)


def methods(owner: type) -> dict[str, Any]:
    """`forward`, and the public methods and properties that our packages define and describe."""
    our_bases = [base for base in reversed(owner.__mro__) if base.__module__.startswith("bipcl")]
    members = {name: member for base in our_bases for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if (inspect.isroutine(member) or isinstance(member, property))
        and not name.startswith("_")
        and (member.__doc__ or name == "forward")
    }


def signature(name: str, function: Callable[..., Any]) -> str:
    """As it is written in the source. `inspect.signature` would print types differently with each version of numpy."""
    source = textwrap.dedent(inspect.getsource(function))
    definition: Any = ast.parse(source).body[0]
    header = "\n".join(source.splitlines()[definition.lineno - 1 : definition.returns.end_lineno])
    header = re.sub(r"\b(self|cls)\b,?\s*", "", header[header.index("(") : header.rindex(":")], count=1)
    if definition.name == "__init__":
        header = header.removesuffix(" -> None")
    return f"```py\n{name}{header}\n```"  # Blocks that are marked "python" are run by the tests.


def markdown(member: Any) -> str:
    """The member's own docstring, with its "Args:" and "Attributes:" as lists."""

    def as_list(section: re.Match[str]) -> str:
        title = "Arguments" if section[1] == "Args" else section[1]
        items = re.split(r"\n(?=\S)", textwrap.dedent(section[2]).strip())
        pairs = (item.split(": ", 1) for item in items)
        return f"{title}:\n\n" + "".join(f"- `{name}`: {meaning}\n" for name, meaning in pairs)

    docstring = inspect.cleandoc(member.__doc__ or "")
    return re.sub(r"^(Args|Attributes):\n((?: +.*\n?)+)", as_list, docstring, flags=re.MULTILINE).strip()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
