"""Python imports this as it starts. It may be any Python that the program runs, so the syntax here is the oldest."""

import importlib
import os
import sys

if sys.hexversion >= 0x030B0000:
    importlib.import_module("_convgrad_watcher").start_from_environment()

# Leave the path as the program would have had it, and make way for the sitecustomize that this one hides. If there is
# none, the ImportError tells Python just that.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
del sys.modules["sitecustomize"]
importlib.import_module("sitecustomize")
