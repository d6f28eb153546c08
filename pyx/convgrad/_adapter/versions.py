"""The versions of the frameworks that the adapters work with. The extras name the same."""

import importlib
import re

OLDEST = {"torch": (2, 9), "jax": (0, 8), "dask": (2025, 12), "paddle": (3, 0)}
NEWEST = {"paddle": (3, 3)}  # for an adapter that calls into a library whose conventions a release may change


def expect_known_version(framework: str, error: type[Exception] = ImportError) -> None:
    """An adapter calls this before it uses its framework, which might otherwise fail with no word of why."""
    found = importlib.import_module(framework).__version__
    version = tuple(map(int, re.findall(r"\d+", found)[:2]))
    oldest, newest = OLDEST[framework], NEWEST.get(framework)
    if version < oldest or (newest and version > newest):
        known = f"{oldest[0]}.{oldest[1]} " + (f"to {newest[0]}.{newest[1]}" if newest else "or later")
        raise error(f"convgrad.{framework} needs {framework} {known}; this is {framework} {found}")
