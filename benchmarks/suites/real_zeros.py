"""The pretrained ResNet-50 on photographs, whose ReLUs leave real zeros: under the backend with and without skipping
them, and on stock PyTorch. A second suite trains it with DETR's frozen norms in place of PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import numpy as np
import torch
from transformers import ResNetForImageClassification
from transformers.models.detr.modeling_detr import replace_batch_norm

from benchmarks.measure.checks import largest_relative_error
from benchmarks.measure.machine import core_count
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.photographs import RESNET_50, first_crops

INFERENCE, FROZEN, LIVE = "inference", "training, frozen batch norms", "training, live batch norms"
DETR = "training, DETR's frozen norms"
BATCH = 16
LOSS_TOLERANCE = 1e-3


def timed_step(model: torch.nn.Module, find_loss: Callable[[], torch.Tensor], trains: bool = True) -> TimedCall:
    """The first step compiles. Its loss is checked with the second's, which has the first's gradients in it."""
    # The loss is not the model's own task, so the rate is tiny. That keeps its weights, and their zeros, as trained.
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-7, momentum=0.9)

    @torch.set_grad_enabled(trains)  # type: ignore[untyped-decorator]
    def step() -> float:
        optimiser.zero_grad()
        loss = find_loss()
        if trains:
            loss.backward()
            optimiser.step()
        return float(loss.detach())

    first_loss = step()
    return TimedCall(step, lambda loss: [np.array(first_loss), np.array(loss)])


def _prepare(work: str, channels: str, name: str) -> TimedCall:
    torch.set_num_threads(core_count())
    memory_format = torch.channels_last if channels == "last" else torch.contiguous_format
    images, labels = first_crops(BATCH)
    images = images.contiguous(memory_format=memory_format)
    model = ResNetForImageClassification.from_pretrained(RESNET_50).to(memory_format=memory_format).train(work == LIVE)
    if work == DETR:
        with torch.no_grad():
            replace_batch_norm(model)
    if name != "stock":
        from convgrad._cpu.conv import skipping

        skipping.force("neither" if name == "dense sum" else None)
        model.compile(backend="convgrad")
    return timed_step(model, lambda: model(images, labels=labels).loss, trains=work != INFERENCE)


def cases(options: Options) -> Iterator[Case]:
    for work, channels in product((INFERENCE, FROZEN, LIVE), ("first", "last")):
        stock = Contender("stock", partial(_prepare, work, channels, "stock"), "baseline")
        dense = Contender("dense sum", partial(_prepare, work, channels, "dense sum"), "baseline")
        ours = Contender("backend", partial(_prepare, work, channels, "backend"), rivals=(dense.name, stock.name))
        check = Check([stock], largest_relative_error, LOSS_TOLERANCE)
        yield Case(work, f"channels {channels}", [stock, dense, ours], check)


def frozen_norms(options: Options) -> Iterator[Case]:
    stock = Contender("stock", partial(_prepare, DETR, "first", "stock"), "baseline")
    usual = Contender("BatchNorm2d.eval()", partial(_prepare, FROZEN, "first", "backend"), "baseline")
    ours = Contender("backend", partial(_prepare, DETR, "first", "backend"), rivals=(usual.name, stock.name))
    yield Case(DETR, "as it is written", [stock, usual, ours], Check([stock], largest_relative_error, LOSS_TOLERANCE))
