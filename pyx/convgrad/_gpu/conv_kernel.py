"""Chooses the kernel and the tile for a pass of a convolution."""

from typing import NamedTuple

from convgrad._gpu.runtime.launches import THREADS, ceil_div
from convgrad._gpu.runtime.views import View

SLAB = 64  # terms, or in the filter pass pixels, as in conv_mma.cu

_NARROW_OUTS = 8  # under this many channels per group, a matrix tile would be mostly empty
_PADDED_FROM = 16  # with this many channels on one side, the tensor cores gain even on zeros that fill the other
# Tensor cores truncate as they add, so their error grows with the count of terms, not with its root.
_MOST_TENSOR_TERMS = 2**15
_PANEL, _PANEL_ALIGNMENT = 64, 1024  # in elements and in bytes, as in slab.cuh


class ConvKernel(NamedTuple):
    name: str
    rows: int
    columns: int
    result_rows: int  # in shared memory
    blocks: int = 2  # that share a multiprocessor
    stages: int = 0  # slabs in shared memory, for conv_mma

    def shared_bytes(self, real_bytes: int, index_bits: int) -> int:
        """The size of the kernel's `Shared`, which fails to compile if this is too little."""
        tables = (5 * (self.rows + THREADS) + 16) * index_bits // 8 + self.columns * real_bytes + 32
        results = self.result_rows * (self.columns + 4) * real_bytes
        if self.name != "conv_mma":
            return tables + results
        slabs = self.stages * SLAB * (self.rows + max(self.columns, _PANEL)) * 2
        return sum(ceil_div(part, _PANEL_ALIGNMENT) * _PANEL_ALIGNMENT for part in (tables, max(results, slabs)))


def choose_kernel(
    source: View, ins: int, outs: int, channels: int, terms: int, *, for_filter: bool, has_warpgroups: bool
) -> ConvKernel:
    """`ins` and `outs` are the channels read and written per group, and `channels` those written in all."""
    in_eights = ins % 8 == outs % 8 == 0 or (outs == channels and max(ins, outs) >= _PADDED_FROM)
    is_short = for_filter or terms <= _MOST_TENSOR_TERMS
    if source.dtype.itemsize == 2 and source.size > 0 and in_eights and is_short:
        return _on_tensor_cores(outs, for_filter, has_warpgroups)
    if outs >= _NARROW_OUTS:
        return ConvKernel("conv_fma", rows=128, columns=64, result_rows=128)
    if channels <= 4 and not for_filter:  # as in a network's last layer, or the dx of its first
        rows = (2 if source.dtype.itemsize == 8 else 4) * THREADS
        return ConvKernel("depthwise", rows=rows, columns=4, result_rows=rows)
    # Fewer columns mean more rows, which in float64 would outgrow the shared memory of smaller GPUs.
    columns = 64 if channels > 32 else 32 if source.dtype.itemsize == 8 else 16
    lanes = 4 * THREADS // columns
    if for_filter:
        return ConvKernel("depthwise", rows=9, columns=columns, result_rows=9 * lanes)
    return ConvKernel("depthwise", rows=8 * lanes, columns=columns, result_rows=8 * lanes)


def _on_tensor_cores(outs: int, for_filter: bool, has_warpgroups: bool) -> ConvKernel:
    columns = 32 if outs <= 32 else 128 if ceil_div(outs, 64) % 2 == 0 else 64
    kernel = ConvKernel("conv_mma", rows=128, columns=columns, result_rows=128, stages=2)
    if not has_warpgroups:  # some of those GPUs give a block only 99 KiB
        return kernel
    if for_filter or columns == 128:
        return kernel._replace(stages=3)
    # A narrow tile of an image has few slabs. As many blocks as its registers allow, which hide its start and its
    # store, then beat a third stage.
    return kernel._replace(blocks=4 if columns == 32 else 3)
