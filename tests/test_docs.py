"""Runs every Python example in the README and the manual, and follows their links."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for number, source in enumerate(examples(page), 1):
        if "transformers" in source:
            pytest.importorskip("transformers")
        exec(compile(source, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("script", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda p: p.name)
def test_example_scripts_run(script, tmp_path, monkeypatch):
    """Each asserts its own result."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_fresh():
    """If this fails, run `python docs/make_reference.py`."""
    maker = runpy.run_path(ROOT / "docs" / "make_reference.py")
    assert maker["page"]() == maker["PAGE"].read_text("utf-8")
