"""`python -m benchmarks.gpu`: convgrad against PyTorch with cuDNN on one GPU, timed with events."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean

import pycuda.autoprimaryctx
import torch
from pycuda import driver

from benchmarks.contenders import Forms, with_torch
from benchmarks.gpu.work import TARGETS, on_the_gpu, operands_of, shrunk
from benchmarks.measure.sketch import disagreement, sketch
from benchmarks.report.table import Table, percent, short_layout, times
from benchmarks.workloads.cases import Case
from benchmarks.workloads.layers import Layer, Slice

GROWTH = 16  # of the CPU benchmark's batches, to fill an H100
TURNS, CALLS_PER_TURN = 5, 5
COPY_BYTES = 2**30


def grown(layer: Layer) -> Layer:
    """A volume has no batch, so it gets more channels."""
    layer = replace(layer, x=(GROWTH * layer.x[0], *layer.x[1:]))
    return replace(layer, bounds=((0, layer.x[0]), *layer.bounds[1:])) if isinstance(layer, Slice) else layer


def best_seconds(run: Callable[[], object], turns: int, calls: int) -> float:
    """Both libraries launch on the default stream, where the events are recorded."""
    start, end = driver.Event(), driver.Event()
    best = float("inf")
    for _ in range(turns):
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        best = min(best, end.time_since(start) / 1e3 / calls)
    return best


def copy_bandwidth(size: int) -> float:
    source, target = driver.mem_alloc(size), driver.mem_alloc(size)
    return 2 * size / best_seconds(lambda: driver.memcpy_dtod(target, source, size), TURNS, CALLS_PER_TURN)


def race(case: Case, turns: int, calls: int) -> tuple[float, float]:
    """The seconds of convgrad and of PyTorch's best form. The first calls compile and autotune, and are compared."""
    operands = operands_of(case)
    ours = on_the_gpu(case, operands)
    theirs: Forms = getattr(with_torch, case.operation)(case, case.layer, operands)
    sketches = [[sketch(result) for result in form.export(form.run())] for form in (ours, *theirs.values())]
    if wrong := disagreement(case, *sketches[:2]):
        sys.exit(f"{case.operation} {case.layer.name} {case.layout} {case.dtype}: {wrong}")
    return best_seconds(ours.run, turns, calls), min(best_seconds(form.run, turns, calls) for form in theirs.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the labels of the targets to run")
    parser.add_argument("--rehearse", action="store_true", help="tiny layers and PyTorch on the CPU, for the emulator")
    arguments = parser.parse_args()
    resized, turns, calls = (shrunk, 1, 1) if arguments.rehearse else (grown, TURNS, CALLS_PER_TURN)
    torch.set_default_device("cpu" if arguments.rehearse else "cuda")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    bandwidth = copy_bandwidth(2**20 if arguments.rehearse else COPY_BYTES)

    summary = []
    for target in (target for target in TARGETS if arguments.only in target.label):
        rows, ratios, shares = [], [], []
        for case in (replace(case, layer=resized(case.layer)) for case in target.cases):
            ours, theirs = race(case, turns, calls)
            torch.cuda.empty_cache()
            ratios.append(theirs / ours)
            shares.append(case.moved_bytes / ours / bandwidth)
            figures = f"{1e6 * ours:.0f}", f"{1e6 * theirs:.0f}", times(ratios[-1]), percent(shares[-1])
            rows.append([case.layer.name, f"{short_layout(case.layout)}, {case.dtype}", *figures])
        print(Table(target.label, ["layer", "", "convgrad µs", "PyTorch µs", "ratio", "of copy"], rows).text(), "\n")
        ratio, share = geometric_mean(ratios), geometric_mean(shares)
        wanted = times(target.ratio) + (f", {percent(target.share_of_copy)}" if target.share_of_copy else "")
        verdict = "met" if ratio >= target.ratio and share >= target.share_of_copy else "missed"
        summary.append([target.label, wanted, times(ratio), percent(share), "" if arguments.rehearse else verdict])
    notes = [f"{pycuda.autoprimaryctx.device.name()}, copy {bandwidth / 1e9:.0f} GB/s, torch {torch.__version__}."]
    notes += ["A rehearsal: these figures mean nothing."] * arguments.rehearse
    print(Table("Targets", ["work", "target", "ratio", "of copy", ""], summary, notes).text())


if __name__ == "__main__":
    main()
