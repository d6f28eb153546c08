"""``%load_ext convgrad`` and ``%unload_ext convgrad``."""

import os
import sys
from contextlib import ExitStack

from convgrad._launcher import frameworks
from convgrad._launcher.settings import VARIABLE, Settings
from convgrad._launcher.startup._convgrad_watcher import FRAMEWORKS, Watcher

_undo = ExitStack()


def load() -> None:
    """Switches on the frameworks that are imported, now or later, here and in the Python processes that follow."""
    if VARIABLE in os.environ:  # it runs under the launcher already, whose settings stand
        return
    settings = Settings()
    watcher = Watcher(settings._asdict())
    sys.meta_path.insert(0, watcher)
    _undo.callback(sys.meta_path.remove, watcher)
    _undo.callback(frameworks.switch_off)
    for name, value in settings.as_variables().items():
        _undo.callback(_restore_variable, name, os.environ.get(name))
        os.environ[name] = value
    for framework in FRAMEWORKS:
        if hasattr(sys.modules.get(framework), "__path__"):
            watcher.switch_on(framework)


def unload() -> None:
    _undo.close()


def _restore_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value
