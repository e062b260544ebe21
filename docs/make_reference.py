"""Rewrites the API part of docs/reference.md from the docstrings. A test checks the result."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lswm_kernels
from lswm_kernels import models

PAGE = Path(__file__).with_name("reference.md")
_GLOSSARY = "## Glossary"  # from here on, the page is written by hand
_HEADING = "# API reference\n\nMade from the docstrings by `python docs/make_reference.py`.\n"


def page() -> str:
    public = {name: getattr(lswm_kernels, name) for name in lswm_kernels.__all__}
    public |= {f"models.{name}": getattr(models, name) for name in models.__all__}
    names = sorted(public, key=lambda name: (name != "Decoder", name.lower()))  # a base class first
    contents = ", ".join(f"[`{name}`](#{_anchor(name)})" for name in names)
    described: dict[Any, str] = {}  # a method that several classes share stands under the first
    entries = [part for name in names for part in _entry(name, public[name], described)]
    glossary = PAGE.read_text("utf-8").partition(_GLOSSARY)[2]
    return "\n".join([_HEADING, contents + "\n", *entries, _GLOSSARY + glossary])


def _entry(name: str, public: Any, described: dict[Any, str]) -> Iterator[str]:
    yield f"## `{name}`\n\n{_description(name, public)}"
    if not inspect.isclass(public):
        return
    ours = [base for base in public.__mro__ if base.__module__.startswith("lswm_kernels")]
    shared = []
    for member in sorted({member for base in ours for member in vars(base)}):
        method, title = getattr(public, member), f"{name}.{member}"
        if member.startswith("_") or not inspect.isroutine(method) or not method.__doc__:
            continue
        if (first := described.setdefault(method, title)) == title:
            yield f"### `{title}`\n\n{_description(member, method)}"
        else:
            shared.append(f"[`{member}`](#{_anchor(first)})")
    if shared:
        yield f"`{name}` also has {', '.join(shared)}.\n"


def _anchor(title: str) -> str:
    """Anchors ignore case, so `lswm` gets the second one of its name."""
    return "lswm-1" if title == "lswm" else title.lower().replace(".", "")


def _description(name: str, public: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(public).parameters.values()
        if parameter.name != "self"
    ]
    signature = textwrap.fill(
        f"{name}{inspect.Signature(parameters)}", 96, subsequent_indent="    "
    )
    return f"```text\n{signature}\n```\n\n{_markdown(inspect.cleandoc(public.__doc__))}\n"


def _markdown(docstring: str) -> str:
    """A section such as `Args:` becomes a bold title, and its `name: text` items a list."""
    text = re.sub(r"^(\w+):\n", r"**\1**\n\n", docstring, flags=re.MULTILINE)
    text = re.sub(r"^    (\*{0,2}\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^        ", "  ", text, flags=re.MULTILINE)
    return re.sub(r"(?<=\*\*\n\n)(    .*\n?)+", lambda body: textwrap.dedent(body[0]), text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
