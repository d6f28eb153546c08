"""The calls in a graph that convgrad knows, and the names of their arguments."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.nn import functional

aten = torch.ops.aten  # which an exported program calls

_WINDOW = {"weight": None, "bias": None, "stride": 1, "padding": 0}
_AFFINE = {"weight": None, "bias": None}
_RUNNING = {"running_mean": None, "running_var": None}
_DECAY = {"momentum": 0.1, "eps": 1e-5}
_CUDNN = {"cudnn_enabled": True}
_IN_PLACE = {"inplace": False}
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)

# A kind of step, functions and methods that do it, and their parameters after the input, with the defaults.
_STEPS: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = [
    ("pad", (functional.pad, torch._C._nn.pad, aten.pad.default), {"pad": (), "mode": "constant", "value": None}),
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
    ("batch_norm", (functional.batch_norm,), _RUNNING | _AFFINE | {"training": False} | _DECAY),
    (
        "batch_norm",
        (torch.batch_norm, aten.batch_norm.default),
        _AFFINE | _RUNNING | {"training": False} | _DECAY | _CUDNN,
    ),
    (
        "group_norm",
        (functional.group_norm, torch.group_norm, aten.group_norm.default),
        {"num_groups": 1} | _AFFINE | {"eps": 1e-5} | _CUDNN,
    ),
    ("instance_norm", (functional.instance_norm,), _RUNNING | _AFFINE | {"use_input_stats": True} | _DECAY),
    (
        "instance_norm",
        (torch.instance_norm, aten.instance_norm.default),
        _AFFINE | _RUNNING | {"use_input_stats": True} | _DECAY | _CUDNN,
    ),
    ("add", (operator.add, torch.add, "add", aten.add.Tensor), {"other": None}),
    ("add_", (operator.iadd, "add_", aten.add_.Tensor), {"other": None}),
    (
        "relu",
        (functional.relu, torch.relu, torch.relu_, "relu", "relu_", aten.relu.default, aten.relu_.default),
        _IN_PLACE,
    ),
    ("relu6", (functional.relu6, aten.relu6.default, aten.relu6_.default), _IN_PLACE),
    (
        "hardtanh",
        (functional.hardtanh, aten.hardtanh.default, aten.hardtanh_.default),
        {"min_val": -1.0, "max_val": 1.0} | _IN_PLACE,
    ),
    (
        "leaky_relu",
        (functional.leaky_relu, aten.leaky_relu.default, aten.leaky_relu_.default),
        {"negative_slope": 0.01} | _IN_PLACE,
    ),
    ("silu", (functional.silu, aten.silu.default, aten.silu_.default), _IN_PLACE),
    ("hardswish", (functional.hardswish, aten.hardswish.default, aten.hardswish_.default), _IN_PLACE),
    ("gelu", (functional.gelu, aten.gelu.default), {"approximate": "none"}),
]
_FORMS = {target: (kind, parameters) for kind, targets, parameters in _STEPS for target in targets}
_IN_PLACE_OPERATORS = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.setitem)

CONVOLUTIONS = ("conv", "conv_transpose")
NORMS = ("batch_norm", "group_norm", "instance_norm")
CURVES = ("silu", "hardswish", "gelu")
ACTIVATIONS = ("relu", "relu6", "hardtanh", "leaky_relu", *CURVES)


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
        if node.target is aten._native_batch_norm_legit_no_training.default:
            target, arguments = aten.batch_norm.default, (*node.args[:5], False, *node.args[5:], False)
        elif node.target is aten._native_batch_norm_legit.no_stats:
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


def find_oddity(value: object) -> str | None:
    """Why it will not be a dense CPU tensor with its values at its address, if it will not."""
    example = example_of(value)
    if type(example) is not FakeTensor:
        return f"an operand is of type {type(example).__name__}"
    if example.device.type != "cpu":
        return f"an operand is on {example.device}"
    if example.layout != torch.strided or example.is_nested or example.is_neg() or example._is_zerotensor():
        return "an operand is not a dense tensor"
    return None


def is_ordinary(value: object) -> bool:
    return find_oddity(value) is None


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
