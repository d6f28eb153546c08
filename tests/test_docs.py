"""The Python examples in the README and the manual run. The blocks of one page share a namespace."""

import re
from pathlib import Path

import pytest

from support.processes import start_python

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"(?<=^```python\n)(.*?)(?=^```)", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]


def code_of(page):
    """The page with all but its Python blocks blanked, so that a traceback gives the page's own line numbers."""
    parts = BLOCK.split(page.read_text("utf-8"))
    return "".join(part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


def test_the_readme_has_an_example():
    assert ROOT / "README.md" in PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    process = start_python(f"exec(compile({code_of(page)!r}, {str(page)!r}, 'exec'))", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
