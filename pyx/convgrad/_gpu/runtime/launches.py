"""The kernels of one call. All are compiled, and all scratch is allocated, before the first of them runs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from convgrad._core.order import dense_steps
from convgrad._gpu.runtime import compiler
from convgrad._gpu.runtime.device import Device
from convgrad._gpu.runtime.memory import Block
from convgrad._gpu.runtime.structs import layout_of
from convgrad._gpu.runtime.views import DType, View

THREADS = 256  # as in indices.cuh
MOST_BLOCKS = 2**20
SHORT_REACH = 2**30  # below this, a launch has 32-bit indices
FEW_AXES, MANY_AXES = 4, 64


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


class Arguments:
    """`fields` fill the kernel's struct. `reach` bounds every count, position and offset; `rank` bounds its walks."""

    def __init__(self, fields: dict[str, Any], reach: int, rank: int = 0) -> None:
        self.fields = fields
        self.index_bits = 32 if reach < SHORT_REACH else 64
        self.most_axes = FEW_AXES if rank <= FEW_AXES else MANY_AXES


class Launches:
    """The device's context must be current."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._queue: list[tuple[Any, int, bytes, int]] = []
        self._scratch: list[Block] = []

    def scratch(self, shape: Sequence[int], dtype: DType, order: Iterable[int] | None = None) -> View:
        self._scratch.append(self.device.pool.allocate(max(math.prod(shape), 1) * dtype.itemsize))
        return View(self._scratch[-1].address, dtype, (), ()).viewed(shape, dense_steps(shape, order))

    def add(self, file: str, name: str, blocks: int, arguments: Arguments, shared: int = 0, **variant: Any) -> None:
        if blocks == 0:
            return
        variant |= {"INDEX_BITS": arguments.index_bits, "MOST_AXES": arguments.most_axes, "SHARED_BYTES": shared}
        defines = tuple(variant.items())
        packed = layout_of(compiler.SOURCES, file, name, defines).pack(arguments.fields)
        function = self.device.function(file, name, defines, len(packed), shared)
        self._queue.append((function, min(blocks, MOST_BLOCKS), packed, shared))

    def run(self) -> None:
        for function, blocks, packed, shared in self._queue:
            function.prepared_call((blocks, 1), (THREADS, 1, 1), packed, shared_size=shared)
