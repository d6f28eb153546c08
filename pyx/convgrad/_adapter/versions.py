"""The oldest versions of the frameworks that the adapters can be imported with. The extras name the same."""

import importlib
import re

OLDEST = {"torch": (2, 9), "jax": (0, 8), "dask": (2025, 12)}


def expect_recent(framework: str) -> None:
    """An adapter calls this first of all, since its own imports may fail on an old framework with no word of why."""
    found = importlib.import_module(framework).__version__
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST[framework]:
        oldest = ".".join(map(str, OLDEST[framework]))
        raise ImportError(f"convgrad.{framework} needs {framework} {oldest} or later; this is {framework} {found}")
