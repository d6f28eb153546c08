"""convgrad's activations as PyTorch has them. What their gradients need is in `convgrad._activations`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


class TorchActivation(NamedTuple):
    function: Callable[..., Tensor]
    aliases: tuple[Any, ...]  # the other targets that it has in a graph; a string is a method of Tensor
    parameters: dict[str, Any]  # those after the input, with their defaults, which give convgrad's activation
    # For a ReLU of any kind: its input's gradient, given that of its result, the result, and a slope of 0 or more.
    gradient_from_result: Callable[[Tensor, Tensor, float], Tensor] | None = None


SLOPE = "negative_slope"  # the parameter that is convgrad's `slope`
_IN_PLACE = {"inplace": False}

TORCH_ACTIVATIONS = {
    "relu": TorchActivation(
        functional.relu,
        (torch.relu, torch.relu_, "relu", "relu_", aten.relu.default, aten.relu_.default),
        _IN_PLACE,
        lambda dy, y, _slope: aten.threshold_backward.default(dy, y, 0),
    ),
    "relu6": TorchActivation(
        functional.relu6,
        (aten.relu6.default, aten.relu6_.default),
        _IN_PLACE,
        lambda dy, y, _slope: aten.hardtanh_backward.default(dy, y, 0, 6),
    ),
    "leaky_relu": TorchActivation(
        functional.leaky_relu,
        (functional.leaky_relu_, aten.leaky_relu.default, aten.leaky_relu_.default),
        {SLOPE: 0.01} | _IN_PLACE,
        lambda dy, y, slope: aten.leaky_relu_backward.default(dy, y, slope, False),
    ),
    "silu": TorchActivation(functional.silu, (aten.silu.default, aten.silu_.default), _IN_PLACE),
    "hardswish": TorchActivation(functional.hardswish, (aten.hardswish.default, aten.hardswish_.default), _IN_PLACE),
    "gelu": TorchActivation(functional.gelu, (aten.gelu.default,), {"approximate": "none"}),
}


def activate(x: Tensor, act: str | None, slope: float, alpha: Tensor | None = None) -> Tensor:
    """With PyTorch's own function. `alpha` has the slopes of a "prelu"."""
    if act is None:
        return x
    if act == "prelu":
        return functional.prelu(x, alpha)
    activation = TORCH_ACTIVATIONS[act]
    return activation.function(x, slope) if SLOPE in activation.parameters else activation.function(x)
