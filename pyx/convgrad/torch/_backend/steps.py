"""The calls in a graph that convgrad knows, and the names of their arguments."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from convgrad.torch._ops.activations import TORCH_ACTIVATIONS
from convgrad.torch._private import builtin_pad, is_fake, is_lazy_zero

aten = torch.ops.aten  # which an exported program calls

_WINDOW = {"weight": None, "bias": None, "stride": 1, "padding": 0}
_AFFINE = {"weight": None, "bias": None}
_RUNNING = {"running_mean": None, "running_var": None}
_MOMENTUM_AND_EPS = {"momentum": 0.1, "eps": 1e-5}
_CUDNN = {"cudnn_enabled": True}
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)


def scale_and_shift(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With a value for each channel. scale_shift.py puts it in the place of every other spelling."""
    per_channel = (-1, *[1] * (input.ndim - 2))
    scaled = input * weight.view(per_channel)
    return scaled if bias is None else scaled + bias.view(per_channel)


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
    ("scale_shift", (scale_and_shift,), _AFFINE),
    ("prelu", (torch.prelu, "prelu", aten.prelu.default), {"weight": None}),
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

CONVOLUTIONS = ("conv", "conv_transpose")
NORMS = ("batch_norm", "group_norm", "instance_norm", "scale_shift")
ACTIVATION_STEPS = (*TORCH_ACTIVATIONS, "hardtanh")  # those with no operand but their input
FIRST_STEPS = (*CONVOLUTIONS, *NORMS, "prelu")  # which convgrad takes even alone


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


def is_number(value: object) -> bool:
    return isinstance(example_of(value), (int, float, torch.SymInt, torch.SymFloat, torch.SymBool))


def unit_axes(value: object, rank: int = 0) -> list[bool]:
    """For each axis of a tensor, whether it always has length 1. Broadcasting to a higher `rank` puts more before."""
    shape = example_of(value).shape
    return [True] * (rank - len(shape)) + [statically_known_true(length == 1) for length in shape]


def memory_of(value: object) -> object:
    """The same for a tensor and all of its views. Anything else stands for itself."""
    return example_of(value).untyped_storage() if is_ordinary(value) else value
