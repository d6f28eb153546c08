"""Finds the images whose memory order no code of the user's can see, so that the backend may choose it.

Such an image is *free*. Eager PyTorch would make it contiguous, and all that reads it is blind to its order:

    x --conv--> free --norm, pool, add...--> free --conv--> visible
                  '----------pool, and then a copy--------> visible

A convolution reads and writes either order. Every other step hands its input's order on, to its result and to its
gradients. So those have only free images, or none.
"""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from convgrad.torch._backend.chains import Chain, chains_by_node
from convgrad.torch._backend.steps import ACTIVATION_STEPS, aten, example_of, is_ordinary, kind_of, unit_axes
from convgrad.torch._tensors import dense_strides

_FREE = "convgrad_has_free_order"  # a key of a node's metadata

# Their results are smaller than their inputs, and so worth a copy if they are visible.
_POOLS = (
    *(functional.max_pool1d, functional.max_pool2d, functional.max_pool3d, aten.max_pool2d.default),
    *(functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d, aten.avg_pool2d.default),
    *(functional.adaptive_avg_pool1d, functional.adaptive_avg_pool2d, functional.adaptive_avg_pool3d),
    *(aten.adaptive_avg_pool2d.default, torch.mean, "mean", aten.mean.dim),
)
# Besides the steps that convgrad knows. A dropout is not among them, since it draws its mask in memory order.
_BLIND = (
    *_POOLS,
    *(operator.sub, operator.isub, torch.sub, aten.sub.Tensor, operator.truediv, operator.itruediv, aten.div.Tensor),
    *(operator.mul, operator.imul, torch.mul, "mul", "mul_", aten.mul.Tensor),
    *(torch.sigmoid, functional.sigmoid, "sigmoid", aten.sigmoid.default, torch.tanh, "tanh", aten.tanh.default),
    *(functional.elu, functional.mish, functional.hardsigmoid),
    *(torch.cat, aten.cat.default, functional.interpolate, functional.pixel_shuffle),
)
_BLIND_STEPS = ("pad", "add", "add_", *ACTIVATION_STEPS)
_BORDERS = (
    *(aten.reflection_pad2d.default, aten.reflection_pad3d.default),
    *(aten.replication_pad2d.default, aten.replication_pad3d.default),
)
_SIZES = ("size", aten.sym_size.int)


def is_free(value: object) -> bool:
    return isinstance(value, Node) and value.meta.get(_FREE, False)


def set_free(node: Node, has_free_order: bool) -> None:
    node.meta[_FREE] = has_free_order


def free_memory_orders(graph: Graph, chains: Sequence[Chain]) -> None:
    """Marks the free images. It starts from all that might be, and drops one after another until the rest agree."""
    chain_of = chains_by_node(chains)
    results = [chain.result for chain in chain_of.values()]
    results += [node for node in graph.nodes if node not in chain_of and _is_blind(node)]
    free = {node for node in results if _has_order(node) and _is_contiguous(node)} - _with_doubtful_strides(graph)

    def passes_on(node: Node) -> list[Node]:
        """The images whose order its result takes."""
        if (chain := chain_of.get(node)) is None:
            return [each for each in node.all_input_nodes if _has_order(each, example_of(node).ndim)]
        x, z = chain.operands().x, chain.operands().z
        return [each for each in (None if chain.conv else x, z) if each is not None]

    def hides_order(user: Node, image: Node) -> bool:
        if (chain := chain_of.get(user)) is not None:
            roles = {name for name, operand in chain.operands()._asdict().items() if operand is image}
            return roles <= {"x", "z"} and (chain.conv is not None or chain.result in free)
        return user in free or user.target in _SIZES or _is_pool(user)

    def stays_free(node: Node) -> bool:
        return free.issuperset(passes_on(node)) and all(hides_order(user, node) for user in node.users)

    while visible := [node for node in free if not stays_free(node)]:
        free.difference_update(visible)
    for node in list(graph.nodes):
        set_free(node, node in free)
        if node not in free and _is_pool(node) and not free.isdisjoint(node.all_input_nodes):
            users, copy = list(node.users), in_eager_order(node)
            for user in users:
                user.replace_input_with(node, copy)


def in_eager_order(image: Node) -> Node:
    """Adds a node with the values of an image that might have any order, in eager PyTorch's."""
    graph, place = image.graph, image
    while place.next.op == "placeholder":
        place = place.next
    with graph.inserting_after(place):
        copy = graph.call_function(with_dense_strides, (image,))
    copy.meta = image.meta | {_FREE: False}
    return copy


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]  # should the graph be traced again
def with_dense_strides(image: Tensor) -> Tensor:
    """``contiguous`` would keep the strides of axes of length 1, by which PyTorch chooses a later result's order."""
    return image if image.stride() == dense_strides(image.shape) else image.clone(memory_format=torch.contiguous_format)


def _with_doubtful_strides(graph: Graph) -> set[Node]:
    """The compiler's examples lose channels last at a reflected or repeated border, where eager PyTorch keeps it.

    So they cannot tell the order of such a padded image, or of anything that is computed from it.
    """
    doubtful: set[Node] = set()
    for node in graph.nodes:
        is_pad = kind_of(node) == "pad" or node.target in _BORDERS
        seems_contiguous = is_pad and _has_order(node) and example_of(node).ndim > 3 and _is_contiguous(node)
        images = filter(_has_order, node.all_input_nodes)
        if (seems_contiguous and not all(map(_is_contiguous, images))) or not doubtful.isdisjoint(node.all_input_nodes):
            doubtful.add(node)
    return doubtful


def _is_blind(node: Node) -> bool:
    is_call = node.op in ("call_function", "call_method") and "out" not in node.kwargs
    return is_call and (node.target in _BLIND or kind_of(node) in _BLIND_STEPS) and is_ordinary(node)


def _is_pool(node: Node) -> bool:
    return node.target in _POOLS and _is_blind(node) and _is_contiguous(node)


def _has_order(value: Node, rank: int = 0) -> bool:
    """Whether it is a tensor with several channels and several pixels, once it is broadcast to this rank."""
    if not isinstance(example_of(value), Tensor):
        return False
    units = unit_axes(value, rank)
    return len(units) > 2 and not units[1] and not all(units[2:])


def _is_contiguous(node: Node) -> bool:
    example = example_of(node)
    axes = zip(unit_axes(node), example.stride(), dense_strides(example.shape), strict=True)
    return all(is_unit or statically_known_true(stride == dense) for is_unit, stride, dense in axes)
