"""`make gpu-model`: each kernel's traffic and occupancy as the emulator and nvcc give them, and a call's host time."""

import argparse
import timeit
from dataclasses import replace
from math import prod

from benchmarks.gpu.counts import Kernel, count_call, sample, total, used_share
from benchmarks.gpu.work import TARGETS, on_the_gpu, operands_of, shrunk
from benchmarks.report.table import NOTHING, Table, percent, short_layout
from benchmarks.workloads.layers import Conv
from benchmarks.workloads.problems import Case

HEADER = ["layer", "", "kernel", "of sectors", "loads used", "stores used", "conflicts", "in main loop"]
HEADER += ["registers", "spills", "warps", "KB in flight", "loads per dy"]
MINOR_SHARE = 0.02  # of a call's sectors: a kernel under it gets no row
CALLS = 20


def sectors(kernels: list[Kernel]) -> int:
    return total(kernels, "load_sectors") + total(kernels, "store_sectors")


def traffic(kernels: list[Kernel]) -> list[str]:
    def conflicts(prefix: str) -> str:
        wavefronts = total(kernels, f"{prefix}wavefronts")
        return percent(total(kernels, f"{prefix}conflicts") / wavefronts if wavefronts else None)

    return [percent(used_share(kernels)), percent(used_share(kernels, "store")), conflicts(""), conflicts("main_loop_")]


def rows_of(case: Case) -> list[list[str]]:
    kernels, layer = count_call(case), case.layer
    loads = (
        f"{total(kernels, 'loads') / prod(layer.y):.1f}"
        if isinstance(layer, Conv) and layer.kind == "depthwise"
        else NOTHING
    )
    rows = [[layer.name, f"{short_layout(case.layout)}, {case.dtype}", "all", "", *traffic(kernels), *[""] * 4, loads]]
    for kernel in kernels:
        if (share := sectors([kernel]) / sectors(kernels)) >= MINOR_SHARE:
            code, in_flight = kernel.assembly, round(kernel.bytes_in_flight / 1024)
            occupancy = map(str, (code.registers, code.spilled_bytes, kernel.resident_warps, in_flight or NOTHING))
            rows.append(["", "", kernel.kernel, percent(share), *traffic([kernel]), *occupancy, ""])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the labels of the work to model")
    parser.add_argument("--host", action="store_true", help="time a repeated call on the host instead")
    arguments = parser.parse_args()
    targets = [target for target in TARGETS if arguments.only in target.label]
    if arguments.host:
        cases = [replace(target.cases[0], layer=shrunk(target.cases[0].layer)) for target in targets]
        # An upload would wait for the queued kernels, which here never have to run.
        ready = [on_the_gpu(case, operands_of(case)).run for case in cases]
        best = [min(timeit.repeat(run, number=CALLS, repeat=300)) / CALLS for run in ready]
        rows = [[target.label, f"{1e6 * seconds:.0f}"] for target, seconds in zip(targets, best, strict=True)]
        print(Table("A repeated call", ["work", "host µs"], rows, label_columns=1).text())
        return
    for target in targets:
        rows = [row for case in target.cases for row in rows_of(replace(case, layer=sample(case.layer)))]
        print(Table(target.label, HEADER, rows, label_columns=3).text(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
