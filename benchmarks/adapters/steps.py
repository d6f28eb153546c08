"""`python -m benchmarks.adapters.steps`: whole training steps in PyTorch, stock against accelerated.

Both run in one process, since they share its OpenMP pool, and take turns. "best" is the ratio of the best times,
and "median" that of the median turn. A target is met only if both reach it.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from statistics import median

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


def race(network: Network, channels_last: bool, turns: int) -> list[str]:
    torch.manual_seed(0)
    last = torch.channels_last if len(network.batch) == 4 else torch.channels_last_3d
    memory_format = last if channels_last else torch.contiguous_format
    stock = network.build().to(memory_format=memory_format)
    images = torch.randn(network.batch).to(memory_format=memory_format)
    labels = torch.randint(3, network.batch[:1] + (network.batch[2:] if len(network.batch) == 5 else ()))
    steps = [training_step(model, images, labels) for model in (stock, accelerate(copy.deepcopy(stock)))]
    if not first_losses_agree(steps):
        sys.exit("the two models' losses differ")
    pairs = [[seconds(step) for step in steps] for _ in range(turns)]
    before, after = map(min, zip(*pairs, strict=True))
    typical = median(theirs / ours for theirs, ours in pairs)
    shares = [percent(median(convolution_share(step) for _ in range(PROFILES))) for step in steps]
    verdict = "met" if min(before / after, typical) >= network.target else "missed"
    ratios = times(before / after), times(typical), f"{network.target}x"
    return [f"{1e3 * before:.0f}", f"{1e3 * after:.0f}", *ratios, verdict, " to ".join(shares)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", action="append", choices=list(NETWORKS), help="by default all")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--default-malloc", action="store_true", help="let malloc give memory back between steps")
    arguments = parser.parse_args()
    if not arguments.default_malloc:
        keep_freed_memory()
    rows = [
        [name, layout, *race(NETWORKS[name], layout == "last", arguments.turns)]
        for name in arguments.network or NETWORKS
        for layout in ("first", "last")
    ]
    header = ["network", "channels", "stock ms", "convgrad ms", "best", "median", "target", "verdict", "convolutions"]
    notes = [f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}"]
    print(Table("Training steps, and the convolutions' share of them", header, rows, notes).markdown())


if __name__ == "__main__":
    main()
