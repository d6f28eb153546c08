"""Whole steps of networks in PyTorch: stock, Inductor, and each way of using convgrad, in both memory formats."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.measure.checks import largest_relative_error
from benchmarks.measure.machine import core_count
from benchmarks.measure.memory import peak_growth
from benchmarks.measure.race import Race
from benchmarks.measure.results import Figures, Role
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.problems import MIB
from benchmarks.workloads.torch_networks import NETWORKS, Network

Step = Callable[[], float]  # returns its loss

ROLES: dict[str, Role] = {
    "stock": "baseline",
    "Inductor": "baseline",
    "accelerate": "convgrad",
    "enable": "convgrad",
    "backend": "convgrad",
}
LOSS_TOLERANCE = 3e-2
MEMORY_SAMPLES = 3


def _switched(model: nn.Module, name: str) -> Any:
    """The model as this contender runs it."""
    if name in ("Inductor", "backend"):
        return torch.compile(model, backend="inductor" if name == "Inductor" else "convgrad")
    if name != "stock":
        import convgrad.torch

        convgrad.torch.enable() if name == "enable" else convgrad.torch.accelerate(model)
    return model


def _training_step(network: Network, model: nn.Module, images: Tensor, name: str) -> Step:
    """Forward, loss, backward and SGD with momentum."""
    with torch.no_grad():
        shape = model.eval()(images).shape
    labels = torch.randint(min(shape[1], 3), shape[:1] + shape[2:]) if network.classifies else torch.randn(shape)
    judge = network.label_loss if network.classifies else nn.functional.mse_loss
    optimiser, run = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), _switched(model.train(), name)

    def step() -> float:
        optimiser.zero_grad()
        loss = judge(run(images), labels)
        loss.backward()
        optimiser.step()
        return float(loss.detach())

    return step


def _inference_step(model: nn.Module, images: Tensor, name: str) -> Step:
    run = _switched(model.eval(), name)
    return torch.no_grad()(lambda: float(run(images).abs().mean()))  # type: ignore[no-any-return]


def _prepare(network: Network, name: str, channels: str, trains: bool) -> TimedCall:
    """The first step compiles. Its loss is checked with the second's, which has the first's gradients in it."""
    torch.set_num_threads(core_count())
    torch.manual_seed(0)
    model, images = network.build(), torch.randn(network.batch if trains else (1, *network.batch[1:]))
    if channels == "last":
        memory_format = torch.channels_last if images.ndim == 4 else torch.channels_last_3d
        model, images = model.to(memory_format=memory_format), images.to(memory_format=memory_format)
    step = _training_step(network, model, images, name) if trains else _inference_step(model, images, name)
    first_loss = step()
    return TimedCall(step, lambda loss: [np.array(first_loss), np.array(loss)], inspect=partial(peak_growth, step))


def _contenders(network: Network, trains: bool) -> Iterator[Contender]:
    formats = ("first", "last") if len(network.batch) > 3 else ("first",)  # a signal has only one
    for name, role in ROLES.items():
        # Inductor chooses its own format, and takes minutes to compile each.
        for channels in formats[-1:] if name == "Inductor" else formats:
            prepare = partial(_prepare, network, name, channels, trains)
            yield Contender(name, prepare, role, rivals=() if name == "stock" else ("stock",), form=channels)


def _figures(targets: dict[str, float], race: Race) -> Figures:
    """The most that a step adds to what is resident between steps, for each contender in its faster format."""
    figures: Figures = {}
    for name in dict.fromkeys(entry.contender.name for entry in race.finishers.values()):
        forms = [entry for entry in race.finishers.values() if entry.contender.name == name]
        fastest = min(forms, key=lambda entry: entry.timing.seconds)
        figures[f"{name} MiB"] = round(median(fastest.inspect() for _ in range(MEMORY_SAMPLES)) / MIB)
    return figures | {"target": ", ".join(f"{name} {target:g}" for name, target in targets.items())}


def _cases(trains: bool, options: Options) -> Iterator[Case]:
    for name, network in NETWORKS.items():
        contenders = list(_contenders(network, trains))
        check = Check(contenders[:1], largest_relative_error, LOSS_TOLERANCE)
        targets = network.targets if trains else dict.fromkeys(network.targets, 1.0)
        yield Case("a step", name, contenders, check, partial(_figures, targets))


training = partial(_cases, True)
inference = partial(_cases, False)
