"""Waits for the program to import a framework. Only then is convgrad imported, and with it NumPy and OpenMP."""

import atexit
import json
import os
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX", "paddle": "Paddle"}


class Watcher:
    """A finder for ``sys.meta_path``. `settings` has the fields of `Settings`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._start_time = settings, time.monotonic()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.removeprefix("convgrad.") not in FRAMEWORKS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader and spec.submodule_search_locations:  # a lone paddle.py is the program's own
                    spec.loader = _WatchedLoader(spec, self)  # type: ignore[assignment]
                return spec
        return None

    def switch_on(self, framework: str) -> None:
        """It is called after the framework's import and after its adapter's, since either may import the other."""
        cores = os.sched_getaffinity(0)
        try:
            adapter = import_module(f"convgrad.{framework}")
            if hasattr(adapter, "enable"):  # or else it is still being imported
                import_module("convgrad._launcher.frameworks").switch_on(adapter, self._settings, self._start_time)
        except Exception as error:  # the program can still run, at its old speed
            print(f"convgrad: {FRAMEWORKS[framework]} keeps its own kernels: {error}", file=sys.stderr)
        # Under OMP_PROC_BIND, loading OpenMP pins this thread to one core. JAX's threads would inherit that.
        os.sched_setaffinity(0, cores)

    def print_report(self) -> None:
        if os.getpid() == self._settings["reporting_process"]:
            import_module("convgrad._launcher.frameworks").print_report(self._settings)


class _WatchedLoader:
    """Stands in for a module's loader until the module is run."""

    def __init__(self, spec: ModuleSpec, watcher: Watcher) -> None:
        self._spec, self._loader, self._watcher = spec, spec.loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.switch_on(self._spec.name.removeprefix("convgrad."))


def start_from_environment() -> None:
    if settings := os.environ.get("CONVGRAD_LAUNCHER"):
        watcher = Watcher(json.loads(settings))
        sys.meta_path.insert(0, watcher)
        atexit.register(watcher.print_report)  # before any handler of the program, so that it runs after them
