"""`python -m benchmarks.gpu`: convgrad against PyTorch with cuDNN on one GPU, timed with events."""

import argparse
import sys
import time
import traceback
from dataclasses import replace
from statistics import geometric_mean

import pycuda.autoprimaryctx
import torch
from pycuda import driver

import convgrad
from benchmarks.gpu.work import TARGETS, Target, shrunk
from benchmarks.report.table import NOTHING, Table, percent, short_layout, times
from benchmarks.suites.gpu_race import best_seconds, compile_for, race
from benchmarks.workloads.layers import Layer, Slice

GROWTH = 16  # of the CPU benchmark's batches, to fill an H100
TURNS, CALLS_PER_TURN = 5, 5
COPY_BYTES = 2**30


def grown(layer: Layer) -> Layer:
    """A volume has no batch, so it gets more channels."""
    layer = replace(layer, x=(GROWTH * layer.x[0], *layer.x[1:]))
    return replace(layer, bounds=((0, layer.x[0]), *layer.bounds[1:])) if isinstance(layer, Slice) else layer


def copy_bandwidth(size: int) -> float:
    source, target = driver.mem_alloc(size), driver.mem_alloc(size)
    return 2 * size / best_seconds(lambda: driver.memcpy_dtod(target, source, size), TURNS, CALLS_PER_TURN)


def race_target(target: Target, turns: int, calls: int, bandwidth: float) -> tuple[float, float] | None:
    """The means of its ratios and of its shares of the bandwidth; None if a case fails.

    Each case is printed as soon as it is timed, as the run may be cut short.
    """
    print(f"\n{target.label}", flush=True)
    ratios, shares = [], []
    for case in target.cases:
        print(f"  {case.layer.name:18} {short_layout(case.layout):5} {case.dtype}:", end=" ", flush=True)
        try:
            ours, theirs = race(case, turns, calls)
            ratios.append(theirs / ours)
            shares.append(case.moved_bytes / ours / bandwidth)
            figures = f"{1e6 * ours:6.0f} µs, PyTorch {1e6 * theirs:6.0f} µs, {times(ratios[-1])}"
            print(f"{figures}, {percent(shares[-1])} of copy", flush=True)
            torch.cuda.empty_cache()
            convgrad.cuda.empty_cache()
        except Exception:
            print("FAILED", traceback.format_exc(), sep="\n", flush=True)
    return (geometric_mean(ratios), geometric_mean(shares)) if len(ratios) == len(target.cases) else None


def summary_row(target: Target, means: tuple[float, float] | None, is_rehearsal: bool) -> list[str]:
    wanted = times(target.ratio) + (f", {percent(target.share_of_copy)}" if target.share_of_copy else "")
    if means is None:
        return [target.label, wanted, NOTHING, NOTHING, "failed"]
    ratio, share = means
    verdict = "met" if ratio >= target.ratio and share >= target.share_of_copy else "missed"
    return [target.label, wanted, times(ratio), percent(share), "" if is_rehearsal else verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the labels of the targets to run")
    parser.add_argument("--rehearse", action="store_true", help="tiny layers and PyTorch on the CPU, for the emulator")
    arguments = parser.parse_args()
    resized, turns, calls = (shrunk, 1, 1) if arguments.rehearse else (grown, TURNS, CALLS_PER_TURN)
    torch.set_default_device("cpu" if arguments.rehearse else "cuda")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    bandwidth = copy_bandwidth(2**20 if arguments.rehearse else COPY_BYTES)
    notes = [f"{pycuda.autoprimaryctx.device.name()}, copy {bandwidth / 1e9:.0f} GB/s, torch {torch.__version__}."]
    notes += ["A rehearsal: these figures mean nothing."] * arguments.rehearse
    print(*notes, flush=True)

    targets = [
        replace(target, cases=[replace(case, layer=resized(case.layer)) for case in target.cases])
        for target in TARGETS
        if arguments.only in target.label
    ]
    start = time.monotonic()
    variants = compile_for(case for target in targets for case in target.cases)
    print(f"{variants} variants were ready after {time.monotonic() - start:.0f} s.", flush=True)
    means = [race_target(target, turns, calls, bandwidth) for target in targets]
    rows = [summary_row(target, mean, arguments.rehearse) for target, mean in zip(targets, means, strict=True)]
    print("", Table("Targets", ["work", "target", "ratio", "of copy", ""], rows, notes).text(), sep="\n")
    sys.exit(None in means)


if __name__ == "__main__":
    main()
