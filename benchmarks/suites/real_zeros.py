"""The pretrained ResNet-50 on photographs, whose ReLUs leave real zeros: under the backend with and without skipping
them, and on stock PyTorch."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, product

import numpy as np
import torch
from transformers import ResNetForImageClassification

from benchmarks.measure.checks import largest_relative_error
from benchmarks.measure.machine import core_count
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.photographs import RESNET_50, batches

INFERENCE, FROZEN, LIVE = "inference", "training, frozen batch norms", "training, live batch norms"
JOINED_BATCHES = 2
LOSS_TOLERANCE = 1e-3


def _prepare(work: str, channels: str, name: str) -> TimedCall:
    """The first step compiles. Its loss is checked with the second's, which has the first's gradients in it."""
    torch.set_num_threads(core_count())
    memory_format = torch.channels_last if channels == "last" else torch.contiguous_format
    images, labels = map(torch.cat, zip(*islice(batches(), JOINED_BATCHES), strict=True))
    images = images.contiguous(memory_format=memory_format)
    model = ResNetForImageClassification.from_pretrained(RESNET_50).to(memory_format=memory_format).train(work == LIVE)
    if name != "stock":
        from convgrad._cpu.conv import skipping

        skipping.force("neither" if name == "dense sum" else None)
        model.compile(backend="convgrad")
    # The labels are not the model's classes, so the rate is tiny. That keeps its weights, and their zeros, as trained.
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-7, momentum=0.9)

    @torch.set_grad_enabled(work != INFERENCE)  # type: ignore[untyped-decorator]
    def step() -> float:
        optimiser.zero_grad()
        loss = model(images, labels=labels).loss
        if work != INFERENCE:
            loss.backward()
            optimiser.step()
        return float(loss.detach())

    first_loss = step()
    return TimedCall(step, lambda loss: [np.array(first_loss), np.array(loss)])


def cases(options: Options) -> Iterator[Case]:
    for work, channels in product((INFERENCE, FROZEN, LIVE), ("first", "last")):
        stock = Contender("stock", partial(_prepare, work, channels, "stock"), "baseline")
        dense = Contender("dense sum", partial(_prepare, work, channels, "dense sum"), "baseline")
        ours = Contender("backend", partial(_prepare, work, channels, "backend"), rivals=(dense.name, stock.name))
        check = Check([stock], largest_relative_error, LOSS_TOLERANCE)
        yield Case(work, f"channels {channels}", [stock, dense, ours], check)
