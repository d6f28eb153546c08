"""The GPU: PyCUDA launchers for the kernels of cuda_src. Its modules load only when a GPU is asked for."""

from collections.abc import Callable

# What the pickle of a device array names. `convgrad.cuda` sets it to its public `to_device`.
unpickle_array: Callable[..., object]
