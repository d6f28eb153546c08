"""Loads a second convgrad beside this one, so that one process can compare their results."""

import importlib
import sys
from pathlib import Path
from types import ModuleType


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "convgrad"}


def load_other_build(checkout: Path) -> ModuleType:
    """`checkout` is one in which `make build` has run."""
    own, source = _take_modules(), (checkout / "pyx").resolve(strict=True)
    sys.path.insert(0, str(source))
    try:
        return importlib.import_module("convgrad")
    finally:
        sys.path.remove(str(source))
        _take_modules()
        sys.modules.update(own)
