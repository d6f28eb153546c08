"""Fine-tunes a pretrained ResNet-50 with and without convgrad, to tell which photograph a crop comes from.

In float32, training amplifies rounding until any two runs drift apart: a stock run in channels-last memory shows how
far. So only the first loss is checked there. In float64 every loss is, and a wrong gradient has nothing to hide behind.
"""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, product

import numpy as np
import torch
from transformers import ResNetForImageClassification

from benchmarks.measure.checks import largest_error
from benchmarks.measure.machine import core_count
from benchmarks.measure.race import Race
from benchmarks.measure.results import Figures
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.photographs import PHOTOGRAPHS, RESNET_50, STEPS, batches

SHOWN_STEPS = (1, 10, STEPS)
LOSS_TOLERANCES = {"float32": 1e-4, "float64": 1e-6}
FORMATS = {"float32": ("first", "last"), "float64": ("first",)}


def _prepare(name: str, dtype: str, channels: str) -> TimedCall:
    """Trains on every batch once, for the losses. The timed steps then go through the batches again."""
    torch.set_num_threads(core_count())
    torch.manual_seed(0)
    model = ResNetForImageClassification.from_pretrained(
        RESNET_50, num_labels=len(PHOTOGRAPHS), ignore_mismatched_sizes=True
    )
    memory_format = torch.channels_last if channels == "last" else torch.contiguous_format
    model = model.to(dtype=getattr(torch, dtype), memory_format=memory_format)
    if name == "accelerate":
        import convgrad.torch

        convgrad.torch.accelerate(model)
    optimiser, data = torch.optim.SGD(model.train().parameters(), lr=3e-3, momentum=0.9), cycle(list(batches()))

    def step() -> float:
        images, labels = next(data)
        optimiser.zero_grad()
        loss = model(images.to(model.dtype), labels=labels).loss
        loss.backward()
        optimiser.step()
        return float(loss.detach())

    losses = np.array([step() for _ in range(STEPS)])
    return TimedCall(step, lambda _: [losses if dtype == "float64" else losses[:1]], inspect=lambda: losses)


def _figures(race: Race) -> Figures:
    losses = {label: entry.inspect() for label, entry in race.finishers.items()}
    figures: Figures = {}
    for label, own in losses.items():
        figures[f"{label}: losses {SHOWN_STEPS}"] = ", ".join(f"{own[step - 1]:.5f}" for step in SHOWN_STEPS)
        if "stock, first" in losses:
            figures[f"{label}: largest gap to stock"] = f"{largest_error(own, losses['stock, first']):.2g}"
    return figures


def cases(options: Options) -> Iterator[Case]:
    for dtype, formats in FORMATS.items():
        contenders = []
        for name, channels in product(("stock", "accelerate"), formats):
            prepare = partial(_prepare, name, dtype, channels)
            if name == "stock":
                contenders.append(Contender(name, prepare, "baseline", form=channels))
            else:
                contenders.append(Contender(name, prepare, rivals=("stock",), form=channels))
        yield Case(dtype, RESNET_50, contenders, Check(contenders[:1], largest_error, LOSS_TOLERANCES[dtype]), _figures)
