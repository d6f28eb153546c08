"""`python -m benchmarks.suites.jobs`: what matters to a batch job, measured on the convgrad of this environment."""

import argparse
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np

import convgrad
from benchmarks.measure.machine import processor_name
from benchmarks.measure.process import NO_PAGE_FAULTS
from benchmarks.report.table import Table, percent, times
from benchmarks.workloads.layers import CONVS

TURNS = 7
CALLERS = 16
Call = Callable[[], object]

IMPORT = """
import time, numpy
began = time.perf_counter()
import convgrad
print(time.perf_counter() - began)
"""
# Prints the best time of alternating calls over that of the same calls made apart, and the libgomps loaded.
ALTERNATE = """
import {}, {}
import re, time, timeit
x, w = torch.randn(4, 64, 28, 28), torch.randn(64, 64, 3, 3)
ours, theirs = lambda: convgrad.conv(x, w), lambda: torch.nn.functional.conv2d(x, w)
calls = ours, theirs, lambda: (ours(), theirs())
first, second, both = map(min, zip(*([timeit.timeit(call, number=100) for call in calls] for _ in range(7))))
print(both / (first + second), len(set(re.findall("/.*libgomp.*", open("/proc/self/maps").read()))))
"""


def python_output(source: str) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", source], text=True, env=os.environ | NO_PAGE_FAULTS)
    return [float(word) for word in output.split()]


def mixed_calls(batch: int) -> list[Call]:
    """Every operation, on each of the benchmark's layers."""
    rng = np.random.default_rng(0)
    calls: list[Call] = []
    for layer in CONVS:
        shapes = (min(batch, layer.x[0]), *layer.x[1:]), layer.w, (min(batch, layer.x[0]), *layer.y[1:])
        x, w, dy = (rng.standard_normal(shape, np.float32) for shape in shapes)
        options: dict[str, Any] = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
        calls += [
            partial(convgrad.conv, x, w, **options),
            partial(convgrad.conv_grad, x, w, dy, **options),
            partial(convgrad.resnet_unit, x, w, convgrad.BatchNorm.identity(len(w)), mode="frozen", **options),
            partial(convgrad.prelu_grad, dy, 0.25, dy),
            partial(convgrad.slice_grad, x[..., 1:], x.shape, np.s_[..., 1:]),
            partial(convgrad.vol2col, x[:1], (2,) * layer.rank, stride=2),
        ]
    return calls


def make(call: Call) -> None:
    call()


def shared_throughput(calls: list[Call]) -> float:
    """That of many callers, over that of one that has every core."""
    best = dict.fromkeys((1, CALLERS), float("inf"))
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(CALLERS) as many:
        for _ in range(TURNS):
            for callers, pool in ((1, one), (CALLERS, many)):
                sleep(0.1)  # for the other side's threads to stop spinning
                began = perf_counter()
                list(pool.map(make, calls))
                best[callers] = min(best[callers], perf_counter() - began)
    return best[1] / best[CALLERS]


def crowded_over_alone(between: Call, calls: list[Call]) -> list[float]:
    """For each call, a loop's time with the default team over its time with one thread."""

    def mean_seconds(call: Call) -> float:
        began, turns = perf_counter(), 0
        while perf_counter() < began + 0.6:
            between(), call()
            turns += 1
        return (perf_counter() - began) / turns

    def ratio(call: Call) -> float:
        with convgrad.threads(1):
            alone = mean_seconds(call)
        return mean_seconds(call) / alone

    return [median(ratio(call) for _ in range(3)) for call in calls]


def crowding() -> Iterator[tuple[str, list[float]]]:
    ones = partial(np.ones, dtype=np.float32)
    small, large, w, matrix = ones((2, 32, 28, 28)), ones((16, 32, 56, 56)), ones((32, 32, 3, 3)), ones((256, 256))
    calls: list[Call] = [partial(convgrad.conv_grad, x, w, x, padding=1) for x in (small, large)]
    calls.append(partial(convgrad.conv, ones((1, 1, 512, 512)), ones((1, 1, 9, 9))))
    yield "in turns with NumPy's matrix product", crowded_over_alone(lambda: matrix @ matrix, calls)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            ratios = crowded_over_alone(lambda: None, calls)
        finally:
            busy.kill()
    yield "beside a busy process", ratios


def long_calls() -> list[Call]:
    def ones(*shape: int) -> Any:
        return np.broadcast_to(np.float32(1), shape)

    volume, bn = ones(1, 64, 256, 256, 256), convgrad.BatchNorm.identity(64)
    return [
        partial(convgrad.conv, volume, ones(64, 64, 3, 3, 3)),
        partial(convgrad.conv, ones(1, 1, 300, 300, 300), ones(1, 1, 63, 63, 63)),
        partial(convgrad.conv, ones(64, 64, 80, 80), ones(64, 64, 65, 65)),
        partial(convgrad.conv_transpose, ones(64, 4096, 32, 32), ones(4096, 16, 9, 9)),
        partial(convgrad.conv_grad, volume, ones(64, 64, 3, 3, 3), volume, padding=1),
        partial(convgrad.conv_grad, volume, ones(64, 1, 7, 7, 7), volume, padding=3, groups=64),
        partial(convgrad.resnet_unit, volume, ones(64, 64, 3, 3, 3), bn),
        partial(convgrad.vol2col, ones(4, 300, 300, 300), 3),
        partial(convgrad.col2vol, ones(1, *[64] * 3, *[128] * 3), [191] * 3),
        partial(convgrad.prelu_grad, ones(2**20, 3, 2**14), ones(3), ones(2**20, 3, 2**14), wrt="alpha"),
        partial(convgrad.slice_grad, ones(2**15, 2**15), (2**16, 2**15), np.s_[::2]),
    ]


def seconds_to_stop(call: Call) -> float:
    sent = []

    def interrupt() -> None:
        sent.append(perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Timer(0.2, interrupt).start()
    try:
        while True:
            call()
    except KeyboardInterrupt:
        return perf_counter() - sent[0]


def measurements() -> Iterator[list[str]]:
    fastest = min(python_output(IMPORT)[0] for _ in range(TURNS))
    yield ["importing convgrad, after NumPy", "50 ms", f"{1e3 * fastest:.0f} ms"]
    orders = permutations(("convgrad", "torch"))
    ratios, pools = zip(*(python_output(ALTERNATE.format(*order)) for order in orders), strict=True)
    yield ["OpenMP pools beside PyTorch, in either import order", "1", f"{max(pools):.0f}"]
    spread = " to ".join(map(times, sorted(ratios)))
    yield ["time of alternating with PyTorch's calls, over the same calls made apart", "-", spread]
    for batch, repeats in ((1, 12), (16, 3)):
        share = shared_throughput(mixed_calls(batch) * repeats)
        yield [f"throughput of {CALLERS} callers over one, at batch {batch}", "90%", percent(share)]
    for situation, slowdowns in crowding():
        spread = f"{times(min(slowdowns))} to {times(max(slowdowns))}"
        yield [f"time of short calls {situation}, over that on one thread", "1.15x", spread]
    delays = list(map(seconds_to_stop, long_calls()))
    yield [f"Ctrl-C, slowest of {len(delays)} long calls", "500 ms", f"{1e3 * max(delays):.0f} ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--markdown", action="store_true", help="print the table of docs/performance.md")
    markdown = parser.parse_args().markdown
    signal.signal(signal.SIGINT, signal.default_int_handler)
    notes = [f"{processor_name()}, {convgrad.get_num_threads()} threads, {Path(convgrad.__file__).parent}"]
    Table("Batch jobs", ["what", "target", "measured"], list(measurements()), notes, 1).show(markdown)


if __name__ == "__main__":
    main()
