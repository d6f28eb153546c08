"""What the launcher tells the program's processes, through their environment."""

import json
import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "CONVGRAD_LAUNCHER"  # startup/_convgrad_watcher.py reads it, and cannot import this
_STARTUP_FOLDER = Path(__file__).absolute().with_name("startup")


class Settings(NamedTuple):
    algorithm: str = "auto"
    compare: bool = False
    journal_folder: str | None = None  # None unless a report is wanted
    reporting_process: int | None = None  # the id of the one that prints it

    def as_variables(self) -> dict[str, str]:
        """A Python that is started with these runs on convgrad."""
        path = os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")]))
        return {VARIABLE: json.dumps(self._asdict()), "PYTHONPATH": path}
