"""The CPU kernels: the race against PyTorch, Paddle, JAX and NumPy, uneven data, and batch jobs."""
