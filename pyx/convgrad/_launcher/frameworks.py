"""What the watcher of imports has convgrad do within the program's processes."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from convgrad._launcher.journal import Journal, read_journals
from convgrad._launcher.settings import Settings
from convgrad._launcher.summary import describe_run

_switched_on: set[ModuleType] = set()


def switch_on(adapter: ModuleType, fields: dict[str, Any], start_time: float) -> None:
    """`fields` are those of `Settings`, and `start_time` is the process's, by ``time.monotonic``."""
    if adapter in _switched_on or adapter.is_enabled():
        return
    settings = Settings(**fields)
    adapter.enable(settings.algorithm)
    _switched_on.add(adapter)
    if settings.journal_folder:
        compares = settings.compare and adapter.__name__ == "convgrad.torch"
        report = adapter.report(compare=True) if compares else adapter.report()
        Journal(Path(settings.journal_folder), report, start_time)


def switch_off() -> None:
    while _switched_on:
        _switched_on.pop().disable()


def print_report(fields: dict[str, Any]) -> None:
    settings = Settings(**fields)
    assert settings.journal_folder
    runs = read_journals(Path(settings.journal_folder))
    shutil.rmtree(settings.journal_folder, ignore_errors=True)
    with suppress(Exception):  # the program may have closed or replaced it
        sys.stdout.flush()  # so that the report comes last where both go to one file
    print("\n" + describe_run(runs, settings), file=sys.__stderr__, flush=True)
