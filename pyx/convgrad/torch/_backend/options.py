"""From the arguments that a chain's steps get when the graph runs, to the options of convgrad's operators.

These decline all that a kernel would refuse and PyTorch would not, since a traced graph cannot fall back later.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn import functional

import convgrad
from convgrad._adapter.fallback import Unsupported
from convgrad._borders import read_padding_mode
from convgrad.torch._backend.chains import Operands
from convgrad.torch._ops.activations import SLOPE
from convgrad.torch._ops.conv import per_axis
from convgrad.torch._ops.norm_steps import NormOptions
from convgrad.torch._planning.checks import expect_positive_eps
from convgrad.torch._planning.convolution import AtenOptions, Convolution, read_convolution
from convgrad.torch._planning.thresholds import expect_faster_conv
from convgrad.torch._tensors import Ints, sum_type


class Step(NamedTuple):
    kind: str
    arguments: dict[str, Any]


Steps = dict[str, Step]  # by the fields of a Chain


def outside_any_trace(image: Tensor) -> AbstractContextManager[Any]:
    """For work on an example. It stays out of a traced graph, unless it has sizes that the tracer has to follow."""
    return disable_proxy_modes_tracing() if all(type(length) is int for length in image.shape) else nullcontext()


def read_padded_convolution(steps: Steps, operands: Operands, algorithm: str) -> Convolution:
    """With eager PyTorch's memory order."""
    given, x, w = steps["conv"].arguments, operands.x, operands.w
    axes = w.ndim - 2
    widths = [0] * (2 * axes)  # what is padded before the convolution, in F.pad's order: the last axis first
    if pad := steps["pad"].arguments if "pad" in steps else None:
        if pad["value"] not in (None, 0) or len(pad["pad"]) > 2 * axes or min(pad["pad"], default=0) < 0:
            raise Unsupported("its padding is not of zeros around the spatial axes")
        widths[: len(pad["pad"])] = pad["pad"]
    padding = given["padding"]
    if isinstance(padding, str):  # PyTorch pads the odd cells of "same" with a copy
        window = convgrad.Window(w.shape[2:], padding=padding, dilation=per_axis(given["dilation"], axes))
        sides = window.padding(x.shape[2:])
        padding = [before for before, _ in sides]
        for axis, (before, after) in enumerate(reversed(sides)):
            widths[2 * axis + 1] += after - before
    padded, mode = x, pad["mode"] if pad else "constant"
    if pad or any(widths):  # the copy's strides decide the result's
        with outside_any_trace(x):
            padded = functional.pad(x.detach(), pad["pad"] if pad and mode != "constant" else widths, mode)
    transposed = steps["conv"].kind == "conv_transpose"
    if given.get("transposed", transposed) != transposed:
        raise Unsupported("it is transposed by an option that varies")
    aten_options = AtenOptions(
        stride=given["stride"],
        padding=padding,
        dilation=given["dilation"],
        transposed=transposed,
        output_padding=given.get("output_padding", 0),
        groups=given["groups"],
    )
    convolution = read_convolution(padded, w, operands.conv_bias, aten_options, algorithm)
    if not transposed:
        added = [widths[2 * (axes - 1 - axis) + side] for axis in range(axes) for side in (0, 1)]
        total = tuple(map(sum, zip(convolution.options.padding, added, strict=True)))
        options = convolution.options._replace(padding=total, padding_mode=read_padding_mode(mode))
        convolution = convolution._replace(x_shape=x.shape, options=options)
    expect_faster_conv(convolution)
    return convolution


def read_norm(steps: Steps, operands: Operands, label: str) -> NormOptions:
    (kind, given), x = steps["norm"], operands.x
    act, slope = read_activation(steps, operands)
    if kind == "scale_shift":  # a frozen batch norm whose mean is 0 and whose variance is 1
        return NormOptions("frozen", eps=0.0, act=act, slope=slope, label=label)
    expect_positive_eps(given["eps"])
    types = {vector.dtype for vector in operands.norm_vectors if vector is not None}
    if len(types) > 1 or not types <= {x.dtype, sum_type(x)}:
        raise Unsupported("its parameters have other types")
    is_updating = kind == "batch_norm" and given["training"]
    if is_updating and operands.running_mean is not None and types != {sum_type(x)}:
        raise Unsupported("its running statistics have 16 bits")
    momentum = given["momentum"] if is_updating else 0.0
    if not (0 <= momentum <= 1 and math.isfinite(given["eps"])):
        raise Unsupported("its momentum is not from 0 to 1, or its eps is not finite")
    mode = "frozen" if kind == "batch_norm" and not is_updating else "train"
    return NormOptions(mode, eps=given["eps"], momentum=momentum, act=act, slope=slope, label=label)


def read_groups(norm: Step, shape: Ints) -> int:
    """0 for a norm over the whole batch."""
    kind, given = norm
    if kind in ("batch_norm", "scale_shift"):
        return 0
    if kind == "instance_norm" and (given["running_mean"] is not None or not given["use_input_stats"]):
        raise Unsupported("it is an instance norm with running statistics")
    groups: int = given.get("num_groups", shape[1])
    if not 1 <= groups < math.prod(shape[1:]):
        raise Unsupported("its groups have under two values each")
    return groups


def read_activation(steps: Steps, operands: Operands) -> tuple[str | None, float]:
    """Its name and its slope."""
    if "act" not in steps:
        return None, 0.0
    kind, given = steps["act"]
    if kind == "hardtanh" and (given["min_val"], given["max_val"]) != (0, 6):
        raise Unsupported("its hardtanh is not a ReLU6")
    if kind == "prelu" and (operands.alpha.dtype != operands.x.dtype or operands.alpha.ndim > 1):
        raise Unsupported("its slopes are no vector of its input's type")
    if not math.isfinite(slope := given.get(SLOPE, 0.0)):
        raise Unsupported("its slope is not finite")
    return "relu6" if kind == "hardtanh" else kind, slope
