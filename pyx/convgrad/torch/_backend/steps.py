"""The calls in a graph that convgrad knows, and the names of their arguments."""

import operator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.nn import functional

_WINDOW = {"weight": None, "bias": None, "stride": 1, "padding": 0}
# Each kind of step: the functions and methods that do it, and their parameters after the input, with the defaults.
_STEPS: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    "pad": ((functional.pad, torch._C._nn.pad), {"pad": (), "mode": "constant", "value": None}),
    "conv": ((torch.conv1d, torch.conv2d, torch.conv3d), _WINDOW | {"dilation": 1, "groups": 1}),
    "conv_transpose": (
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
        _WINDOW | {"output_padding": 0, "groups": 1, "dilation": 1},
    ),
    "batch_norm": (
        (functional.batch_norm,),
        dict(running_mean=None, running_var=None, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5),
    ),
    "group_norm": ((functional.group_norm,), dict(num_groups=1, weight=None, bias=None, eps=1e-5)),
    "instance_norm": (
        (functional.instance_norm,),
        dict(running_mean=None, running_var=None, weight=None, bias=None, use_input_stats=True, momentum=0.1, eps=1e-5),
    ),
    "add": ((operator.add, torch.add, "add"), {"other": None}),
    "add_": ((operator.iadd, "add_"), {"other": None}),
    "relu": ((functional.relu, torch.relu, torch.relu_, "relu", "relu_"), {"inplace": False}),
    "relu6": ((functional.relu6,), {"inplace": False}),
    "hardtanh": ((functional.hardtanh,), {"min_val": -1.0, "max_val": 1.0, "inplace": False}),
    "leaky_relu": ((functional.leaky_relu,), {"negative_slope": 0.01, "inplace": False}),
    "silu": ((functional.silu,), {"inplace": False}),
    "hardswish": ((functional.hardswish,), {"inplace": False}),
    "gelu": ((functional.gelu,), {"approximate": "none"}),
}
_KINDS = {target: kind for kind, (targets, _) in _STEPS.items() for target in targets}

CONVOLUTIONS = ("conv", "conv_transpose")
NORMS = ("batch_norm", "group_norm", "instance_norm")
CURVES = ("silu", "hardswish", "gelu")
ACTIVATIONS = ("relu", "relu6", "hardtanh", "leaky_relu", *CURVES)


def kind_of(node: Node) -> str | None:
    """None also for a call with an argument that the table lacks, such as ``out`` or ``alpha``."""
    kind = _KINDS.get(node.target) if node.op in ("call_function", "call_method") else None
    if kind is None:
        return None
    parameters = _STEPS[kind][1]
    return kind if len(node.args) <= 1 + len(parameters) and set(node.kwargs) <= {"input", *parameters} else None


def arguments_of(node: Node) -> dict[str, Any]:
    defaults = _STEPS[_KINDS[node.target]][1]
    return defaults | dict(zip(("input", *defaults), node.args, strict=False)) | dict(node.kwargs)


def example_of(value: object) -> Any:
    """What the compiler saw in its place."""
    return value.meta.get("example_value") if isinstance(value, Node) else value


def is_ordinary(value: object) -> bool:
    """Whether it will be a dense CPU tensor of no subclass, with its values at its address."""
    example = example_of(value)
    return bool(
        type(example) is FakeTensor
        and example.device.type == "cpu"
        and example.layout == torch.strided
        and not (example.is_nested or example.is_neg() or example._is_zerotensor())
    )
