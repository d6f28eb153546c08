"""What the nodes of a graph write, and so whether a step may move, or a tensor may change.

Memory is told apart by the storages of the compiler's example tensors.
"""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Node
from torch.nn import functional

from convgrad.torch._backend.steps import (
    ACTIVATION_STEPS,
    CONVOLUTIONS,
    NORMS,
    arguments_of,
    aten,
    example_of,
    is_number,
    is_ordinary,
    kind_of,
    memory_of,
)

_IN_PLACE_OPERATORS = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.setitem)

# None of these writes to anything.
_READERS = (
    # What a residual's own path is often made of.
    *(functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d),
    *(functional.max_pool1d, functional.max_pool2d, functional.max_pool3d),
    *(functional.interpolate, operator.getitem, torch.cat, "item", "size"),
    *(aten.avg_pool2d.default, aten.max_pool2d.default, aten.cat.default, aten.sym_size.int),
    # What makes a scale and a shift of a frozen norm's statistics.
    *(operator.sub, torch.sub, "sub", aten.sub.Tensor, operator.neg, torch.neg, "neg", aten.neg.default),
    *(operator.mul, torch.mul, "mul", aten.mul.Tensor, operator.truediv, torch.div, "div", aten.div.Tensor),
    *(torch.sqrt, "sqrt", aten.sqrt.default, torch.rsqrt, "rsqrt", aten.rsqrt.default, operator.pow, torch.pow, "pow"),
    *(torch.reciprocal, "reciprocal", aten.reciprocal.default, "to", "type_as", "float"),
    *(torch.reshape, "reshape", aten.reshape.default, "view", aten.view.default),
    *(torch.unsqueeze, "unsqueeze", aten.unsqueeze.default),
)


def _running_statistics(node: Node) -> list[Node]:
    arguments = arguments_of(node) if kind_of(node) in NORMS else {}
    return [arguments[name] for name in ("running_mean", "running_var") if arguments.get(name) is not None]


def _updates_statistics(node: Node) -> bool:
    """Also if that is known only when the graph runs. An instance norm may write its own back in any mode."""
    return bool(_running_statistics(node)) and arguments_of(node).get("training") is not False


def written_by(node: Node) -> set[object]:
    """The memory that it changes: a norm's statistics, or the first operand of a call that says it works in place."""
    if _updates_statistics(node):
        return set(map(memory_of, _running_statistics(node)))
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").partition(".")[0]
    works_in_place = name.endswith("_") or node.target in _IN_PLACE_OPERATORS or node.kwargs.get("inplace")
    return {memory_of(node.args[0])} if works_in_place and node.args and isinstance(node.args[0], Node) else set()


def following(node: Node) -> Iterator[Node]:
    while (node := node.next).op != "output":
        yield node


def is_unshared(node: Node) -> bool:
    """Whether it is a new tensor that one node alone sees, so that a sum need not be written into it."""
    return len(node.users) == 1 and kind_of(node) in (*CONVOLUTIONS, *NORMS)


def can_move(steps: list[Node]) -> bool:
    """Whether all may stand where the last does: what they pass neither changes what they read, nor the reverse."""
    moved, passed = list[Node](), list[Node]()
    for node in (steps[0], *following(steps[0])):
        if node is steps[-1]:
            break
        if node in steps:
            moved.append(node)
        elif is_harmless(node, passed) and all(_commute(step, node) for step in moved):
            passed.append(node)
        else:
            return False
    return True


def _commute(first: Node, second: Node) -> bool:
    """The compiler's guards let two norms' statistics share their memory in a later call, so those never do."""
    if _running_statistics(first) and _running_statistics(second) and any(map(_updates_statistics, (first, second))):
        return False
    return not any(
        written_by(writer).intersection(map(memory_of, reader.all_input_nodes))
        for writer, reader in ((first, second), (second, first))
    )


def is_harmless(node: Node, passed: list[Node]) -> bool:
    """Whether it is known to change no image, other than one of the new results in `passed`."""
    kind = kind_of(node)
    if kind is None:
        reads = node.target in _READERS and "out" not in node.kwargs
        computes_size = is_number(node) and all(map(is_number, node.all_input_nodes))
        return node.op in ("placeholder", "get_attr") or reads or computes_size
    target = arguments_of(node)["input"]
    if kind == "add_":  # a batch norm counts its batches
        return is_ordinary(target) and example_of(target).dtype == torch.int64
    if kind in ACTIVATION_STEPS:  # it may work in place
        return target in passed and is_unshared(target)
    return True


def may_change(x: Node, after: Node) -> bool:
    """It may if its memory is seen outside the graph, or if a later node that takes it returns it, or no tensor."""
    memory = memory_of(x)
    views = {node for node in x.graph.nodes if memory_of(node) is memory}
    if any(view.op in ("placeholder", "get_attr") or any(user.op == "output" for user in view.users) for view in views):
        return True
    takers = (node for node in following(after) if not views.isdisjoint(node.all_input_nodes))
    return any(node in views or not (is_ordinary(node) or node.target == "size") for node in takers)
