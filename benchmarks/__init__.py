"""Races convgrad against PyTorch, Paddle, JAX and NumPy. Start with `python -m benchmarks --help`."""
