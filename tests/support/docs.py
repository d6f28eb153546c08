"""Runs the Python examples of a page of the manual. Its blocks share a namespace."""

import re
from pathlib import Path

from support.processes import start_python

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"(?<=^```python\n)(.*?)(?=^```)", re.MULTILINE | re.DOTALL)
ADAPTER = re.compile(r"^import convgrad\.(torch|jax|dask|paddle)", re.MULTILINE)


def code_of(page):
    """The page with all but its Python blocks blanked, so that a traceback gives the page's own line numbers."""
    parts = BLOCK.split(page.read_text("utf-8"))
    return "".join(part if index % 2 else "\n" * part.count("\n") for index, part in enumerate(parts))


def pages(*, of_adapters):
    found = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if code_of(page).strip()]
    chosen = [page for page in found if bool(ADAPTER.search(code_of(page))) == of_adapters]
    assert chosen
    return chosen


def run_page(page, folder):
    process = start_python(f"exec(compile({code_of(page)!r}, {str(page)!r}, 'exec'))", cwd=folder)
    assert process.returncode == 0, process.stderr
