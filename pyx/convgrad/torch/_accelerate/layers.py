"""The forward passes of PyTorch's layers, with PyTorch's conventions, on convgrad's operators.

A layer's ``weight`` is read once a call, since a parametrization computes it anew on each reading. The compiler of
PyTorch 2.9 cannot trace ``contextlib.suppress``.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import convgrad
from convgrad.torch._accelerate.patches import is_unpatched
from convgrad.torch._interception import find_operator_obstacle
from convgrad.torch._ops.conv import (
    ConvInputs,
    ConvOptions,
    TransposeInputs,
    TransposeOptions,
    conv,
    conv_transpose,
    flat_padding,
    has_uneven_padding,
    on_both_sides,
    per_axis,
)
from convgrad.torch._ops.prelu import PreluInputs, PreluOptions, prelu
from convgrad.torch._private import CONV_FORWARD, PLAIN_TYPES, is_exporting, output_padding_of, pad_widths_of
from convgrad.torch._report import open_reports, recorded_with_gradient
from convgrad.torch._tensors import Ints, in_common_type, is_channels_last, operand_types

_PATCHED = "a method of its layer has been patched"
_REFUSED = "convgrad refuses its shapes or options"


def _find_layer_obstacle(*operands: Tensor | None) -> str | None:
    """Why an accelerated layer does not take these, if so. It leaves the GPU and exported graphs to PyTorch."""
    given = [tensor for tensor in operands if tensor is not None]
    if is_exporting():
        return "it is being exported"
    for tensor in given:
        if type(tensor) not in PLAIN_TYPES:
            return f"an operand is of the subclass {type(tensor).__name__}"
        if not tensor.is_cpu:
            return "an operand is not on the CPU"
    return find_operator_obstacle(*given) or ("its types differ" if len(set(operand_types(*given))) > 1 else None)


def fall_back(operator: str, reason: str, run: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """``run(*arguments)``, listed in an open report. A tracer would record the listing too."""
    is_listed = not torch.compiler.is_compiling() and open_reports and not torch.jit.is_tracing()
    if not (is_listed and any(isinstance(each, Tensor) for each in arguments)):
        return run(*arguments)
    return recorded_with_gradient(operator, reason, run, arguments)


def options_of(layer: Any, x: Tensor, weight: Tensor, algorithm: str) -> ConvOptions:
    """For the `x` that `pad_by_mode` returns. PyTorch gives channels last if either operand is, but not for signals."""
    axes = weight.ndim - 2
    stride, dilation = per_axis(layer.stride, axes), per_axis(layer.dilation, axes)
    padding = layer.padding if layer.padding_mode == "zeros" else 0
    if isinstance(padding, str):
        padding = flat_padding(convgrad.Window(weight.shape[2:], padding=padding, dilation=dilation), x.shape[2:])
    else:
        padding = on_both_sides(per_axis(padding, axes))
    channels_last = axes > 1 and (is_channels_last(x) or is_channels_last(weight))
    return ConvOptions(
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=layer.groups,
        algorithm=algorithm,
        x_channels_last=channels_last,
        y_channels_last=channels_last,
    )


def pad_by_mode(layer: Any, x: Tensor) -> Tensor:
    if layer.padding_mode == "zeros":
        return x
    return functional.pad(x, pad_widths_of(layer), mode=layer.padding_mode)


def copy_if_padded(x: Tensor, options: ConvOptions) -> Tensor:
    return x.clone() if has_uneven_padding(options) and torch.is_grad_enabled() else x


def convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, algorithm: str) -> Tensor:
    if x.ndim < weight.ndim:
        return convolve(layer, x.unsqueeze(0), weight, bias, algorithm).squeeze(0)
    x, weight = in_common_type(pad_by_mode(layer, x), weight)
    options = options_of(layer, x, weight, algorithm)
    return conv(ConvInputs(x=copy_if_padded(x, options), w=weight, bias=bias), options).y


def _convolve_transposed(
    layer: Any, y: Tensor, weight: Tensor, bias: Tensor | None, extra: Ints, algorithm: str
) -> Tensor:
    """`extra` is the output padding."""
    if y.ndim < weight.ndim:
        return _convolve_transposed(layer, y.unsqueeze(0), weight, bias, extra, algorithm).squeeze(0)
    options, size = options_of(layer, y, weight, algorithm), []
    missing: list[int] = []
    for axis, cells in enumerate(extra):
        step, gap, padding = options.stride[axis], options.dilation[axis], options.padding[2 * axis]
        size.append((y.shape[2 + axis] - 1) * step + (weight.shape[2 + axis] - 1) * gap + 1 - 2 * padding + cells)
        if size[-1] < 1 or not 0 <= cells < max(step, gap):
            raise ValueError("the output padding is out of range, or the output is empty")
        missing = [0, cells // step, *missing]
    # An output padding that reaches the stride makes room for more cells of y than there are. Those are zeros.
    y, weight = in_common_type(functional.pad(y, missing) if max(missing) > 0 else y, weight)
    return conv_transpose(TransposeInputs(y=y, w=weight, bias=bias), TransposeOptions(size, options)).x


class Accelerated:
    """Stands before a layer's own class. Whatever convgrad refuses goes to PyTorch, to run or to raise its error.

    Each subclass replaces one method, and steps aside if that is no longer PyTorch's, as after a patch of the class.
    """

    _convgrad_algorithm: str | None = "auto"  # a layer's own hides this; None leaves it to PyTorch


def algorithm_of(layer: Any) -> str | None:
    return layer._convgrad_algorithm if isinstance(layer, Accelerated) else None


def method_beneath(layer: Any, name: str) -> Any:
    """The function that the layer's class would have under this name if it were not accelerated."""
    classes = type(layer).__mro__  # the compiler cannot look a method up through super()
    start = classes.index(Accelerated) if isinstance(layer, Accelerated) else 0
    return next(getattr(each, name) for each in classes[start:] if name in each.__dict__)


def _find_conv_obstacle(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    return _find_layer_obstacle(x, weight, bias) or (None if weight.ndim - x.ndim in (0, 1) else "its ranks differ")


class AcceleratedConv(Accelerated):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        algorithm, beneath = algorithm_of(self), method_beneath(self, CONV_FORWARD)
        if not algorithm:
            return beneath(self, input, weight, bias)
        reason = _find_conv_obstacle(input, weight, bias) if is_unpatched(beneath) else _PATCHED
        if reason is None:
            try:
                return convolve(self, input, weight, bias, algorithm)
            except ValueError:
                reason = _REFUSED
        return fall_back("conv", reason, beneath, self, input, weight, bias)


def has_accelerated_forward(layer_class: type) -> bool:
    """Whether an accelerated convolution's class still has the method above, and no patch of it."""
    return getattr(layer_class, CONV_FORWARD) is getattr(AcceleratedConv, CONV_FORWARD)


class AcceleratedConvTranspose(Accelerated):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        algorithm, beneath = algorithm_of(self), method_beneath(self, "forward")
        arguments = (self, input) if output_size is None else (self, input, output_size)
        if not (algorithm and self.padding_mode == "zeros"):
            return beneath(*arguments)
        if not is_unpatched(beneath):
            return fall_back("conv_transpose", _PATCHED, beneath, *arguments)
        weight, bias, axes = self.weight, self.bias, len(self.kernel_size)
        stride, padding, dilation = self.stride, self.padding, self.dilation
        extra = output_padding_of(self, input, output_size)
        reason = _find_conv_obstacle(input, weight, bias)
        if reason is None:
            try:
                return _convolve_transposed(self, input, weight, bias, per_axis(extra, axes), algorithm)
            except ValueError:
                reason = _REFUSED
        fallback = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)[axes - 1]
        return fall_back(
            "conv_transpose", reason, fallback, input, weight, bias, stride, padding, extra, self.groups, dilation
        )


class AcceleratedPReLU(Accelerated):
    def forward(self: Any, input: Tensor) -> Tensor:
        beneath = method_beneath(self, "forward")
        if not algorithm_of(self):
            return beneath(self, input)
        if not is_unpatched(beneath):
            return fall_back("prelu", _PATCHED, beneath, self, input)
        weight = self.weight
        reason = _find_layer_obstacle(input, weight) or (_REFUSED if weight.ndim > 1 else None)
        if reason is None:
            try:
                (x,) = in_common_type(input)
                return prelu(PreluInputs(x=x, alpha=weight), PreluOptions()).y
            except ValueError:
                reason = _REFUSED
        return fall_back("prelu", reason, functional.prelu, input, weight)
