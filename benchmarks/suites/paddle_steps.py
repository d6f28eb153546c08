"""Training steps of Paddle networks in eager mode: stock Paddle against the same program under `enable()`.

Paddle takes one thread unless OMP_NUM_THREADS says otherwise, so each side runs both with that variable and without.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle

from benchmarks.measure.checks import relative_norm
from benchmarks.measure.race import Race
from benchmarks.measure.results import Figures
from benchmarks.measure.suite import Case, Check, Contender, Options, Setup, TimedCall
from benchmarks.workloads.paddle_networks import NETWORKS, Network

TOLERANCE = 5e-2  # a ReLU that falls the other way in float32 changes all the gradients before it


def _prepare(network: Network, enabled: bool) -> TimedCall:
    paddle.seed(0)
    model, x = network.build(), paddle.randn(network.batch)
    wanted = paddle.randn(model(x).shape)
    optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
    if enabled:
        from convgrad.paddle import enable

        enable()

    def step() -> None:
        optimizer.clear_grad(set_to_zero=False)
        paddle.nn.functional.mse_loss(model(x), wanted).backward()
        optimizer.step()

    def gradients(_returned: None) -> list[Any]:
        return [np.concatenate([each.grad.numpy().ravel() for each in model.parameters() if each.grad is not None])]

    return TimedCall(step, gradients)


def _target(network: Network, _race: Race) -> Figures:
    return {"target": f"{network.target:g}"} if network.target else {}


def cases(options: Options) -> Iterator[Case]:
    # This process has imported Paddle too, but the variable that it left is not passed on.
    on_all_cores = Setup(environment={"OMP_NUM_THREADS": str(options.threads)})
    for name, network in NETWORKS.items():
        run_stock, run_enabled = partial(_prepare, network, enabled=False), partial(_prepare, network, enabled=True)
        stock = Contender("stock", run_stock, "baseline", setup=on_all_cores)
        contenders = [
            stock,
            Contender("stock unset", run_stock, "baseline"),
            Contender("enable", run_enabled, rivals=("stock",), setup=on_all_cores),
            Contender("enable unset", run_enabled, rivals=("stock", "stock unset")),
        ]
        check, tags = Check([stock], relative_norm, TOLERANCE, sketched=True), () if network.target else ("others",)
        yield Case("a step", name, contenders, check, partial(_target, network), tags)
