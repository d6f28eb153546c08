"""The programs behind docs/performance.md. Start with `python -m benchmarks --help`."""
