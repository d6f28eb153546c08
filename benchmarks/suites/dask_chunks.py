"""`python -m benchmarks.suites.dask_chunks`: convgrad.dask on one machine, against the same call on the whole array."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import starmap
from time import sleep
from typing import Any

import dask
import dask.array as da
import numpy as np

import convgrad
import convgrad.dask
from benchmarks.measure.machine import processor_name
from benchmarks.measure.stopwatch import seconds
from benchmarks.report.table import TIMES, Table, percent

TURNS = 5
TARGET = 0.7
CHUNK = 128
OPERATIONS = ("conv", "conv_transpose", "conv_grad")
# The channels in and out, the kernel's side, the volume, and the chunks' side.
CASES = (
    (16, 3, (256, 256, 256), CHUNK),
    (4, 3, (384, 384, 256), CHUNK),
    (1, 7, (384, 384, 384), CHUNK),
    (1, 3, (384, 384, 384), CHUNK),
    (1, 3, (512, 512, 512), 2 * CHUNK),
)


def call(library: Any, operation: str, x: Any, w: Any) -> Any:
    """With as many channels out as in, `x` serves as `dy` too."""
    return getattr(library, operation)(*((x, w, x) if operation == "conv_grad" else (x, w)), padding="same")


def race(operation: str, x: Any, chunked: da.Array, w: Any) -> list[float]:
    """The best seconds in memory, from chunks to chunks, and from chunks to one array."""

    def lazily(finish: Callable[..., Any]) -> Any:
        return finish(call(convgrad.dask, operation, chunked, w))

    calls = partial(call, convgrad, operation, x, w), partial(lazily, dask.persist), partial(lazily, dask.compute)
    best = [np.inf] * len(calls)
    for _ in range(TURNS):
        for index, timed in enumerate(calls):
            sleep(0.05)  # for the other side's threads to stop spinning
            best[index] = min(best[index], seconds(timed))
    return best


def row(channels: int, kernel: int, volume: tuple[int, ...], side: int) -> list[str]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, channels, *volume), np.float32)
    w = rng.standard_normal((channels, channels, kernel, kernel, kernel), np.float32)
    chunked = da.from_array(x, (1, -1, side, side, side), name=False).map_blocks(np.copy).persist()
    whole, kept, joined = np.transpose([race(operation, x, chunked, w) for operation in OPERATIONS])
    labels = f"{channels} to {channels}, {kernel}³", f" {TIMES} ".join(map(str, volume)), f"{side}³"
    spread = f"{percent(min(whole / joined))} to {percent(max(whole / joined))}"
    verdict = "met" if min(whole / kept) >= TARGET else "missed"
    return [*labels, f"{1e3 * whole[0]:.0f} ms", *map(percent, whole / kept), spread, percent(TARGET), verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--markdown", action="store_true", help="print the table of docs/performance.md")
    markdown = parser.parse_args().markdown
    header = ["channels, kernel", "volume", "chunk", "conv in memory", *OPERATIONS, "joined", "target", "verdict"]
    notes = [f"{processor_name()}, {convgrad.get_num_threads()} threads, dask {dask.__version__}"]
    Table("Dask's share of the in-memory speed", header, list(starmap(row, CASES)), notes, 3).show(markdown)


if __name__ == "__main__":
    main()
