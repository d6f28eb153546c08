"""What the emulator counts of a call's kernels, and what nvcc says of them. Its README has the rules."""

import ctypes
import json
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

from benchmarks.gpu.assembly import Assembly, assembly_of
from benchmarks.gpu.work import on_the_gpu, operands_of
from benchmarks.workloads.layers import Columns, Layer, Slice
from benchmarks.workloads.problems import Problem
from convgrad._gpu.runtime import compiler, driver
from convgrad._gpu.runtime.calls import plans
from convgrad._gpu.runtime.device import Device, open_device
from convgrad._gpu.runtime.device import Kernel as Planned
from convgrad._gpu.runtime.launches import THREADS

SECTOR_BYTES, WARP = 32, 32
# Of one of an H100's multiprocessors.
REGISTERS, SHARED_BYTES, MOST_WARPS = 2**16, 228 * 1024, 64
REGISTER_UNIT, RESERVED_SHARED_BYTES = 8, 1024  # per thread, and per block


@dataclass(frozen=True)
class Kernel:
    kernel: str
    variant: compiler.Variant
    shared_bytes: int
    loads: int  # by single threads, of any width
    loaded_bytes: int
    load_sectors: int
    stored_bytes: int
    store_sectors: int
    wavefronts: int
    conflicts: int
    main_loop_wavefronts: int
    main_loop_conflicts: int

    @property
    def assembly(self) -> Assembly:
        return assembly_of(self.kernel, self.variant)

    @property
    def resident_warps(self) -> int:
        registers = -(-self.assembly.registers // REGISTER_UNIT) * REGISTER_UNIT
        blocks = min(REGISTERS // (registers * THREADS), SHARED_BYTES // (self.shared_bytes + RESERVED_SHARED_BYTES))
        return min(blocks * THREADS // WARP, MOST_WARPS)

    @property
    def bytes_in_flight(self) -> int:
        """Of a multiprocessor. An H100 needs about 14 KB to hide its memory's latency."""
        return self.resident_warps * WARP * self.assembly.bytes_in_flight


def total(kernels: list[Kernel], count: str) -> int:
    return sum(getattr(kernel, count) for kernel in kernels)


def used_share(kernels: list[Kernel], way: str = "load") -> float:
    """Of the bytes in the sectors that loads, or stores, touch."""
    used = total(kernels, {"load": "loaded_bytes", "store": "stored_bytes"}[way])
    return used / (SECTOR_BYTES * total(kernels, f"{way}_sectors"))


def sample(layer: Layer) -> Layer:
    """One image, or a few slices of a volume: the rows and the channels, which set the addresses, stay as they are."""
    if isinstance(layer, Columns):
        return replace(layer, x=(min(layer.x[0], 16), layer.kernel + layer.stride, *layer.x[2:]))
    if isinstance(layer, Slice):
        return replace(layer, x=(1, 4, *layer.x[2:]), bounds=((0, 1), (0, 4), *layer.bounds[2:]))
    depth = [min(length, 4) for length in layer.x[2:-2]]
    return replace(layer, x=(1, layer.x[1], *depth, *layer.x[-2:]))


def count_call(problem: Problem) -> list[Kernel]:
    call, load, planned = on_the_gpu(problem, operands_of(problem)), Device.load, list[Planned]()

    def counted(device: Device, kernels: list[Planned]) -> list[int]:
        planned.extend(kernels)
        variants = [kernel.variant._replace(defines=(*kernel.variant.defines, ("COUNTED", 1))) for kernel in kernels]
        return load(
            device, [kernel._replace(variant=variant) for kernel, variant in zip(kernels, variants, strict=True)]
        )

    emulator: Any = ctypes.CDLL("libcuda.so.1")
    emulator.emulator_stop_counting.restype = ctypes.c_char_p
    plans.clear()
    with open_device(), patch.object(Device, "load", counted):
        driver.finish_context()
        emulator.emulator_start_counting()
        call.run()
        driver.finish_context()
    plans.clear()
    launches = zip(planned, emulator.emulator_stop_counting().splitlines(), strict=True)
    return [
        Kernel(variant=asked.variant, shared_bytes=asked.shared_bytes, **json.loads(line)) for asked, line in launches
    ]
