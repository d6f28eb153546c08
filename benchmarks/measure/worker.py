"""The inside of a contender's process, which holds one prepared call at a time."""

import ctypes
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from statistics import median_low
from time import perf_counter
from typing import Any, TypeVar

from benchmarks.measure.checks import sketch
from benchmarks.measure.suite import TimedCall

Answer = TypeVar("Answer")

# Those whose versions a run records.
LIBRARIES = ("convgrad", "cv2", "dask", "jax", "numpy", "onnxruntime", "openvino", "paddle", "scipy", "torch")
PR_SET_PDEATHSIG = 1


class Worker:
    _call: TimedCall

    def prepare(self, build: Callable[[], TimedCall | None]) -> bool:
        """Returns whether the contender has a way to do the case."""
        if call := build():
            self._call = call
        return call is not None

    def first_call(self, sketched: bool) -> tuple[float, list[Any]]:
        """Its seconds, and its results."""
        began = perf_counter()
        returned = self._call.run()
        seconds = perf_counter() - began
        return seconds, [sketch(array) if sketched else array for array in self._call.export(returned)]

    def take_turn(self, turn_seconds: float) -> float:
        """The median seconds of a call. Of two it is the lesser, as a turn starts with cold caches."""
        began, times = perf_counter(), list[float]()
        while not times or perf_counter() - began < turn_seconds:
            times.append(self._call.timer(self._call.run))
        return median_low(times)

    def inspect(self) -> Any:
        return self._call.inspect()

    def release(self) -> None:
        vars(self).pop("_call", None)

    def apply(self, function: Callable[[], Answer]) -> Answer:
        return function()

    def versions(self) -> dict[str, str]:
        """Of the libraries that are loaded. Two builds of convgrad can share a version, so its folder is added."""
        versions = {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules}
        if "convgrad" in versions:
            versions["convgrad"] += f" in {sys.modules['convgrad'].__path__[0]}"
        return versions


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def serve(descriptor: int) -> None:
    """Answers calls to the methods of one `Worker`, each with its result and an error's description."""
    # A stopped process would never notice that its parent has gone.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    connection, worker = Connection(descriptor), Worker()
    while True:
        try:
            method, arguments = connection.recv()  # unpickling imports the suite, which can fail too
            connection.send((method(worker, *arguments), None))
        except Exception as error:
            connection.send((None, describe(error)))
