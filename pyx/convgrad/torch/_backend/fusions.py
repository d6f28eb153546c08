"""Puts one call in the place of a chain. When the graph runs, that call is fused if it can be, or runs the chain."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, map_arg

from convgrad.torch._backend.chains import Chain, Operands
from convgrad.torch._backend.checkpoints import first_interception
from convgrad.torch._backend.planner import ChainPlanner, Fused
from convgrad.torch._backend.steps import NORMS, kind_of
from convgrad.torch._interception import find_interception, find_odd_tensor, find_operator_obstacle
from convgrad.torch._planning.cache import PLANNING_ERRORS, PlanCache, Run
from convgrad.torch._private import (
    PLAIN_TYPES,
    has_tracing_mode,
    is_in_forward_mode,
    overrides_functions,
    overrides_operators,
)
from convgrad.torch._records import RecordReader
from convgrad.torch._report import recorded, recorded_with_gradient
from convgrad.torch._tensors import operand_types

_ORDINARY_TYPES = frozenset([*PLAIN_TYPES, type(None)])

# While a chain runs its own nodes on a subclass, whose ``__torch_function__`` may hand them back: see subclasses.py.
graph_algorithm: ContextVar[str | None] = ContextVar("graph_algorithm", default=None)


def replace_chain(chain: Chain, algorithm: str) -> None:
    """The call stands where the chain's last node did."""
    nodes, fusion = chain.nodes, Fusion(chain, algorithm, chain.obstacle)
    operands = {name: node for name, node in chain.operands()._asdict().items() if node is not None}
    read_operands = RecordReader(Operands, list(operands))

    @torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]  # should this graph be traced again
    def fused(*values: Any) -> Any:
        return fusion.run(read_operands(values), values[len(operands) :])

    graph = nodes[-1].graph
    with graph.inserting_after(nodes[-1]):
        call = graph.call_function(fused, (*operands.values(), *chain.options()))
    nodes[-1].replace_all_uses_with(call, propagate_meta=True)
    for node in reversed(nodes):
        graph.erase_node(node)


@functools.cache
def single_step(function: Callable[..., Any], count: int, keywords: tuple[str, ...], algorithm: str) -> Run:
    """A convolution or a norm outside any graph. It takes so many arguments, and then the values of the keywords."""
    graph = Graph()
    given = [graph.placeholder(f"argument_{place}") for place in range(count + len(keywords))]
    node = graph.call_function(function, tuple(given[:count]), dict(zip(keywords, given[count:], strict=True)))
    graph.output(node)
    chain = Chain(norm=node) if kind_of(node) in NORMS else Chain(conv=node)
    operand_places = {name: given.index(each) for name, each in chain.operands()._asdict().items() if each is not None}
    option_places = [given.index(each) for each in chain.options()]
    fusion = Fusion(chain, algorithm, obstacle=None)

    def run(*values: Any) -> Any:
        operands = Operands(**{name: values[place] for name, place in operand_places.items()})
        return fusion.run(operands, tuple([values[place] for place in option_places]))

    return run


class Fusion:
    """Stands for one chain. With an `obstacle`, which the compiler has seen already, no call of it is fused."""

    def __init__(self, chain: Chain, algorithm: str, obstacle: str | None) -> None:
        self._algorithm, self._obstacle = algorithm, obstacle
        self._planner, self._unfused = ChainPlanner(chain, algorithm), _unfused(chain, algorithm)
        # What stays with PyTorch is listed with its gradient. A unit's halves list their own.
        self._run_fallback = recorded if chain.conv and chain.norm else recorded_with_gradient
        self._plans = PlanCache(
            self._planner.name, self._planner.plan, lists_itself=True, run_fallback=self._run_fallback
        )

    def run(self, given: Operands, options: Sequence[Any]) -> Any:
        """It takes the values of `Chain.operands` and of `Chain.options`."""
        operands = given if _ORDINARY_TYPES.issuperset(map(type, given)) else Operands(*map(_as_plain, given))
        reason = self._obstacle or _find_gradient_obstacle(operands)
        if not reason:
            reason = _find_obstacle_to_plans(operands)
            if not reason:
                numbers = _as_number(options) if options else ()
                return self._plans.run(self._unfused, (_under_autocast(operands), numbers))
            if _is_traced(operands):
                return self._run_traced(_under_autocast(operands), options)
        token = graph_algorithm.set(self._algorithm)
        try:
            return self._run_fallback(self._planner.name, reason, self._unfused, (given, options))
        finally:
            graph_algorithm.reset(token)

    def _run_traced(self, operands: Operands, options: Sequence[Any]) -> Any:
        """The tracer records convgrad's registered operator. Its tensors may have no memory, so no plan is kept."""
        try:
            fused = self._planner.plan(operands, options, is_traced=True)
        except PLANNING_ERRORS:
            fused = self._unfused
        return fused(operands, options)


def _unfused(chain: Chain, algorithm: str) -> Fused:
    """The chain's own nodes, for the calls that cannot be fused. A unit's halves get their own try."""
    graph = Graph()
    copies = {}
    for index, node in enumerate((*chain.operands(), *chain.options())):
        placeholder = graph.placeholder(f"input_{index}")
        if node is not None:
            copies[node], placeholder.meta = placeholder, dict(node.meta)
    for node in chain.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[chain.nodes[-1]])
    if chain.conv and chain.norm:
        for half in Chain(*map_arg(tuple(chain), copies.__getitem__)).halves():
            replace_chain(half, algorithm)
    forward = GraphModule({}, graph).forward
    return lambda operands, options: forward(*operands, *options)


def _as_plain(tensor: Tensor | None) -> Any:
    """A subclass that would see nothing of a call, as while its own ``__torch_function__`` runs, is as good as none."""
    if type(tensor) in _ORDINARY_TYPES or not isinstance(tensor, Tensor):
        return tensor
    return tensor if overrides_functions(tensor) or overrides_operators(type(tensor)) else tensor.as_subclass(Tensor)


def _as_number(option: Any) -> Any:
    """The compiler makes tensors of NumPy's numbers, and a plan holds for any values of a tensor."""
    if isinstance(option, (tuple, list)):
        return type(option)(map(_as_number, option))
    return option.item() if isinstance(option, Tensor) and option.numel() == 1 and not option.requires_grad else option


def _under_autocast(operands: Operands) -> Operands:
    if operands.w is None or not torch.is_autocast_enabled("cpu"):
        return operands
    given = {"x": operands.x, "w": operands.w, "conv_bias": operands.conv_bias}
    return operands._replace(
        **{name: each.to(*operand_types(each)) for name, each in given.items() if each is not None}
    )


def _find_gradient_obstacle(operands: Operands) -> str | None:
    for vector in operands.running_mean, operands.running_var:
        if vector is not None and vector.requires_grad:
            return "its running statistics want gradients"
    return "it is under forward-mode AD" if is_in_forward_mode() else None


def _find_obstacle_to_plans(operands: Operands) -> str | None:
    interception = first_interception.get()
    return (find_interception() if interception is None else interception) or find_odd_tensor(operands)


def _is_traced(operands: Operands) -> bool:
    """By a tracer that takes convgrad's operators; but not in a checkpoint, whose second run it may not see."""
    return has_tracing_mode() and first_interception.get() is None and not find_operator_obstacle(*operands)
