"""`python -m benchmarks.adapters.steps`: whole training steps in PyTorch, stock against accelerated.

Each runs in both memory formats, and is judged by its faster one. All four share one process, and so its OpenMP pool,
and take turns. "best" is the ratio of the best times, and "median" that of the median turn. A target is met only if
both reach it.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.adapters.networks import NETWORKS, Network
from benchmarks.measure.machine import processor_name
from benchmarks.measure.process import keep_freed_memory
from benchmarks.measure.stopwatch import seconds
from benchmarks.report.table import Table, percent, times
from convgrad.torch import accelerate

CONVOLUTIONS = (
    *("aten::convolution", "aten::convolution_backward"),
    *("convgrad::conv", "convgrad::conv_transpose", "convgrad::conv_grad"),
)
CHANNELS = ("first", "last")
PROFILES = 3
Step = Callable[[], float]


def training_step(model: nn.Module, images: Tensor, labels: Tensor) -> Step:
    """Forward, cross-entropy, backward and SGD with momentum. The step returns its loss."""
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> float:
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
        return float(loss.detach())

    return step


def convolution_share(step: Step) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        whole = seconds(step)
    return float(sum(event.cpu_time_total for event in profile.events() if event.name in CONVOLUTIONS)) / 1e6 / whole


def first_losses_agree(steps: list[Step]) -> bool:
    losses = []
    for step in steps:
        torch.manual_seed(0)  # for dropout
        losses.append([step(), step()])
    return bool(torch.allclose(*torch.tensor(losses), rtol=1e-2))


def stock_and_accelerated(network: Network, channels: str) -> list[Step]:
    torch.manual_seed(0)
    last = torch.channels_last if len(network.batch) == 4 else torch.channels_last_3d
    memory_format = last if channels == "last" else torch.contiguous_format
    stock = network.build().to(memory_format=memory_format)
    images = torch.randn(network.batch).to(memory_format=memory_format)
    labels = torch.randint(3, network.batch[:1] + (network.batch[2:] if len(network.batch) == 5 else ()))
    steps = [training_step(model, images, labels) for model in (stock, accelerate(copy.deepcopy(stock)))]
    if not first_losses_agree(steps):
        sys.exit("the two models' losses differ")
    return steps


def race(network: Network, turns: int) -> list[str]:
    pairs = [stock_and_accelerated(network, channels) for channels in CHANNELS]
    taken = np.array([[[seconds(step) for step in pair] for pair in pairs] for _ in range(turns)])
    best = taken.min(axis=0)  # [memory format, stock or accelerated]
    theirs, ours = best.argmin(axis=0)
    ratios = best[theirs, 0] / best[ours, 1], median(taken[:, theirs, 0] / taken[:, ours, 1])
    shares = [median(convolution_share(step) for _ in range(PROFILES)) for step in (pairs[theirs][0], pairs[ours][1])]
    milliseconds = [" / ".join(f"{1e3 * each:.0f}" for each in side) for side in best.T]
    verdict = "met" if min(ratios) >= network.target else "missed"
    return [*milliseconds, *map(times, ratios), " to ".join(map(percent, shares)), times(network.target), verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", action="append", choices=list(NETWORKS), help="by default all")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--keep-freed-memory", action="store_true", help="set malloc as the kernel race does")
    parser.add_argument("--markdown", action="store_true", help="print the table of docs/performance.md")
    arguments = parser.parse_args()
    if arguments.keep_freed_memory:
        keep_freed_memory()
    rows = [[name, *race(NETWORKS[name], arguments.turns)] for name in arguments.network or NETWORKS]
    header = ["network", "stock ms", "convgrad ms", "best", "median", "convolutions", "target", "verdict"]
    notes = [f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}"]
    Table("Training steps, with channels first / last", header, rows, notes, 1).show(arguments.markdown)


if __name__ == "__main__":
    main()
