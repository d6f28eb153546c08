"""One GPU: its primary context, its loaded kernels, its memory, and the foreign arrays that it is still reading."""

import ctypes
import threading
from collections import deque
from typing import Any

from pycuda import driver as cuda

from convgrad._gpu.runtime import compiler, driver
from convgrad._gpu.runtime.memory import Pool

_devices: dict[int, "Device"] = {}
_opening = threading.Lock()


class Device:
    """`with device:` makes its context current, on any thread. The methods need that."""

    def __init__(self, ordinal: int) -> None:
        card = cuda.Device(ordinal)
        self.ordinal, self.name = ordinal, card.name()
        self.architecture = "sm_{}{}".format(*card.compute_capability())
        self.multiprocessors: int = card.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.context = card.retain_primary_context()
        self.pool = Pool(card.total_memory() // 8)
        self._modules: dict[tuple[str, compiler.Defines], Any] = {}
        self._functions: dict[tuple[str, str, compiler.Defines], Any] = {}
        self._held: deque[tuple[Any, object]] = deque()
        self._loading, self._releasing = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        self.context.push()

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        cuda.Context.pop()
        if isinstance(error, cuda.MemoryError):
            raise MemoryError(f"the GPU has no room ({error})") from None

    def function(self, file: str, name: str, defines: compiler.Defines, argument_bytes: int, shared_bytes: int) -> Any:
        key = file, name, defines
        if key not in self._functions:
            with self._loading:
                if (file, defines) not in self._modules:
                    cubin = compiler.cubin_of(file, defines, self.architecture)
                    self._modules[file, defines] = cuda.module_from_buffer(cubin)
                function = self._modules[file, defines].get_function(name)
                function.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
                self._functions[key] = function.prepare([f"{argument_bytes}s"])
        return self._functions[key]

    def hold(self, owners: object) -> None:
        """Keeps `owners` alive until the work launched so far is done."""
        self._held.append((driver.record_event(driver.DEFAULT_STREAM), owners))

    def release_finished(self) -> None:
        finished = []  # their destructors may call back, so they run outside the lock
        with self._releasing:
            while self._held and driver.release_if_reached(self._held[0][0]):
                finished.append(self._held.popleft())


def open_device(ordinal: int | None = None) -> Device:
    """By default, the GPU that is current on this thread."""
    ordinal = driver.current_ordinal() if ordinal is None else ordinal
    with _opening:
        if ordinal not in _devices:
            _devices[ordinal] = Device(ordinal)
            # Never destroyed: PyCUDA can only unload a module on the thread that opened its context.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_devices[ordinal]))
        return _devices[ordinal]
