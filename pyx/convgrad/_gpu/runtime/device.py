"""One GPU: its primary context, its loaded kernels, its memory, and the foreign arrays that it is still reading."""

import threading
from collections import deque
from typing import Any

from pycuda import driver as cuda

from convgrad._gpu.runtime import compiler, driver
from convgrad._gpu.runtime.availability import architecture_of, obstacles_by_gpu
from convgrad._gpu.runtime.memory import Pool

_devices: dict[int, "Device"] = {}
_opening = threading.Lock()


class Device:
    """`with device:` makes its context current, on any thread, and then puts back the caller's."""

    def __init__(self, ordinal: int) -> None:
        card = cuda.Device(ordinal)
        self.ordinal, self.name = ordinal, card.name()
        self.architecture = architecture_of(card.compute_capability())
        self.multiprocessors: int = card.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.context = driver.primary_context(ordinal)
        self.pool = Pool(card.total_memory() // 8, self)
        self.lock = threading.RLock()  # of the pool, and of the order of the streams
        self.held: deque[tuple[Any, object]] = deque()
        self._modules: dict[tuple[str, compiler.Defines], Any] = {}
        self._loading = threading.Lock()

    def __enter__(self) -> None:
        driver.push(self.context)

    def __exit__(self, _kind: object, _error: object, _traceback: object) -> None:
        driver.pop()

    def function(self, file: str, name: str, defines: compiler.Defines, shared_bytes: int) -> int:
        with self._loading, self:
            if (file, defines) not in self._modules:
                self._modules[file, defines] = driver.load_module(compiler.cubin_of(file, defines, self.architecture))
            return driver.find_function(self._modules[file, defines], name, shared_bytes)

    def hold(self, owners: object, stream: int) -> None:
        """Keeps `owners` alive until the work that `stream` has so far is done. The context must be current."""
        self.held.append((driver.record_event(stream), owners))

    def release_finished(self) -> None:
        finished = []  # their destructors may call back, so they run outside the lock
        with self.lock:
            while self.held and driver.release_if_reached(self.held[0][0]):
                finished.append(self.held.popleft())


def open_device(ordinal: int | None = None) -> Device:
    """By default, the GPU that is current on this thread, or else the first that can be used."""
    ordinal = driver.current_ordinal() if ordinal is None else ordinal
    ordinal = obstacles_by_gpu().index(None) if ordinal is None else ordinal
    with _opening:
        if ordinal not in _devices:
            if reason := obstacles_by_gpu()[ordinal]:
                raise RuntimeError(reason)
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]
