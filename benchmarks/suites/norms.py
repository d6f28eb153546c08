"""`python -m benchmarks.suites.norms`: `normalize` against PyTorch's separate operators, and the cost of `enable`."""

import argparse
from functools import partial
from statistics import geometric_mean
from timeit import repeat

import numpy as np
import torch
from torch.nn import functional

import convgrad
import convgrad.torch
from benchmarks.measure.machine import processor_name
from benchmarks.measure.process import keep_freed_memory
from benchmarks.measure.stopwatch import paired_seconds
from benchmarks.report.table import Table, times

# The shape, the groups (0 for a batch norm) and the activation.
CASES = (
    ((16, 64, 56, 56), 0, "relu"),
    ((16, 144, 56, 56), 0, "relu6"),
    ((16, 256, 14, 14), 0, "relu"),
    ((16, 960, 7, 7), 0, "hardswish"),
    ((1, 32, 64, 64, 64), 32, "leaky_relu"),
    ((4, 128, 64, 64), 32, "silu"),
    ((8, 256, 16, 16), 32, "silu"),
    ((8, 192, 28, 28), 8, "gelu"),
)
TURNS = 25
TARGET = 2.0
CALLS = 2000


def speed_up(shape: tuple[int, ...], groups: int, act: str, channels_last: bool) -> float:
    """Of both passes together."""
    x, dy = torch.randn(shape), torch.randn(shape)
    if channels_last:
        x, dy = (image.movedim(1, -1).contiguous().movedim(-1, 1) for image in (x, dy))
    bn, arrays = convgrad.BatchNorm.identity(shape[1]), (x.numpy(), dy.numpy())
    scale, bias, mean, var = (torch.tensor(np.array(each)) for each in (bn.scale, bn.bias, bn.mean, bn.var))
    inputs = [tensor.requires_grad_() for tensor in (x, scale, bias)]
    norm = convgrad.GroupNorm(bn.scale, bn.bias, groups) if groups else bn
    activate = torch.relu_ if act == "relu" else getattr(functional, act)

    def ours() -> object:
        return convgrad.normalize_grad(convgrad.normalize(arrays[0], norm, act=act)[1], arrays[1])

    def theirs() -> object:
        y = (
            functional.group_norm(x, groups, scale, bias)
            if groups
            else functional.batch_norm(x, mean, var, scale, bias, True)
        )
        return torch.autograd.grad(activate(y), inputs, dy)

    our_seconds, their_seconds = paired_seconds(ours, theirs, TURNS)
    return their_seconds / our_seconds


def call_cost(channels: int) -> str:
    call = partial(functional.conv2d, torch.ones(1, channels, 5, 5), torch.ones(channels, channels, 3, 3))
    stock = min(repeat(call, number=CALLS))
    with convgrad.torch.enable():
        enabled = min(repeat(call, number=CALLS))
    return f"{1e6 * enabled / CALLS:.0f} µs against stock's {1e6 * stock / CALLS:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--markdown", action="store_true", help="print the table of docs/performance.md")
    markdown = parser.parse_args().markdown
    keep_freed_memory()
    ratios = [[speed_up(shape, groups, act, last) for last in (False, True)] for shape, groups, act in CASES]
    rows = [
        [str(list(shape)), f"{groups} groups" if groups else "batch", act, *map(times, pair)]
        for (shape, groups, act), pair in zip(CASES, ratios, strict=True)
    ]
    mean = geometric_mean(ratio for pair in ratios for ratio in pair)
    notes = [
        f"Geometric mean {times(mean)}" + ("" if markdown else f", target {times(TARGET)}"),
        f"A tiny convolution under enable: taken, {call_cost(8)}; handed back, {call_cost(2)}",
        f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}",
    ]
    Table("normalize, both passes", ["x", "norm", "act", "channels first", "channels last"], rows, notes, 3).show(
        markdown
    )


if __name__ == "__main__":
    main()
