"""Jitted steps of Flax networks: stock JAX against the same program compiled under `convgrad.jax.enable()`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.measure.checks import relative_norm
from benchmarks.measure.race import Race
from benchmarks.measure.results import Figures
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall
from benchmarks.workloads.flax_networks import NETWORKS, Model, Network

Program = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, whose last result is checked, and its arguments

TOLERANCE = 3e-2  # a ReLU that falls the other way in float32 changes all the gradients before it


def _program(network: Network, trains: bool) -> Program:
    model, x = Model(network.body), jax.random.normal(jax.random.key(0), network.batch)
    variables = jax.jit(model.init)(jax.random.key(1), x)
    if not trains:
        return lambda variables, x: [model.apply(variables, x)], (variables, x[:1])
    wanted = jax.random.normal(jax.random.key(2), jax.eval_shape(model.apply, variables, x).shape)

    def loss(parameters: Any, state: Any, x: Any) -> Any:
        y, state = model.apply(state | {"params": parameters}, x, mutable=["batch_stats"])
        return jnp.mean((y - wanted) ** 2), state

    def step(parameters: Any, state: Any, x: Any) -> Any:
        gradients, state = jax.grad(loss, has_aux=True)(parameters, state, x)
        return jax.tree.map(lambda old, gradient: old - 1e-3 * gradient, parameters, gradients), state, gradients

    parameters = variables.pop("params")
    return step, (parameters, variables, x)


def _prepare(network: Network, trains: bool, enabled: bool) -> TimedCall:
    function, arguments = _program(network, trains)
    if enabled:
        from convgrad.jax import enable

        enable()
    compiled = jax.jit(function).lower(*arguments).compile()
    return TimedCall(
        lambda: jax.block_until_ready(compiled(*arguments)), lambda results: [np.asarray(ravel_pytree(results[-1])[0])]
    )


def _target(network: Network, _race: Race) -> Figures:
    return {"target": f"{network.target:g}"}


def cases(options: Options) -> Iterator[Case]:
    for trains, (name, network) in product((True, False), NETWORKS.items()):
        stock = Contender("stock", partial(_prepare, network, trains, enabled=False), "baseline")
        enable = Contender("enable", partial(_prepare, network, trains, enabled=True), rivals=("stock",))
        check, figures = Check([stock], relative_norm, TOLERANCE), partial(_target, network) if trains else None
        yield Case("training" if trains else "inference", name, [stock, enable], check, figures)
