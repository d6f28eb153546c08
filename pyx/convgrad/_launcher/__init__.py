"""Runs a program on convgrad with no edit to it: ``python -m convgrad`` and ``%load_ext convgrad``.

1. `command_line` puts the `settings` into the environment, and replaces itself with ``python SCRIPT``.
2. Python runs `startup.sitecustomize`, there and in every Python process that the program starts.
3. When a framework has been imported, `frameworks` enables its adapter.
4. For a report, each process keeps a `journal` of its calls. The first process prints the `summary` of them all.
"""
