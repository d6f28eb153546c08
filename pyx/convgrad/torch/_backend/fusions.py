"""Puts one call in the place of a chain. When the graph runs, that call is fused if it can be, or runs the chain."""

import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from convgrad.torch._backend.chains import Chain, Operands
from convgrad.torch._backend.checkpoints import first_interception
from convgrad.torch._backend.memory_order import in_eager_order, is_free, set_free
from convgrad.torch._backend.planner import ChainPlanner, Fused
from convgrad.torch._backend.residuals import Savings
from convgrad.torch._backend.steps import FIRST_STEPS, kind_of
from convgrad.torch._interception import find_interception, find_odd_tensor, find_operator_obstacle
from convgrad.torch._planning.cache import PLANNING_ERRORS, PlanCache, Run
from convgrad.torch._planning.thresholds import TOO_SMALL
from convgrad.torch._private import (
    PLAIN_TYPES,
    has_tracing_mode,
    is_in_forward_mode,
    overrides_functions,
    overrides_operators,
)
from convgrad.torch._records import RecordReader
from convgrad.torch._report import open_reports, recorded, recorded_with_gradient
from convgrad.torch._tensors import operand_types

_ORDINARY_TYPES = frozenset([*PLAIN_TYPES, type(None)])

# While a chain runs its own nodes on a subclass, whose ``__torch_function__`` may hand them back: see subclasses.py.
graph_algorithm: ContextVar[str | None] = ContextVar("graph_algorithm", default=None)


def replace_chain(chain: Chain, algorithm: str, savings: Savings) -> None:
    """The call stands where the chain's last node did."""
    fusion, second_use = Fusion(chain, algorithm, chain.obstacle, savings), savings.second_use
    operands = {name: node for name, node in chain.operands()._asdict().items() if node is not None}
    read_operands, run = RecordReader(Operands, list(operands)), fusion.run_and_fork if second_use else fusion.run

    @torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]  # should this graph be traced again
    def fused(*values: Any) -> Any:
        return run(read_operands(values), values[len(operands) :])

    graph, x = chain.result.graph, operands["x"]
    with graph.inserting_before(chain.result):
        result = graph.call_function(fused, (*operands.values(), *chain.options()))
        if second_use:
            result, x_again = [graph.call_function(operator.getitem, (result, place)) for place in range(2)]
            x_again.meta = dict(x.meta)
            second_use.replace_input_with(x, x_again)
    chain.result.replace_all_uses_with(result, propagate_meta=True)
    for node in reversed(chain.nodes):
        graph.erase_node(node)


def leave_chain(chain: Chain) -> None:
    """For one that is too small. Its nodes stay, and an open report lists those for which convgrad has an operator."""
    for node in chain.nodes:
        if node.op == "call_function" and kind_of(node) in FIRST_STEPS:
            _list_as_too_small(node)


def _list_as_too_small(node: Node) -> None:
    name, function = str(kind_of(node)), node.target

    @torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]  # should this graph be traced again
    def left(*arguments: Any, **keywords: Any) -> Any:
        if not open_reports:
            return function(*arguments, **keywords)
        return recorded_with_gradient(name, TOO_SMALL, functools.partial(function, **keywords), arguments)

    node.target = left


@functools.cache
def single_step(function: Callable[..., Any], count: int, keywords: tuple[str, ...], algorithm: str) -> Run:
    """A chain of one step outside any graph. It takes so many arguments, and then the values of the keywords."""
    graph = Graph()
    given = [graph.placeholder(f"argument_{place}") for place in range(count + len(keywords))]
    node = graph.call_function(function, tuple(given[:count]), dict(zip(keywords, given[count:], strict=True)))
    graph.output(node)
    chain = Chain.starting_with(node)
    operand_places = {name: given.index(each) for name, each in chain.operands()._asdict().items() if each is not None}
    option_places = [given.index(each) for each in chain.options()]
    fusion = Fusion(chain, algorithm, obstacle=None, savings=Savings())

    def run(*values: Any) -> Any:
        operands = Operands(**{name: values[place] for name, place in operand_places.items()})
        return fusion.run(operands, tuple([values[place] for place in option_places]))

    return run


class Fusion:
    """Stands for one chain. With an `obstacle`, which the compiler has seen already, no call of it is fused."""

    def __init__(self, chain: Chain, algorithm: str, obstacle: str | None, savings: Savings) -> None:
        self._algorithm, self._obstacle = algorithm, obstacle
        self._planner, self._unfused = ChainPlanner(chain, algorithm, savings), _unfused(chain, algorithm)
        # What stays with PyTorch is listed with its gradient. A chain's halves list their own.
        self._run_fallback = recorded if chain.has_halves else recorded_with_gradient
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

    def run_and_fork(self, given: Operands, options: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Also returns x for its second use: the plan's stand-in, if it made one, and autocast has not cast that."""
        found = self.run(given, options)
        result, x = found if isinstance(found, tuple) else (found, given.x)
        return result, x if x.dtype == given.x.dtype else given.x

    def _run_traced(self, operands: Operands, options: Sequence[Any]) -> Any:
        """The tracer records convgrad's registered operator. Its tensors may have no memory, so no plan is kept."""
        try:
            fused = self._planner.plan(operands, options, is_traced=True)
        except PLANNING_ERRORS:
            fused = self._unfused
        return fused(operands, options)


def _unfused(chain: Chain, algorithm: str) -> Fused:
    """The chain's own nodes, for the calls that cannot be fused. Its halves get their own try."""
    graph = Graph()
    inputs, copies = (*chain.operands(), *chain.options()), {}
    for node, placeholder in [(node, graph.placeholder(f"input_{index}")) for index, node in enumerate(inputs)]:
        if node is not None:
            copies[node], placeholder.meta = placeholder, dict(node.meta)
            if is_free(node) and not is_free(chain.result):  # PyTorch would hand its order on
                copies[node] = in_eager_order(placeholder)
    for node in chain.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        set_free(copies[node], is_free(chain.result))
    graph.output(copies[chain.result])
    if chain.has_halves:
        for half in Chain(*map_arg(tuple(chain), copies.__getitem__)).halves():
            replace_chain(half, algorithm, Savings())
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
    if not torch.is_autocast_enabled("cpu"):
        return operands
    given = {"alpha": operands.alpha}
    if operands.w is not None:
        given.update(x=operands.x, w=operands.w, conv_bias=operands.conv_bias)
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
