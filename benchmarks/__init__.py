"""The measurements behind docs/performance.md. Start with `python -m benchmarks --list`."""
