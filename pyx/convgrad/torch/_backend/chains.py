"""Finds the runs of nodes that one call can replace.

That call stands where the run's last node did. So the earlier steps move down the graph, and may only pass nodes that
are known neither to change what they read nor to read what they change.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from convgrad._activations import ACTIVATIONS
from convgrad.torch._backend.steps import (
    ACTIVATION_STEPS,
    CONVOLUTIONS,
    NORMS,
    arguments_of,
    aten,
    example_of,
    find_odd_value,
    is_ordinary,
    kind_of,
    memory_of,
    running_statistics,
    updates_statistics,
    written_by,
)

# What else a residual's own path is often made of. None of these writes to anything.
_READERS = (
    *(functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d),
    *(functional.max_pool1d, functional.max_pool2d, functional.max_pool3d),
    *(functional.interpolate, operator.getitem, torch.cat, "item", "size"),
    *(aten.avg_pool2d.default, aten.max_pool2d.default, aten.cat.default, aten.sym_size.int),
)
_OPERANDS = ("input", "other", "weight", "bias", "running_mean", "running_var")  # the other arguments are options


class Operands(NamedTuple):
    """The tensors that a chain reads, or their nodes in the graph. None for those that it has not."""

    x: Any
    w: Any = None
    conv_bias: Any = None
    scale: Any = None
    bias: Any = None
    z: Any = None  # what is added
    running_mean: Any = None
    running_var: Any = None

    @property
    def norm_vectors(self) -> tuple[Any, ...]:
        return self.scale, self.bias, self.running_mean, self.running_var


class Chain(NamedTuple):
    """Each step that is not None feeds the next, and nothing else."""

    pad: Node | None = None
    conv: Node | None = None
    norm: Node | None = None
    add: Node | None = None
    act: Node | None = None

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self if node is not None]

    def halves(self) -> tuple["Chain", "Chain"]:
        return Chain(pad=self.pad, conv=self.conv), Chain(norm=self.norm, add=self.add, act=self.act)

    @property
    def adds_to_z(self) -> bool:
        """Whether z is the first term, whose strides the sum then takes."""
        return self.add is not None and arguments_of(self.add)["input"] is not self.norm

    @property
    def x_may_change(self) -> bool:
        """Before the backward pass. Eager PyTorch allows that if it has padded a copy."""
        first = self.nodes[0]
        may_pad = self.pad or (self.conv and isinstance(arguments_of(self.conv)["padding"], (str, Node)))
        return bool(may_pad) and _may_change(arguments_of(first)["input"], first)

    @property
    def obstacle(self) -> str | None:
        """Why no call of it can be taken, if the compiler has seen that already."""
        return _find_odd_operand(self.nodes[0])

    def operands(self) -> Operands:
        conv, norm, add = ({} if node is None else arguments_of(node) for node in (self.conv, self.norm, self.add))
        return Operands(
            x=arguments_of(self.nodes[0])["input"],
            w=conv.get("weight"),
            conv_bias=conv.get("bias"),
            scale=norm.get("weight"),
            bias=norm.get("bias"),
            z=add.get("input" if self.adds_to_z else "other"),
            running_mean=norm.get("running_mean"),
            running_var=norm.get("running_var"),
        )

    def options(self) -> list[Node]:
        """Those that are not constants of the graph."""
        found: dict[Node, None] = {}
        for node in self.nodes:
            map_arg([value for name, value in arguments_of(node).items() if name not in _OPERANDS], found.setdefault)
        return list(found)


def find_chains(graph: Graph) -> list[Chain]:
    chains, taken = [], set[Node]()
    for node in graph.nodes:
        kind = kind_of(node)
        if node in taken or kind not in (*CONVOLUTIONS, *NORMS):
            continue
        chain = Chain(norm=node) if kind in NORMS else Chain(conv=node)
        if chain.obstacle:  # it stands alone, for the report's sake
            chains.append(chain)
            continue
        if kind == "conv" and _can_fold_padding(pad := arguments_of(node)["input"], node):
            chain = chain._replace(pad=pad)
        for step in ("norm", "add", "act"):
            user = next(iter(chain.nodes[-1].users), None)
            if user not in taken and _can_extend(chain, step, user):
                chain = chain._replace(**{step: user})
        chains.append(chain)
        taken.update(chain.nodes)
    return chains


def _find_odd_operand(node: Node) -> str | None:
    return next(
        filter(None, (find_odd_value(each) for each in (*node.all_input_nodes, node) if not _is_number(each))), None
    )


def _is_number(node: Node) -> bool:
    return isinstance(example_of(node), (int, float, torch.SymInt, torch.SymFloat, torch.SymBool))


def _can_extend(chain: Chain, step: str, user: Any) -> bool:
    last = chain.nodes[-1]
    if len(last.users) != 1 or (kind := kind_of(user)) is None or _find_odd_operand(user):
        return False
    arguments = arguments_of(user)
    uses = [name for name, value in arguments.items() if value is last]
    if step == "norm":
        fits = chain.norm is None and (kind_of(last), kind) == ("conv", "batch_norm")
    elif step == "add":
        fits = last is chain.norm and kind in ("add", "add_") and _are_alike(arguments["input"], arguments["other"])
    else:
        fits = chain.norm is not None and _is_known_activation(kind, arguments)
        # The gradient of a smooth one would read z again, which eager PyTorch leaves free to be overwritten.
        fits = fits and not (chain.add and kind in ACTIVATIONS and ACTIVATIONS[kind].needs_input)
    fits = fits and (uses == ["input"] or (uses == ["other"] and (kind == "add" or _is_unshared(arguments["input"]))))
    return fits and example_of(user).dtype == example_of(last).dtype and _can_move([*chain.nodes, user])


def _is_unshared(node: Node) -> bool:
    """Whether it is a new tensor that one node alone sees, so that a sum need not be written into it."""
    return len(node.users) == 1 and kind_of(node) in (*CONVOLUTIONS, *NORMS)


def _is_known_activation(kind: str, arguments: dict[str, Any]) -> bool:
    """Bounds that are not constants are checked on each call."""
    if kind == "hardtanh":
        return isinstance(arguments["max_val"], Node) or (arguments["min_val"], arguments["max_val"]) == (0, 6)
    return kind in ACTIVATION_STEPS and arguments.get("approximate", "none") == "none"


def _are_alike(*terms: object) -> bool:
    """Whether they are tensors of one type, of which neither is plainly broadcast."""
    first, second = map(example_of, terms)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)) or first.dtype != second.dtype:
        return False
    units = [[statically_known_true(length == 1) for length in term.shape] for term in (first, second)]
    return units[0] == units[1]


def _following(node: Node) -> Iterator[Node]:
    while (node := node.next).op != "output":
        yield node


def _can_move(steps: list[Node]) -> bool:
    moved, passed = list[Node](), list[Node]()
    for node in (steps[0], *_following(steps[0])):
        if node is steps[-1]:
            break
        if node in steps:
            moved.append(node)
        elif _is_harmless(node, passed) and all(_commute(step, node) for step in moved):
            passed.append(node)
        else:
            return False
    return True


def _commute(first: Node, second: Node) -> bool:
    """The compiler's guards let two norms' statistics share their memory in a later call, so those never do."""
    if running_statistics(first) and running_statistics(second) and any(map(updates_statistics, (first, second))):
        return False
    return not any(
        written_by(writer).intersection(map(memory_of, reader.all_input_nodes))
        for writer, reader in ((first, second), (second, first))
    )


def _is_harmless(node: Node, passed: list[Node]) -> bool:
    kind = kind_of(node)
    if kind is None:
        reads = node.target in _READERS and "out" not in node.kwargs
        computes_size = _is_number(node) and all(map(_is_number, node.all_input_nodes))
        return node.op in ("placeholder", "get_attr") or reads or computes_size
    target = arguments_of(node)["input"]
    if kind == "add_":  # a batch norm counts its batches
        return is_ordinary(target) and example_of(target).dtype == torch.int64
    if kind in ACTIVATION_STEPS:  # it may work in place
        return target in passed and _is_unshared(target)
    return True


def _is_unpadded(padding: Any) -> bool:
    return all(width in (0, "valid") for width in (padding if isinstance(padding, (list, tuple)) else [padding]))


def _can_fold_padding(pad: Node, conv: Node) -> bool:
    if kind_of(pad) != "pad" or len(pad.users) != 1 or _find_odd_operand(pad):
        return False
    arguments = arguments_of(pad)
    if not (isinstance(arguments["value"], Node) or arguments["value"] in (None, 0)):
        return False
    if arguments["mode"] != "constant" and not _is_unpadded(arguments_of(conv)["padding"]):
        return False  # a call has one kind of padding
    uses = sum(value is pad for value in arguments_of(conv).values())
    return uses == 1 and _can_move([pad, conv])


def _may_change(x: Node, after: Node) -> bool:
    """It may if its memory is seen outside the graph, or if a later node that takes it returns it, or no tensor."""
    views = {node for node in x.graph.nodes if memory_of(node) is memory_of(x)}
    if any(view.op in ("placeholder", "get_attr") or any(user.op == "output" for user in view.users) for view in views):
        return True
    takers = (node for node in _following(after) if not views.isdisjoint(node.all_input_nodes))
    return any(node in views or not (is_ordinary(node) or node.target == "size") for node in takers)
