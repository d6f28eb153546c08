"""``torch.compile(model, backend="convgrad")``: fuses what it can, and runs the rest of the graph eagerly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from convgrad._adapter.switch import expect_algorithm
from convgrad.torch._backend.chains import find_chains
from convgrad.torch._backend.checkpoints import replace_checkpoints
from convgrad.torch._backend.fusions import graph_algorithm, leave_chain, replace_chain
from convgrad.torch._backend.memory_order import free_memory_orders
from convgrad.torch._backend.residuals import find_savings
from convgrad.torch._backend.rewrites import recompose_norms, remove_idle_dropouts
from convgrad.torch._backend.scale_shift import gather_scales_and_shifts
from convgrad.torch._backend.subclasses import watch_subclasses
from convgrad.torch._private import backend_in_force, never_compile_alone


def compile_graph(
    module: GraphModule, _examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The entry point. `mode` is Inductor's, and means nothing here."""
    others = dict(options or {})
    algorithm = others.pop("algorithm", "auto")
    if others:
        raise ValueError(f'options has {list(others)}; expected only "algorithm"')
    expect_algorithm(algorithm)
    watch_subclasses(_algorithm_in_force)
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]  # a checkpoint's body is one
    for part in parts:
        replace_checkpoints(part)
    for part in parts:
        _fuse(part.graph, algorithm)
        part.recompile()
    return module.forward  # type: ignore[no-any-return]


def _fuse(graph: Graph, algorithm: str) -> None:
    recompose_norms(graph)
    remove_idle_dropouts(graph)
    gather_scales_and_shifts(graph)
    found = find_chains(graph)
    # "direct" is asked for its plain sums, at any size.
    small = [chain for chain in found if chain.is_too_small and not (chain.conv and algorithm == "direct")]
    chains = [chain for chain in found if chain not in small]
    free_memory_orders(graph, chains)
    for chain, savings in find_savings(chains).items():
        replace_chain(chain, algorithm, savings)
    for chain in small:
        leave_chain(chain)


def _algorithm_in_force() -> str | None:
    """None outside the functions that were compiled for convgrad."""
    backend, options = backend_in_force()
    return options.get("algorithm", "auto") if backend is compile_graph else graph_algorithm.get()


never_compile_alone(backend_in_force)
watch_subclasses(_algorithm_in_force)  # `torch.compile` imports this, but may never call it
