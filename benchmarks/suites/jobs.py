"""What matters to a batch job: the import, sharing the cores, and Ctrl-C. No process here has a thread setting."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import convgrad
from benchmarks.measure.checks import relative_norm, sketch
from benchmarks.measure.race import Race
from benchmarks.measure.results import Figures
from benchmarks.measure.suite import KEEP_FREED_MEMORY, Case, Check, Contender, Options, Setup, TimedCall, as_list
from benchmarks.workloads.layers import CONVS
from benchmarks.workloads.operands import Array, normal_noise
from benchmarks.workloads.problems import TOLERANCES

Call = Callable[[], Any]

IMPORTS = 7
IMPORT_PROGRAM = """
import time, numpy
began = time.perf_counter()
import convgrad
print(time.perf_counter() - began)
"""
BUSY_PROGRAM = """
import os
parent = os.getppid()
while os.getppid() == parent: pass  # so that a killed run does not leave it spinning
"""
ALTERNATIONS = 100
CALLERS = 16
REPEATS_BY_BATCH = {1: 12, 16: 3}  # of the mix of calls, to give every caller several
# Short calls: the operation, the shapes of x and w, and how many of them make a loop of a few tenths of a second.
SHORT_CALLS = {
    "small conv_grad": ("conv_grad", (2, 32, 28, 28), (32, 32, 3, 3), 400),
    "large conv_grad": ("conv_grad", (16, 32, 56, 56), (32, 32, 3, 3), 20),
    "9x9 filter": ("conv", (1, 1, 512, 512), (1, 1, 9, 9), 200),
}
BESIDE_A_PRODUCT, BESIDE_A_PROCESS = "in turns with NumPy's matrix product", "beside a busy process"


def _case(group: str, name: str, ours: Contender, baseline: Contender, figures: Callable[[Race], Figures]) -> Case:
    baseline = replace(baseline, role="baseline")
    check = Check([baseline], relative_norm, TOLERANCES["float32"])
    return Case(group, name, [baseline, replace(ours, rivals=(baseline.name,))], check, figures)


def _import_time() -> Figures:
    seconds = min(float(subprocess.check_output([sys.executable, "-c", IMPORT_PROGRAM])) for _ in range(IMPORTS))
    return {"least ms": round(1e3 * seconds), "target": "50"}


def _openmp_pools() -> int:
    return len({line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libgomp" in line})


def _prepare_with_torch(alternates: bool) -> TimedCall:
    import torch

    shapes = {"x": (4, 64, 28, 28), "w": (64, 64, 3, 3)}
    x, w = (torch.from_numpy(normal_noise(name, shape)) for name, shape in shapes.items())
    ours, theirs = partial(convgrad.conv, x, w), partial(torch.nn.functional.conv2d, x, w)
    calls = [ours, theirs] * ALTERNATIONS if alternates else [ours] * ALTERNATIONS + [theirs] * ALTERNATIONS

    def run() -> None:
        for call in calls:
            call()

    return TimedCall(run, lambda _: [np.asarray(ours()), np.asarray(theirs())], inspect=_openmp_pools)


def _pool_figures(race: Race) -> Figures:
    entry = race.finishers.get("alternating")
    return {"OpenMP pools": entry.inspect(), "target": "1 pool"} if entry else {}


def _mixed_calls(batch: int) -> list[Call]:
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


def _make(call: Call) -> None:
    """Drops the result, as a whole mix's would fill the memory."""
    call()


def _sketch_of(call: Call) -> Array:
    return sketch(as_list(call())[0])


def _prepare_callers(batch: int, callers: int) -> TimedCall:
    calls, pool = _mixed_calls(batch), ThreadPoolExecutor(callers)
    repeated = calls * REPEATS_BY_BATCH[batch]
    return TimedCall(lambda: list(pool.map(_make, repeated)), lambda _: list(pool.map(_sketch_of, calls)))


@contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BUSY_PROGRAM]) as busy:
        try:
            yield
        finally:
            busy.kill()


def _prepare_crowded(situation: str, name: str, one_thread: bool) -> TimedCall:
    """A whole loop is timed, since the cost of a crowd is in its rare stalls, which a median would leave out."""
    operation, x_shape, w_shape, repeats = SHORT_CALLS[name]
    x, w, matrix = normal_noise("x", x_shape), normal_noise("w", w_shape), normal_noise("matrix", (256, 256))
    call = partial(convgrad.conv, x, w) if operation == "conv" else partial(convgrad.conv_grad, x, w, x, padding=1)
    if one_thread:
        convgrad.set_num_threads(1)

    def loop() -> Any:
        with _busy_process() if situation == BESIDE_A_PROCESS else nullcontext():
            for _ in range(repeats):
                if situation == BESIDE_A_PRODUCT:
                    np.matmul(matrix, matrix)
                results = call()
        return results

    return TimedCall(loop)


def _long_calls() -> list[Call]:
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


def _seconds_to_stop(call: Call) -> float:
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


def _interrupt_times() -> Figures:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits that it is ignored
    delays = list(map(_seconds_to_stop, _long_calls()))
    return {"long calls": len(delays), "slowest ms": round(1e3 * max(delays)), "target": "500"}


def cases(options: Options) -> Iterator[Case]:
    yield Case("import", "after NumPy", figures=lambda race: race.processes.call_apart("import", _import_time))
    for first in ("convgrad", "torch"):
        setup = Setup(environment=KEEP_FREED_MEMORY, first_import=first)
        alternating = Contender("alternating", partial(_prepare_with_torch, alternates=True), setup=setup)
        apart = Contender("apart", partial(_prepare_with_torch, alternates=False), setup=setup)
        yield _case("with PyTorch's calls", f"{first} imported first", alternating, apart, _pool_figures)
    for batch in REPEATS_BY_BATCH:
        many = Contender(f"{CALLERS} callers", partial(_prepare_callers, batch, CALLERS))
        one = Contender("1 caller", partial(_prepare_callers, batch, 1))
        yield _case("a mix of every operation", f"batch {batch}", many, one, lambda _: {"target": "0.9"})
    for situation, name in product((BESIDE_A_PRODUCT, BESIDE_A_PROCESS), SHORT_CALLS):
        team = Contender("convgrad", partial(_prepare_crowded, situation, name, one_thread=False))
        alone = Contender("1 thread", partial(_prepare_crowded, situation, name, one_thread=True))
        yield _case(situation, name, team, alone, lambda _: {"target": "0.87"})
    yield Case("Ctrl-C", "until it stops", figures=lambda race: race.processes.call_apart("Ctrl-C", _interrupt_times))
