"""The one definition of each operation: its schema, kernel, empty results and derivative. See operator.py."""
