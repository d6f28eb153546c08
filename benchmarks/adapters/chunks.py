"""`python -m benchmarks.adapters.chunks`: convgrad.dask on one machine, against the same call on the whole array."""

from collections.abc import Callable
from functools import partial
from time import sleep
from typing import Any

import dask
import dask.array as da
import numpy as np

import convgrad
import convgrad.dask
from benchmarks.measure.machine import processor_name
from benchmarks.measure.stopwatch import seconds
from benchmarks.report.table import Table, percent

TURNS = 5
TARGET = 0.7
CHUNK = 128
# name: (the volume's shape, the filter's, the chunks' side)
CASES = {
    "16 to 16, 3x3x3": ((1, 16, 256, 256, 256), (16, 16, 3, 3, 3), CHUNK),
    "4 to 4, 3x3x3": ((1, 4, 384, 384, 256), (4, 4, 3, 3, 3), CHUNK),
    "1 to 1, 7x7x7": ((1, 1, 384, 384, 384), (1, 1, 7, 7, 7), CHUNK),
    "1 to 1, 3x3x3": ((1, 1, 384, 384, 384), (1, 1, 3, 3, 3), CHUNK),
    "1 to 1, 3x3x3, chunks of 256": ((1, 1, 512, 512, 512), (1, 1, 3, 3, 3), 2 * CHUNK),
}


def call(library: Any, operation: str, x: Any, w: Any) -> Any:
    """With as many channels out as in, `x` serves as `dy` too."""
    return getattr(library, operation)(*((x, w, x) if operation == "conv_grad" else (x, w)), padding="same")


def race(operation: str, x: Any, chunked: da.Array, w: Any) -> list[str]:
    def lazily(finish: Callable[..., Any]) -> Any:
        return finish(call(convgrad.dask, operation, chunked, w))

    calls = partial(call, convgrad, operation, x, w), partial(lazily, dask.persist), partial(lazily, dask.compute)
    best = [np.inf] * len(calls)
    for _ in range(TURNS):
        for index, timed in enumerate(calls):
            sleep(0.05)  # for the other side's threads to stop spinning
            best[index] = min(best[index], seconds(timed))
    whole, kept, joined = best
    verdict = "met" if whole / kept >= TARGET else "missed"
    return [f"{1e3 * whole:.0f}", percent(whole / kept), verdict, percent(whole / joined)]


def main() -> None:
    rng, rows = np.random.default_rng(0), []
    for name, (x_shape, w_shape, side) in CASES.items():
        x, w = rng.standard_normal(x_shape, np.float32), rng.standard_normal(w_shape, np.float32)
        chunked = da.from_array(x, (1, -1, side, side, side), name=False).map_blocks(np.copy).persist()
        rows += [[name, each, *race(each, x, chunked, w)] for each in ("conv", "conv_transpose", "conv_grad")]
    header = ["channels and kernel", "call", "in memory, ms", "as chunks", f"against {TARGET:.0%}", "joined"]
    notes = [f"{processor_name()}, {convgrad.get_num_threads()} threads, dask {dask.__version__}"]
    print(Table("Dask's share of the in-memory speed", header, rows, notes).markdown())


if __name__ == "__main__":
    main()
