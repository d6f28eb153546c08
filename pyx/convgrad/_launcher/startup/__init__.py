"""The folder that the launcher puts on ``PYTHONPATH``. Its modules load on their own, without importing convgrad."""
