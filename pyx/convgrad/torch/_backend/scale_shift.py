"""Finds the arithmetic with a value per channel that follows a convolution, as in a hand-written frozen batch norm.

    y * scale + shift        (y - mean) / deviation * weight + bias        torch.addcmul(shift, y, scale)

Any of these is some shifts, then some scales, then some shifts. The first shifts join the convolution's bias, and the
rest become one `scale_and_shift`. No shift is multiplied out, so that an infinite scale still gives what it gave.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from convgrad.torch._backend.effects import can_move
from convgrad.torch._backend.steps import (
    CONVOLUTIONS,
    arguments_of,
    aten,
    example_of,
    is_ordinary,
    kind_of,
    scale_and_shift,
    unit_axes,
)

_PURE = {
    "+": (operator.add, torch.add, "add", aten.add.Tensor),
    "-": (operator.sub, torch.sub, "sub", aten.sub.Tensor),
    "*": (operator.mul, torch.mul, "mul", aten.mul.Tensor),
    "/": (operator.truediv, torch.div, "div", aten.div.Tensor),
}
_IN_PLACE = {
    "+": (operator.iadd, "add_", aten.add_.Tensor),
    "-": (operator.isub, "sub_", aten.sub_.Tensor),
    "*": (operator.imul, "mul_", aten.mul_.Tensor),
    "/": (operator.itruediv, "div_", aten.div_.Tensor),
}
_SIGNS = {target: sign for table in (_PURE, _IN_PLACE) for sign, targets in table.items() for target in targets}
_COMMUTATIVE = (*_PURE["+"], *_PURE["*"])
_ADDCMUL = (torch.addcmul, "addcmul", aten.addcmul.default)
_SHIFTS_SCALES_SHIFTS = re.compile(r"([-+]*)([*/]*)([-+]*)")
_BIAS_PLACE = 2  # among the arguments of every convolution


class _Term(NamedTuple):
    """``image <sign> vector``"""

    sign: str
    vector: Any


def gather_scales_and_shifts(graph: Graph) -> None:
    for conv in list(filter(_convolves_a_batch, graph.nodes)):
        nodes, terms = [conv], list[_Term]()
        while len(nodes[-1].users) == 1:
            (user,) = nodes[-1].users
            more = _read_terms(user, nodes[-1])
            fits = more and all(_is_per_channel(term.vector, conv) for term in more) and _split(terms + more)
            if not (fits and can_move([*nodes, user])):
                break
            nodes.append(user)
            terms += more
        if terms:
            _replace(nodes, *_split(terms))


def _convolves_a_batch(node: Node) -> bool:
    if kind_of(node) not in CONVOLUTIONS or not all(map(is_ordinary, (node, weight := arguments_of(node)["weight"]))):
        return False
    return bool(example_of(weight).ndim == example_of(node).ndim)


def _read_terms(node: Node, image: Node) -> list[_Term]:
    """What the node does to the image; nothing if it is no such arithmetic."""
    if node.kwargs or sum(argument is image for argument in node.args) != 1:
        return []
    if node.target in _ADDCMUL and len(node.args) == 3 and node.args[0] is not image:
        return [_Term("*", node.args[2] if node.args[1] is image else node.args[1]), _Term("+", node.args[0])]
    if node.target not in _SIGNS or len(node.args) != 2:
        return []
    if node.args[0] is image:
        return [_Term(_SIGNS[node.target], node.args[1])]
    return [_Term(_SIGNS[node.target], node.args[0])] if node.target in _COMMUTATIVE else []


def _is_per_channel(vector: object, image: Node) -> bool:
    """Whether it has the image's type, and is broadcast along all axes but the channels."""
    if not is_ordinary(vector):
        return False
    values, example = example_of(vector), example_of(image)
    batch, _, *spatial = units = unit_axes(vector, example.ndim)
    is_broadcast = batch and all(spatial) and len(units) == example.ndim and not all(unit_axes(image)[2:])
    return is_broadcast and values.dtype == example.dtype and statically_known_true(values.numel() == example.shape[1])


def _split(terms: list[_Term]) -> list[list[_Term]]:
    """Into the first shifts, the scales and the last shifts; into nothing if they are not in that order."""
    found = _SHIFTS_SCALES_SHIFTS.fullmatch("".join(term.sign for term in terms))
    return [terms[slice(*found.span(part))] for part in (1, 2, 3)] if found else []


def _replace(nodes: list[Node], first_shifts: list[_Term], scales: list[_Term], last_shifts: list[_Term]) -> None:
    conv, last = nodes[0], nodes[-1]
    graph, result = conv.graph, conv
    with graph.inserting_before(last):
        bias = _combine(graph, arguments_of(conv)["bias"], first_shifts)
        scale, shift = _combine(graph, None, scales), _combine(graph, None, last_shifts)
        last.prepend(conv)  # which moves it behind all of those
        if len(conv.args) > _BIAS_PLACE:
            conv.update_arg(_BIAS_PLACE, bias)
        else:
            conv.update_kwarg("bias", bias)
        if scale is not None:
            result = graph.call_function(scale_and_shift, (conv, scale, shift))
    result.meta = dict(last.meta)  # later nodes share the memory of that example
    last.replace_all_uses_with(result)
    for node in reversed(nodes[1:]):
        graph.erase_node(node)


def _combine(graph: Graph, total: Node | None, terms: Sequence[_Term]) -> Node | None:
    """Adds the nodes that apply the terms to a flat vector. Without one they start from 0, or from 1."""

    def call(function: Callable[..., Any], *arguments: Any) -> Node:
        node = graph.call_function(function, arguments)
        node.meta["example_value"] = function(*map(example_of, arguments))
        return node

    for sign, vector in terms:
        flat = vector if example_of(vector).ndim == 1 else call(torch.reshape, vector, (-1,))
        if total is not None:
            total = call(_PURE[sign][0], total, flat)
        else:
            total = call(torch.neg, flat) if sign == "-" else call(torch.reciprocal, flat) if sign == "/" else flat
    return total
