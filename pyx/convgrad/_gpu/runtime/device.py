"""One GPU: its primary context, its loaded kernels, its memory, and the foreign arrays that it is still reading."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from pycuda import driver as cuda

from convgrad._gpu.runtime import compiler, driver
from convgrad._gpu.runtime.availability import architecture_of, obstacles_by_gpu
from convgrad._gpu.runtime.graphs import release_destroyed_graphs
from convgrad._gpu.runtime.memory import Pool

_devices: dict[int, "Device"] = {}
_opening = threading.Lock()


class Kernel(NamedTuple):
    name: str
    variant: compiler.Variant
    shared_bytes: int


class Device:
    """`with device:` makes its context current, on any thread, and then puts back the caller's."""

    def __init__(self, ordinal: int) -> None:
        card = cuda.Device(ordinal)
        self.ordinal, self.name = ordinal, card.name()
        self.architecture = architecture_of(card.compute_capability())
        self.has_warpgroups = self.architecture == compiler.HOPPER  # whose matrix products no other GPU has
        self.multiprocessors: int = card.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.context = driver.primary_context(ordinal)
        self.pool = Pool(card.total_memory() // 8, self)
        self.lock = threading.RLock()  # of the order of the streams
        self.held: deque[tuple[Any, object]] = deque()
        self._modules: dict[compiler.Variant, Any] = {}
        self._loading = threading.Lock()

    def __enter__(self) -> None:
        driver.push(self.context)

    def __exit__(self, _kind: object, _error: object, _traceback: object) -> None:
        driver.pop()

    def load(self, kernels: Sequence[Kernel]) -> list[int]:
        """Their handles. Variants that are new are compiled side by side."""
        with self._loading, self:
            new = list({kernel.variant for kernel in kernels} - self._modules.keys())
            for variant, cubin in zip(new, compiler.cubins_of(new, self.architecture), strict=True):
                self._modules[variant] = driver.load_module(cubin)
            return [driver.find_function(self._modules[variant], name, shared) for name, variant, shared in kernels]

    def hold(self, owners: object, stream: int) -> None:
        """Keeps `owners` alive until the work that `stream` has so far is done. The context must be current."""
        self.held.append((driver.record_event(stream), owners))

    def release_finished(self) -> None:
        """Lets go of the operands of finished work, and of the memory of destroyed graphs."""
        release_destroyed_graphs()
        finished = []  # their destructors may call back, so they run outside the lock
        with self.lock:
            while self.held and driver.release_if_reached(self.held[0][0]):
                finished.append(self.held.popleft())


def empty_caches() -> None:
    for device in list(_devices.values()):
        with device:
            driver.finish_context()
            device.release_finished()
            device.pool.empty()
            driver.trim_graph_memory(device.ordinal)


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
