"""The kernels of one call. All are compiled, and all scratch is allocated, before the first of them runs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from convgrad._core.order import dense_steps
from convgrad._gpu.runtime import compiler
from convgrad._gpu.runtime.device import Device, Kernel
from convgrad._gpu.runtime.structs import Struct, pack_number
from convgrad._gpu.runtime.views import DType, View

THREADS = 256  # as in indices.cuh
MOST_BLOCKS = 2**20
SHORT_REACH = 2**30  # below this, a launch has 32-bit indices
FEW_AXES, MANY_AXES = 4, 64


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def bits_to_cover(count: int) -> int:
    return (max(count, 1) - 1).bit_length()


class Arguments:
    """`fields` fill the kernel's `struct`. `reach` bounds every count, position and offset; `rank` bounds its walks."""

    def __init__(self, struct: Struct, fields: dict[str, Any], reach: int, rank: int = 0) -> None:
        self.struct, self.fields = struct, fields
        self.index_bits = 32 if reach < SHORT_REACH else 64
        self.most_axes = FEW_AXES if rank <= FEW_AXES else MANY_AXES


class Launch(NamedTuple):
    blocks: int
    shared_bytes: int
    packed: bytes
    pointers: list[tuple[int, int]]  # the place of each in `packed`, in words, and the buffer that it counts from


class Launches:
    """The plan of a call. Its buffers are the operands, each given by its id and its address, and then the scratch."""

    def __init__(self, device: Device, operands: Sequence[tuple[int, int]]) -> None:
        self.device = device
        self.queue: list[Launch] = []
        self.functions: list[int] = []  # one for each launch, after `load_kernels`
        self._kernels: list[Kernel] = []
        self.scratch_sizes: list[int] = []
        self._buffers = {owner: (place, address) for place, (owner, address) in enumerate(operands)}

    def scratch(self, shape: Sequence[int], dtype: DType, order: Iterable[int] | None = None) -> View:
        self.scratch_sizes.append(max(math.prod(shape), 1) * dtype.itemsize)
        owner = -len(self.scratch_sizes)
        self._buffers[owner] = len(self._buffers), 0
        return View(owner, 0, dtype).viewed(shape, dense_steps(shape, order))

    def add(self, file: str, name: str, blocks: int, arguments: Arguments, shared: int = 0, **variant: Any) -> None:
        if blocks == 0:
            return
        variant |= {"INDEX_BITS": arguments.index_bits, "MOST_AXES": arguments.most_axes, "SHARED_BYTES": shared}
        defines, packed, pointers = tuple(variant.items()), b"", []
        for word in arguments.struct.pack(arguments.fields, variant):
            if isinstance(word, View):
                buffer, start = self._buffers[word.owner]
                pointers.append((len(packed) // 8, buffer))
                packed += pack_number(word.address - start)
            else:
                packed += word
        self._kernels.append(Kernel(name, compiler.Variant(file, defines), shared))
        self.queue.append(Launch(min(blocks, MOST_BLOCKS), shared, packed, pointers))

    def load_kernels(self) -> None:
        self.functions = self.device.load(self._kernels)
