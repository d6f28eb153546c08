"""Finds the runs of nodes that one call can replace.

That call stands where the run's last node did. So the earlier steps move down the graph, and may only pass nodes that
are known neither to change what they read nor to read what they change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from convgrad._activations import ACTIVATIONS
from convgrad.torch._backend.effects import can_move, is_unshared, may_change
from convgrad.torch._backend.steps import (
    ACTIVATION_STEPS,
    CONVOLUTIONS,
    FIRST_STEPS,
    NORMS,
    arguments_of,
    example_of,
    find_odd_value,
    is_number,
    kind_of,
    unit_axes,
)
from convgrad.torch._planning.thresholds import is_small_conv_chain, is_small_norm_chain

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
    alpha: Any = None  # a PReLU's slopes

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

    @classmethod
    def starting_with(cls, node: Node) -> "Chain":
        kind = kind_of(node)
        return cls(conv=node) if kind in CONVOLUTIONS else cls(norm=node) if kind in NORMS else cls(act=node)

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self if node is not None]

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def has_halves(self) -> bool:
        """Whether there is a convolution, and a step after it."""
        return self.conv is not None and self.conv is not self.result

    def halves(self) -> list["Chain"]:
        """Those of the two that are chains themselves."""
        first = Chain(pad=self.pad, conv=self.conv)
        return [first, Chain(norm=self.norm, add=self.add, act=self.act)] if self.norm else [first]

    @property
    def adds_to_z(self) -> bool:
        """Whether z is the first term, whose strides the sum then takes."""
        return self.add is not None and arguments_of(self.add)["input"] is not (self.norm or self.conv)

    @property
    def x_may_change(self) -> bool:
        """Before the backward pass. Eager PyTorch allows that if it has padded a copy."""
        first = self.nodes[0]
        may_pad = self.pad or (self.conv and isinstance(arguments_of(self.conv)["padding"], (str, Node)))
        return bool(may_pad) and may_change(arguments_of(first)["input"], first)

    @property
    def z_may_change(self) -> bool:
        """Before a backward pass that reads it, to compute the activation's input again. Eager PyTorch's does not."""
        if self.norm is None or self.add is None or self.act is None or _is_a_relu(self.act):
            return False
        return may_change(self.operands().z, self.add)

    @property
    def is_for_inference(self) -> bool:
        """Without a norm, an activation's gradient has only the result to go by.

        That tells it for a ReLU of any kind. But only after a plain one does eager PyTorch forbid changing the result.
        """
        if self.conv is None or self.norm is not None or self.act is None or kind_of(self.act) == "relu":
            return False
        return not _is_a_relu(self.act) or may_change(self.act, self.act)

    @property
    def obstacle(self) -> str | None:
        """Why no call of it can be taken, if the compiler has seen that already."""
        return _find_odd_operand(self.nodes[0])

    @property
    def is_too_small(self) -> bool:
        """Whether its sizes are fixed, and so small that PyTorch is quicker."""
        operands, result = self.operands(), example_of(self.result)
        x, w = example_of(operands.x), example_of(operands.w)
        if self.obstacle or not all(
            type(length) is int for each in (x, w, result) for length in getattr(each, "shape", ())
        ):
            return False
        if self.conv is None:
            return is_small_norm_chain(x.shape, result.requires_grad)
        pixels = (result if kind_of(self.conv) == "conv" else x).numel() // max(w.shape[0], 1)
        return is_small_conv_chain(
            x.shape, pixels * w.numel(), has_gradient=result.requires_grad, has_norm=self.norm is not None
        )

    def operands(self) -> Operands:
        _, conv, norm, add, act = ({} if node is None else arguments_of(node) for node in self)
        return Operands(
            x=arguments_of(self.nodes[0])["input"],
            w=conv.get("weight"),
            conv_bias=conv.get("bias"),
            scale=norm.get("weight"),
            bias=norm.get("bias"),
            z=add.get("input" if self.adds_to_z else "other"),
            running_mean=norm.get("running_mean"),
            running_var=norm.get("running_var"),
            alpha=act.get("weight"),
        )

    def options(self) -> list[Node]:
        """Those that are not constants of the graph."""
        found: dict[Node, None] = {}
        for node in self.nodes:
            map_arg([value for name, value in arguments_of(node).items() if name not in _OPERANDS], found.setdefault)
        return list(found)


def find_chains(graph: Graph) -> list[Chain]:
    """In the order in which their calls will stand."""
    chains, taken = [], set[Node]()
    for node in graph.nodes:
        kind = kind_of(node)
        if node in taken or kind not in FIRST_STEPS:
            continue
        chain = Chain.starting_with(node)
        if chain.obstacle:  # it stands alone, for the report's sake
            chains.append(chain)
            continue
        if kind == "conv" and _can_fold_padding(pad := arguments_of(node)["input"], node):
            chain = chain._replace(pad=pad)
        for step in ("norm", "add", "act"):
            user = next(iter(chain.result.users), None)
            if user not in taken and _can_extend(chain, step, user):
                chain = chain._replace(**{step: user})
        chains.append(chain)
        taken.update(chain.nodes)
    return sorted(chains, key=lambda chain: chain.result)


def chains_by_node(chains: Sequence[Chain]) -> dict[Node, Chain]:
    """Of those that may be fused."""
    return {node: chain for chain in chains if not chain.obstacle for node in chain.nodes}


def _find_odd_operand(node: Node) -> str | None:
    return next(
        filter(None, (find_odd_value(each) for each in (*node.all_input_nodes, node) if not is_number(each))), None
    )


def _can_extend(chain: Chain, step: str, user: Any) -> bool:
    last = chain.result
    if chain.act or len(last.users) != 1 or (kind := kind_of(user)) is None or _find_odd_operand(user):
        return False
    arguments = arguments_of(user)
    uses = [name for name, value in arguments.items() if value is last]
    if step == "norm":
        fits = kind_of(last) == "conv" and kind in ("batch_norm", "scale_shift")
    elif step == "add":
        fits = kind in ("add", "add_") and _are_alike(arguments["input"], arguments["other"])
    else:
        fits = _is_known_activation(kind, arguments)
        fits = fits and not (example_of(user).requires_grad and chain._replace(act=user).is_for_inference)
    fits = fits and (uses == ["input"] or (uses == ["other"] and (kind == "add" or is_unshared(arguments["input"]))))
    return fits and example_of(user).dtype == example_of(last).dtype and can_move([*chain.nodes, user])


def _is_a_relu(act: Node) -> bool:
    """Of any kind."""
    kind = kind_of(act)
    return kind == "hardtanh" or (kind in ACTIVATIONS and ACTIVATIONS[kind].saves_mask)


def _is_known_activation(kind: str, arguments: dict[str, Any]) -> bool:
    """Bounds that are not constants are checked on each call."""
    if kind == "hardtanh":
        return isinstance(arguments["max_val"], Node) or (arguments["min_val"], arguments["max_val"]) == (0, 6)
    return kind in (*ACTIVATION_STEPS, "prelu") and arguments.get("approximate", "none") == "none"


def _are_alike(*terms: object) -> bool:
    """Whether they are tensors of one type, of which neither is plainly broadcast."""
    first, second = map(example_of, terms)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)) or first.dtype != second.dtype:
        return False
    return unit_axes(first) == unit_axes(second)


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
    return uses == 1 and can_move([pad, conv])
