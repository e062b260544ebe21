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
    names = sorted(public, key=str.lower)
    # Anchors ignore case, so `lswm` gets the second one of its name.
    anchors = {name: name.lower().replace(".", "") for name in names} | {"lswm": "lswm-1"}
    contents = ", ".join(f"[`{name}`](#{anchors[name]})" for name in names)
    entries = [part for name in names for part in _entry(name, public[name])]
    glossary = PAGE.read_text("utf-8").partition(_GLOSSARY)[2]
    return "\n".join([_HEADING, contents + "\n", *entries, _GLOSSARY + glossary])


def _entry(name: str, public: Any) -> Iterator[str]:
    yield f"## `{name}`\n\n{_description(name, public)}"
    if not inspect.isclass(public):
        return
    ours = [base for base in public.__mro__ if base.__module__.startswith("lswm_kernels")]
    for member in sorted({member for base in ours for member in vars(base)}):
        method = getattr(public, member)
        if not member.startswith("_") and inspect.isroutine(method) and method.__doc__:
            yield f"### `{name}.{member}`\n\n{_description(member, method)}"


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
