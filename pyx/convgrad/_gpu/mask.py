"""Launches mask.cu. `flags` is [row][bit], and its bits are adjacent."""

from convgrad._gpu.runtime.arguments import MASK
from convgrad._gpu.runtime.launches import Arguments, Launches, blocks_for, ceil_div
from convgrad._gpu.runtime.views import View


def _launch(launches: Launches, name: str, mask: View, flags: View, count: int) -> None:
    if count:
        rows = dict(row_bytes=ceil_div(flags.shape[1], 8), row_bits=flags.shape[1], row_step=flags.steps[0])
        arguments = Arguments(MASK, dict(rows, mask=mask, flags=flags, count=count), 8 * mask.size)
        launches.add("mask.cu", name, blocks_for(count), arguments)


def pack_mask(launches: Launches, flags: View, mask: View) -> None:
    _launch(launches, "pack_mask", mask, flags, mask.size)


def unpack_mask(launches: Launches, mask: View, flags: View) -> None:
    _launch(launches, "unpack_mask", mask, flags, flags.size)
