"""One network, run one way, in a process of its own: `malloc` remembers what the others did."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure.memory import peak_growth
from benchmarks.measure.stopwatch import seconds
from benchmarks.workloads.torch_networks import NETWORKS, Network

WAYS = ("stock", "Inductor", "accelerate", "enable", "backend")
Step = Callable[[], float]

_step: Step


def _switch(model: nn.Module, way: str) -> Any:
    if way in ("Inductor", "backend"):
        return torch.compile(model, backend="inductor" if way == "Inductor" else "convgrad")
    if way != "stock":
        import convgrad.torch

        convgrad.torch.enable() if way == "enable" else convgrad.torch.accelerate(model)
    return model


def _training_step(network: Network, model: nn.Module, images: Tensor, way: str) -> Step:
    """Forward, loss, backward and SGD with momentum. The step returns its loss."""
    with torch.no_grad():
        shape = model.eval()(images).shape
    labels = torch.randint(3, shape[:1] + shape[2:]) if network.classifies else torch.randn(shape)
    judge = nn.functional.cross_entropy if network.classifies else nn.functional.mse_loss
    optimiser, run = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), _switch(model.train(), way)

    def step() -> float:
        optimiser.zero_grad()
        loss = judge(run(images), labels)
        loss.backward()
        optimiser.step()
        return float(loss.detach())

    return step


def _inference_step(model: nn.Module, images: Tensor, way: str) -> Step:
    run = _switch(model.eval(), way)
    return torch.no_grad()(lambda: float(run(images).abs().mean()))  # type: ignore[no-any-return]


def _prepare(name: str, way: str, channels_last: bool, trains: bool) -> list[float]:
    """Returns the first losses."""
    global _step
    torch.manual_seed(0)
    network = NETWORKS[name]
    model, images = network.build(), torch.randn(network.batch if trains else (1, *network.batch[1:]))
    if channels_last:
        memory_format = torch.channels_last if images.ndim == 4 else torch.channels_last_3d
        model, images = model.to(memory_format=memory_format), images.to(memory_format=memory_format)
    _step = _training_step(network, model, images, way) if trains else _inference_step(model, images, way)
    return [_step(), _step()]


def _time(least_seconds: float) -> float:
    taken = [seconds(_step)]
    while sum(taken) < least_seconds:
        taken.append(seconds(_step))
    return sorted(taken)[len(taken) // 2]


def _weigh() -> int:
    return peak_growth(_step)


class Runner:
    def __init__(self, name: str, way: str, channels_last: bool, trains: bool) -> None:
        self.way = way
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.first_losses: Future[list[float]] = self._process.submit(_prepare, name, way, channels_last, trains)

    def time(self) -> float:
        """The seconds of a step. A short one is repeated, and gives its median."""
        return self._process.submit(_time, 0.1).result()

    def weigh(self) -> int:
        """The most memory that a step takes beyond what lasts between steps."""
        return self._process.submit(_weigh).result()

    def close(self) -> None:
        self._process.shutdown()
