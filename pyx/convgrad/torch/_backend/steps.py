"""The calls in a graph that convgrad knows, and the names of their arguments."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from convgrad.torch._ops.activations import TORCH_ACTIVATIONS
from convgrad.torch._private import (
    batch_norm_without_running_statistics,
    builtin_pad,
    frozen_batch_norm,
    is_fake,
    is_lazy_zero,
)

aten = torch.ops.aten  # which an exported program calls

_WINDOW = {"weight": None, "bias": None, "stride": 1, "padding": 0}
_AFFINE = {"weight": None, "bias": None}
_RUNNING = {"running_mean": None, "running_var": None}
_MOMENTUM_AND_EPS = {"momentum": 0.1, "eps": 1e-5}
_CUDNN = {"cudnn_enabled": True}
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)

# A kind of step, functions and methods that do it, and their parameters after the input, with the defaults.
_STEPS: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = [
    ("pad", (functional.pad, builtin_pad, aten.pad.default), {"pad": (), "mode": "constant", "value": None}),
    ("pad", (aten.constant_pad_nd.default,), {"pad": (), "value": 0, "mode": "constant"}),
    (
        "conv",
        (
            torch.conv1d,
            torch.conv2d,
            torch.conv3d,
            *[form for op in _CONVOLUTIONS for form in (op.default, op.padding)],
        ),
        _WINDOW | {"dilation": 1, "groups": 1},
    ),
    (
        "conv_transpose",
        (
            *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
            *(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input),
        ),
        _WINDOW | {"output_padding": 0, "groups": 1, "dilation": 1},
    ),
    (
        "conv",  # or by its argument "conv_transpose"
        (torch.convolution, aten.convolution.default),
        _WINDOW | {"dilation": 1, "transposed": False, "output_padding": 0, "groups": 1},
    ),
    ("batch_norm", (functional.batch_norm,), _RUNNING | _AFFINE | {"training": False} | _MOMENTUM_AND_EPS),
    (
        "batch_norm",
        (torch.batch_norm, aten.batch_norm.default),
        _AFFINE | _RUNNING | {"training": False} | _MOMENTUM_AND_EPS | _CUDNN,
    ),
    (
        "group_norm",
        (functional.group_norm, torch.group_norm, aten.group_norm.default),
        {"num_groups": 1} | _AFFINE | {"eps": 1e-5} | _CUDNN,
    ),
    ("instance_norm", (functional.instance_norm,), _RUNNING | _AFFINE | {"use_input_stats": True} | _MOMENTUM_AND_EPS),
    (
        "instance_norm",
        (torch.instance_norm, aten.instance_norm.default),
        _AFFINE | _RUNNING | {"use_input_stats": True} | _MOMENTUM_AND_EPS | _CUDNN,
    ),
    ("add", (operator.add, torch.add, "add", aten.add.Tensor), {"other": None}),
    ("add_", (operator.iadd, "add_", aten.add_.Tensor), {"other": None}),
    (
        "hardtanh",  # which nn.ReLU6 calls
        (functional.hardtanh, aten.hardtanh.default, aten.hardtanh_.default),
        {"min_val": -1.0, "max_val": 1.0, "inplace": False},
    ),
    *[(name, (each.function, *each.aliases), each.parameters) for name, each in TORCH_ACTIVATIONS.items()],
]
_FORMS = {target: (kind, parameters) for kind, targets, parameters in _STEPS for target in targets}
_IN_PLACE_OPERATORS = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.setitem)

CONVOLUTIONS = ("conv", "conv_transpose")
NORMS = ("batch_norm", "group_norm", "instance_norm")
ACTIVATION_STEPS = (*TORCH_ACTIVATIONS, "hardtanh")


def kind_of_call(target: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str | None:
    """None also for a call with an argument that the table lacks, such as ``out`` or ``alpha``."""
    kind, parameters = _FORMS.get(target, (None, {}))
    return kind if len(arguments) <= 1 + len(parameters) and set(keywords) <= {"input", *parameters} else None


def kind_of(node: Node) -> str | None:
    kind = kind_of_call(node.target, node.args, node.kwargs) if node.op in ("call_function", "call_method") else None
    return "conv_transpose" if kind == "conv" and arguments_of(node).get("transposed") is True else kind


def arguments_of(node: Node) -> dict[str, Any]:
    defaults = _FORMS[node.target][1]
    return defaults | dict(zip(("input", *defaults), node.args, strict=False)) | dict(node.kwargs)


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


def example_of(value: object) -> Any:
    """What the compiler saw in its place."""
    return value.meta.get("example_value") if isinstance(value, Node) else value


def find_odd_value(value: object) -> str | None:
    """Why it will not be a dense CPU tensor with its values at its address, if it will not."""
    example = example_of(value)
    if not is_fake(example):
        return f"an operand is of type {type(example).__name__}"
    if example.device.type != "cpu":
        return f"an operand is on {example.device}"
    if example.layout != torch.strided or example.is_nested or example.is_neg() or is_lazy_zero(example):
        return "an operand is not a dense tensor"
    return None


def is_ordinary(value: object) -> bool:
    return find_odd_value(value) is None


def memory_of(value: object) -> object:
    """The same for a tensor and all of its views. Anything else stands for itself."""
    return example_of(value).untyped_storage() if is_ordinary(value) else value


def running_statistics(node: Node) -> list[Node]:
    arguments = arguments_of(node) if kind_of(node) in NORMS else {}
    return [arguments[name] for name in _RUNNING if arguments.get(name) is not None]


def updates_statistics(node: Node) -> bool:
    """Also if that is known only when the graph runs. An instance norm may write its own back in any mode."""
    return bool(running_statistics(node)) and arguments_of(node).get("training") is not False


def written_by(node: Node) -> set[object]:
    """The memory that it changes: a norm's statistics, or the first operand of a call that says it works in place."""
    if updates_statistics(node):
        return set(map(memory_of, running_statistics(node)))
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").partition(".")[0]
    works_in_place = name.endswith("_") or node.target in _IN_PLACE_OPERATORS or node.kwargs.get("inplace")
    return {memory_of(node.args[0])} if works_in_place and node.args and isinstance(node.args[0], Node) else set()
