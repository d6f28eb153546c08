"""`python -m benchmarks.suites.locality`: how the time of Winograd's and Fourier's methods depends on the data."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import convgrad
from benchmarks.measure.machine import processor_name
from benchmarks.measure.other_build import load_other_build
from benchmarks.measure.process import keep_freed_memory
from benchmarks.measure.stopwatch import paired_seconds
from benchmarks.report.table import Table, times
from benchmarks.workloads.hostile import HOSTILE_DATA
from benchmarks.workloads.layers import CONVS, Conv
from benchmarks.workloads.recordings import Operands, resnet50, segmentation

PASSES = ("y", "dx", "dw")
LAYERS = [layer for layer in CONVS if layer.kind == "3x3"]
# Layers on which Winograd only just wins have the least room.
NARROW_LAYERS = [
    Conv("16 channels", "3x3", (16, 16, 56, 56), (16, 16, 3, 3), padding=1),
    Conv("signal", "3x3", (16, 128, 2000), (128, 128, 3), padding=1),
    Conv("5x5", "other", (16, 64, 28, 28), (64, 64, 5, 5), padding=2),
]
LONG_FILTERS = [
    Conv("11x11", "other", (1, 1, 1024, 1024), (1, 1, 11, 11), padding=5),
    Conv("15x15", "other", (1, 1, 1024, 1024), (1, 1, 15, 15), padding=7),
    Conv("31x31", "other", (1, 1, 1024, 1024), (1, 1, 31, 31), padding=15),
    Conv("7x7x7", "other", (1, 1, 64, 128, 128), (1, 1, 7, 7, 7), padding=3),
    Conv("255 taps", "other", (1, 1, 1_000_000), (1, 1, 255), padding=127),
    Conv("3 to 4 channels", "other", (1, 3, 256, 256), (4, 3, 31, 31), padding=15),
]


def calls(library: ModuleType, operands: Operands, algorithm: str = "auto") -> Iterator[Callable[[], object]]:
    """One for each of PASSES."""
    x, w, dy, options = operands.x, operands.w, operands.dy, {"padding": "same", "algorithm": algorithm}
    yield partial(library.conv, x, w, **options)
    for name in ("x", "w"):
        yield partial(library.conv_grad, x, w, dy, wrt=name, **options)


def normal_operands(shapes: Conv | Operands, dtype: Any = np.float32) -> Operands:
    rng = np.random.default_rng(0)
    sizes = (shapes.x, shapes.w, shapes.y) if isinstance(shapes, Conv) else (a.shape for a in vars(shapes).values())
    return Operands(*(rng.standard_normal(size, np.float32).astype(dtype) for size in sizes))


def cost_row(name: str, layers: Sequence[Operands], other: ModuleType | None, turns: int) -> list[str]:
    """Against the other build on the same data, or else against this one on normal data."""
    totals = np.zeros((len(PASSES), 2))
    for layer in layers:
        before = calls(other, layer) if other else calls(convgrad, normal_operands(layer))
        totals += [paired_seconds(*pair, turns) for pair in zip(before, calls(convgrad, layer), strict=True)]
    return [name, *(f"{after / before - 1:+.1%}" for before, after in (*totals, totals.sum(axis=0)))]


def hostile_row(name: str, layers: Sequence[Conv], dtype: Any, turns: int) -> list[str]:
    ratios = []
    for layer in layers:
        operands = normal_operands(layer, dtype)
        HOSTILE_DATA[name](operands, np.random.default_rng(1))
        pairs = zip(calls(convgrad, operands, "direct"), calls(convgrad, operands), strict=True)
        y, dx, dw = np.array([paired_seconds(*pair, turns) for pair in pairs])
        ratios.append([auto / direct for direct, auto in (y, dx, dw, dx + dw)])
    return [name, *map(times, np.max(ratios, axis=0))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="a built checkout of another commit")
    parser.add_argument("--model", default="microsoft/resnet-50", help="its name on the Hugging Face hub, or a folder")
    parser.add_argument("--turns", type=int, default=41)
    given = parser.parse_args()
    keep_freed_memory()
    other = given.against and load_other_build(given.against)
    workloads = {layer.name: [normal_operands(layer)] for layer in LAYERS + LONG_FILTERS if other}
    workloads["ResNet-50, training"] = resnet50(given.model, training=True)
    workloads["ResNet-50, frozen statistics"] = resnet50(given.model, training=False)
    workloads["segmentation"] = segmentation()
    notes = [f"{processor_name()}, {convgrad.get_num_threads()} threads"]
    rows = [cost_row(name, layers, other, given.turns) for name, layers in workloads.items()]
    title = f"Time against {'the other build' if other else 'normal data'}"
    print(Table(title, ["layers", *PASSES, "all three"], rows, notes, 1).markdown(), end="\n\n")
    for kind, layers, second_type in (
        ("3x3", LAYERS, bfloat16),
        ("narrow", NARROW_LAYERS, bfloat16),
        ("long", LONG_FILTERS, np.float64),
    ):
        for dtype in map(np.dtype, (np.float32, second_type)):
            rows = [hostile_row(name, layers, dtype, given.turns // 8 + 1) for name in HOSTILE_DATA]
            title = f'Time against "direct": the worst of the {kind} layers in {dtype}'
            print(Table(title, ["x and dy", *PASSES, "dx and dw"], rows, notes, 1).markdown(), end="\n\n")


if __name__ == "__main__":
    main()
