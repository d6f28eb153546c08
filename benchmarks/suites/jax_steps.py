"""`python -m benchmarks.suites.jax_steps`: jitted steps in JAX, stock against `convgrad.jax.enable()`.

Both programs are compiled ahead, and take turns in one process. A ratio is the median over the turns.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

import convgrad.jax
from benchmarks.measure.machine import processor_name
from benchmarks.measure.stopwatch import paired_seconds, seconds
from benchmarks.report.table import Table, times
from benchmarks.workloads.flax_networks import NETWORKS, Model, Network

RACE_SECONDS = 3
TOLERANCE = 3e-2  # a ReLU that falls the other way in float32 changes all the gradients before it


def race(function: Callable[..., Any], *arguments: Any) -> list[str]:
    """Stock's time, and the speed-up. The last result of the two programs has to agree."""
    stock = jax.jit(function).lower(*arguments).compile()
    with convgrad.jax.enable():
        ours = jax.jit(function).lower(*arguments).compile()
    found, expected = (ravel_pytree(program(*arguments)[-1])[0] for program in (ours, stock))
    if not jnp.linalg.norm(found - expected) <= TOLERANCE * jnp.linalg.norm(expected):
        sys.exit("the two programs' results differ")
    calls = [lambda program=program: jax.block_until_ready(program(*arguments)) for program in (ours, stock)]
    turns = max(3, min(int(RACE_SECONDS / seconds(calls[1])), 200))
    our_seconds, their_seconds = paired_seconds(calls[0], calls[1], turns)
    return [f"{1e3 * their_seconds:.1f}", times(their_seconds / our_seconds)]


def measure(network: Network) -> list[str]:
    model, x = Model(network.body), jax.random.normal(jax.random.key(0), network.batch)
    state = jax.jit(model.init)(jax.random.key(1), x)
    parameters = state.pop("params")
    wanted = jax.random.normal(jax.random.key(2), jax.eval_shape(model.apply, state | {"params": parameters}, x).shape)

    def loss(parameters: Any, state: Any, x: Any) -> Any:
        y, state = model.apply(state | {"params": parameters}, x, mutable=["batch_stats"])
        return jnp.mean((y - wanted) ** 2), state

    def step(parameters: Any, state: Any, x: Any) -> Any:
        gradients, state = jax.grad(loss, has_aux=True)(parameters, state, x)
        return jax.tree.map(lambda old, gradient: old - 1e-3 * gradient, parameters, gradients), state, gradients

    inference = race(lambda variables, x: [model.apply(variables, x)], state | {"params": parameters}, x[:1])
    return [*race(step, parameters, state, x), times(network.target), *inference]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", action="append", choices=list(NETWORKS), help="by default all")
    parser.add_argument("--markdown", action="store_true", help="print the table of docs/performance.md")
    arguments = parser.parse_args()
    rows = [[name, str(list(NETWORKS[name].batch)), *measure(NETWORKS[name])] for name in arguments.network or NETWORKS]
    header = ["network", "batch", "training: stock ms", "speed-up", "target", "inference: stock ms", "speed-up"]
    Table("Steps in JAX", header, rows, [f"{processor_name()}, jax {jax.__version__}"]).show(arguments.markdown)


if __name__ == "__main__":
    main()
