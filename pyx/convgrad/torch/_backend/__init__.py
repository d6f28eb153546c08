"""``torch.compile(model, backend="convgrad")``: fuses what it can, and runs the rest of the graph eagerly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils.checkpoint import checkpoint, noop_context_fn

from convgrad._setting import expect_algorithm
from convgrad.torch._backend.chains import Chain, find_chains
from convgrad.torch._backend.fusions import Fusion


def compile_graph(
    module: GraphModule, _examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """The entry point. `mode` is Inductor's, and means nothing here."""
    others = dict(options or {})
    algorithm = others.pop("algorithm", "auto")
    if others:
        raise ValueError(f'options has {list(others)}; expected only "algorithm"')
    expect_algorithm(algorithm)
    for part in list(module.modules()):  # a checkpoint's body is a graph of its own
        if isinstance(part, GraphModule):
            for chain in find_chains(part.graph):
                _replace(chain, algorithm)
            for node in part.graph.find_nodes(
                op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint
            ):
                node.target = _checkpoint
            part.recompile()
    return module.forward  # type: ignore[no-any-return]


def _checkpoint(body: GraphModule, *arguments: Any, **options: Any) -> Any:
    """The compiler's stand-in expects to be traced. Run eagerly, it would draw new random numbers going backward."""
    options |= {"use_reentrant": False, "context_fn": body.meta.get("_checkpoint_context_fn", noop_context_fn)}
    # It checks that what it is given stays unchanged, which a batch norm's count does not.
    floats = [value for value in arguments if isinstance(value, torch.Tensor) and value.is_floating_point()]
    return checkpoint(lambda *_floats: body(*arguments), *floats, **options)


def _replace(chain: Chain, algorithm: str) -> None:
    """Puts one call in the place of the chain's last node."""
    nodes, inputs = chain.nodes, chain.inputs()
    fusion = Fusion(chain, inputs, _unfused(chain, inputs, algorithm), algorithm)

    def fused(*arguments: Any) -> Any:
        return fusion.run(arguments)

    graph = nodes[-1].graph
    with graph.inserting_after(nodes[-1]):
        call = graph.call_function(fused, tuple(inputs))
    nodes[-1].replace_all_uses_with(call, propagate_meta=True)
    for node in reversed(nodes):
        graph.erase_node(node)


def _unfused(chain: Chain, inputs: Sequence[Node | None], algorithm: str) -> Callable[..., Any]:
    """The chain as a function of its inputs, for the calls that it cannot take. A unit's halves get their own try."""
    graph = Graph()
    copies = {}
    for index, node in enumerate(inputs):
        placeholder = graph.placeholder(f"input_{index}")
        if node is not None:
            copies[node], placeholder.meta = placeholder, dict(node.meta)
    for node in chain.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[chain.nodes[-1]])
    if chain.conv and chain.norm:
        for half in Chain(*map_arg(tuple(chain), copies.__getitem__)).halves():
            _replace(half, algorithm)
    return GraphModule({}, graph).forward  # type: ignore[no-any-return]
