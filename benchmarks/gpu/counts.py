"""What the emulator counts of a call's kernels, and what nvcc says of them. Its README has the rules."""

import ctypes
import functools
import json
import os
import re
import subprocess
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

from benchmarks.gpu.work import on_the_gpu, operands_of
from benchmarks.workloads.cases import Case
from benchmarks.workloads.layers import Columns, Layer, Slice
from convgrad._gpu.runtime import compiler, driver
from convgrad._gpu.runtime.calls import plans
from convgrad._gpu.runtime.device import Device, open_device
from convgrad._gpu.runtime.launches import THREADS

SECTOR_BYTES = 32
# Of one of an H100's multiprocessors.
REGISTERS, SHARED_BYTES, MOST_WARPS = 2**16, 228 * 1024, 64
REGISTER_UNIT, RESERVED_SHARED_BYTES = 8, 1024  # per thread, and per block


@dataclass(frozen=True)
class Kernel:
    kernel: str
    file: str
    defines: compiler.Defines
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
    def registers_and_spills(self) -> tuple[int, int]:
        pattern = rf"properties for {self.kernel}\n.*?(\d+) bytes spill stores.*\n.*?Used (\d+) registers"
        ((spills, registers),) = re.findall(pattern, _report_of(self.file, self.defines))
        return int(registers), int(spills)

    @property
    def resident_warps(self) -> int:
        registers = -(-self.registers_and_spills[0] // REGISTER_UNIT) * REGISTER_UNIT
        shared = int(dict(self.defines)["SHARED_BYTES"]) + RESERVED_SHARED_BYTES
        return min(min(REGISTERS // (registers * THREADS), SHARED_BYTES // shared) * THREADS // 32, MOST_WARPS)


@functools.cache
def _report_of(file: str, defines: compiler.Defines) -> str:
    command = [os.environ["CUDA_EMULATOR_NVCC"], "-cubin", "-arch=sm_90", "-Xptxas=-v", "-o", os.devnull]
    command += [*compiler.options_for(defines), str(compiler.SOURCES / file)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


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


def count_call(case: Case) -> list[Kernel]:
    call, function = on_the_gpu(case, operands_of(case)), Device.function

    def counted(device: Device, file: str, name: str, defines: compiler.Defines, shared_bytes: int) -> int:
        return function(device, file, name, (*defines, ("COUNTED", 1)), shared_bytes)

    emulator: Any = ctypes.CDLL("libcuda.so.1")
    emulator.emulator_stop_counting.restype = ctypes.c_char_p
    plans.clear()
    with open_device(), patch.object(Device, "function", autospec=True, side_effect=counted) as planned:
        driver.finish_context()
        emulator.emulator_start_counting()
        call.run()
        driver.finish_context()
    plans.clear()
    launches = zip(planned.call_args_list, emulator.emulator_stop_counting().splitlines(), strict=True)
    return [Kernel(file=asked.args[1], defines=asked.args[3], **json.loads(line)) for asked, line in launches]
