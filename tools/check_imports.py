"""Runs import-linter, with the contracts of pyproject.toml, on the package's imports and cimports alike.

import-linter reads only Python. So it is shown a copy of the package in which each Cython module is a Python file of
its import statements. The argument is the package's folder, by default this checkout's.
"""

import re
import sys
import tempfile
from pathlib import Path

from importlinter.cli import lint_imports

ROOT = Path(__file__).resolve().parents[1]
STATEMENT = re.compile(r"^ *(from (?:convgrad|\.)\S* c?import (?:\([^)]*\)|.*)|c?import .*convgrad.*)", re.MULTILINE)


def as_python(cython: str) -> str:
    return "".join(statement.replace("cimport", "import", 1) + "\n" for statement in STATEMENT.findall(cython))


def copy_imports(package: Path, target: Path) -> None:
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".pyx", ".pxd"):
            text, module = path.read_text("utf-8"), target / path.relative_to(package).with_suffix(".py")
            module.parent.mkdir(parents=True, exist_ok=True)
            with module.open("a", encoding="utf-8") as file:
                file.write(text if path.suffix == ".py" else as_python(text))


with tempfile.TemporaryDirectory() as folder:
    copy_imports(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "pyx" / "convgrad", Path(folder, "convgrad"))
    sys.path.insert(0, folder)
    sys.exit(lint_imports(str(ROOT / "pyproject.toml"), no_cache=True, no_logo=True))
