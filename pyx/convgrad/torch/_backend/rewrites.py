"""Small changes to a graph that bring the steps of a chain next to each other."""

import operator

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from convgrad.torch._backend.steps import aten, is_ordinary
from convgrad.torch._private import batch_norm_without_running_statistics, frozen_batch_norm

# Each takes the input, the probability, and whether it is training. If it drops nothing, it returns that very input.
_DROPOUTS = (
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(torch.dropout, torch.feature_dropout, aten.dropout.default, aten.feature_dropout.default),
)


def recompose_norms(graph: Graph) -> None:
    """A decomposed program has norms that also return their statistics. Where those go unused, these are put back."""
    for node in list(graph.nodes):
        if node.target is frozen_batch_norm:
            target, arguments = aten.batch_norm.default, (*node.args[:5], False, *node.args[5:], False)
        elif node.target is batch_norm_without_running_statistics:
            target, arguments = aten.batch_norm.default, (*node.args[:3], None, None, *node.args[3:], False)
        elif node.target is aten.native_group_norm.default:
            target, arguments = aten.group_norm.default, (node.args[0], node.args[6], *node.args[1:3], node.args[7])
        else:
            continue
        used = [user for user in node.users if user.target is not operator.getitem or user.users]
        if len(used) == 1 and used[0].target is operator.getitem and used[0].args[1] == 0 and not node.kwargs:
            parts = list(node.users)
            node.target, node.args, node.meta = target, arguments, dict(used[0].meta)
            used[0].replace_all_uses_with(node)
            for part in parts:
                graph.erase_node(part)


def remove_idle_dropouts(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target not in _DROPOUTS:
            continue
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
        probability, is_training = given.get("p", 0.5), given.get("training", given.get("train", True))
        drops_nothing = is_training is False or (not isinstance(probability, Node) and probability == 0)
        if drops_nothing and is_ordinary(given["input"]):
            node.replace_all_uses_with(given["input"])
            graph.erase_node(node)
