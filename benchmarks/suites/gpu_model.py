"""On the emulator: each kernel's traffic and occupancy, as it and nvcc give them, and the host's time for a call."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

from benchmarks.contenders import call_of, with_convgrad
from benchmarks.gpu.counts import Kernel, count_call, sample, total, used_share
from benchmarks.gpu.work import GROUPS, name_of, on_the_gpu, operands_of, shrunk
from benchmarks.measure.checks import relative_norm
from benchmarks.measure.results import Figures
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.layers import Conv
from benchmarks.workloads.problems import Problem

MINOR_SHARE = 0.02  # of a call's sectors: a kernel under it gets no row


def _sectors(kernels: list[Kernel]) -> int:
    return total(kernels, "load_sectors") + total(kernels, "store_sectors")


def _traffic(kernels: list[Kernel]) -> Figures:
    shares = {"% of loads used": used_share(kernels), "% of stores used": used_share(kernels, "store")}
    for heading, prefix in ("% conflicts", ""), ("% in main loop", "main_loop_"):
        if wavefronts := total(kernels, f"{prefix}wavefronts"):
            shares[heading] = total(kernels, f"{prefix}conflicts") / wavefronts
    return {heading: round(100 * share) for heading, share in shares.items()}


def _occupancy(kernel: Kernel) -> Figures:
    code = kernel.assembly
    figures: Figures = {"registers": code.registers, "spills": code.spilled_bytes, "warps": kernel.resident_warps}
    return figures | ({"KB in flight": round(kernel.bytes_in_flight / 1024)} if kernel.bytes_in_flight else {})


def _row(group: str, name: str, figures: Figures) -> Case:
    return Case(group, name, figures=lambda _: figures)


def _rows(group: str, problem: Problem) -> Iterator[Case]:
    """One for the whole call, and one for each of its kernels."""
    launched, layer = count_call(problem), problem.layer
    figures = _traffic(launched)
    if isinstance(layer, Conv) and layer.kind == "depthwise":
        figures["loads per dy"] = round(total(launched, "loads") / prod(layer.y), 1)
    yield _row(group, name_of(problem), figures)
    for number, kernel in enumerate(launched, 1):
        if (share := _sectors([kernel]) / _sectors(launched)) >= MINOR_SHARE:
            figures = _traffic([kernel]) | {"% of sectors": round(100 * share)} | _occupancy(kernel)
            yield _row(group, f"{name_of(problem)}: {number} {kernel.kernel}", figures)


def kernels(options: Options) -> Iterator[Case]:
    for group, problems in GROUPS.items():
        for problem in problems:
            if options.wants(group, name_of(problem)):
                yield from _rows(group, replace(problem, layer=sample(problem.layer)))


def _host_case(group: str, problem: Problem) -> Case:
    call = on_the_gpu(problem, operands_of(problem))
    fetched = [result.get() for result in call.export(call.run())]
    ours = Contender("convgrad", lambda: TimedCall(call.run, lambda _: fetched))
    on_the_cpu = Contender("the CPU", partial(call_of, with_convgrad, problem, operands_of(problem)), "baseline")
    return Case("a repeated call", group, [ours], Check([on_the_cpu], relative_norm, problem.tolerance))


def host_times(options: Options) -> list[Case]:
    """Every upload and download comes first, as it would wait for the timed calls' kernels, which never have to run."""
    return [_host_case(group, replace(first, layer=shrunk(first.layer))) for group, (first, *_) in GROUPS.items()]
