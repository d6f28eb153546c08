"""Streams and CUDA graphs, through the driver. Its context must be current."""

import ctypes
from contextlib import contextmanager

NON_BLOCKING = 1
GLOBAL_MODE = 0  # of a capture: the strictest, and PyTorch's


def new_stream():
    from pycuda import driver

    return driver.Stream(NON_BLOCKING)


def call_driver(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


class Graph:
    """Like PyTorch, it keeps only the executable."""

    @contextmanager
    def captured_on(self, stream):
        handle, graph, self._executable = ctypes.c_void_p(stream.handle), ctypes.c_void_p(), ctypes.c_void_p()
        call_driver("cuStreamBeginCapture_v2", handle, GLOBAL_MODE)
        try:
            yield self
        finally:
            call_driver("cuStreamEndCapture", handle, ctypes.byref(graph))
        call_driver("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, ctypes.c_ulonglong(0))
        call_driver("cuGraphDestroy", graph)

    def launch(self, stream):
        call_driver("cuGraphLaunch", self._executable, ctypes.c_void_p(stream.handle))

    def destroy(self):
        call_driver("cuGraphExecDestroy", self._executable)
