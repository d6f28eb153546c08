"""`convgrad.dask` on one machine, against the same call on the whole array. Building the graph is timed too."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import dask
import dask.array as da
import numpy as np

import convgrad
import convgrad.dask
from benchmarks.measure.checks import relative_norm
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall, as_list
from benchmarks.workloads.layers import Shape
from benchmarks.workloads.operands import Array, normal_noise
from benchmarks.workloads.problems import TOLERANCES


@dataclass(frozen=True)
class Volume:
    channels: int  # in, and out
    kernel_side: int
    size: Shape
    chunk_side: int

    def __str__(self) -> str:
        size = "x".join(map(str, self.size))
        return f"{self.channels} to {self.channels}, {self.kernel_side}³ on {size} in chunks of {self.chunk_side}³"

    def operands(self) -> tuple[Array, Array]:
        w = normal_noise("w", (self.channels, self.channels, *[self.kernel_side] * 3))
        return normal_noise("x", (1, self.channels, *self.size)), w


VOLUMES = (
    Volume(16, 3, (256, 256, 256), 128),
    Volume(4, 3, (384, 384, 256), 128),
    Volume(1, 7, (384, 384, 384), 128),
    Volume(1, 3, (384, 384, 384), 128),
    Volume(1, 3, (512, 512, 512), 256),
)
FINISHES = {"chunks": dask.persist, "joined": dask.compute}  # the second also copies the chunks into one array


def _call(library: Any, operation: str, x: Any, w: Array) -> Any:
    """With as many channels out as in, `x` serves as `dy` too."""
    return getattr(library, operation)(*((x, w, x) if operation == "conv_grad" else (x, w)), padding="same")


def _prepare_whole(operation: str, volume: Volume) -> TimedCall:
    return TimedCall(partial(_call, convgrad, operation, *volume.operands()))


def _prepare_chunked(operation: str, volume: Volume, finish: str) -> TimedCall:
    x, w = volume.operands()
    chunked = da.from_array(x, (1, -1, *[volume.chunk_side] * 3), name=False).map_blocks(np.copy).persist()
    return TimedCall(
        lambda: FINISHES[finish](*as_list(_call(convgrad.dask, operation, chunked, w))),
        lambda results: [np.asarray(result) for result in results],
    )


def cases(options: Options) -> Iterator[Case]:
    for operation, volume in product(("conv", "conv_transpose", "conv_grad"), VOLUMES):
        whole = Contender("whole array", partial(_prepare_whole, operation, volume), "baseline")
        chunked = [
            Contender(finish, partial(_prepare_chunked, operation, volume, finish), rivals=(whole.name,))
            for finish in FINISHES
        ]
        check = Check([whole], relative_norm, TOLERANCES["float32"], sketched=True)
        yield Case(operation, str(volume), [whole, *chunked], check)
