"""Chooses the operator and the options that stand for a chain, given the arguments that it gets when the graph runs."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import map_arg
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.nn import functional

import convgrad
from convgrad._adapter.fallback import Unsupported
from convgrad._borders import read_padding_mode
from convgrad.torch._backend.chains import Chain, Operands
from convgrad.torch._backend.steps import arguments_of, kind_of
from convgrad.torch._ops.activations import SLOPE
from convgrad.torch._ops.conv import (
    ConvInputs,
    TransposeInputs,
    TransposeOptions,
    conv,
    conv_transpose,
    has_uneven_padding,
    per_axis,
)
from convgrad.torch._ops.norm_steps import NormOptions
from convgrad.torch._ops.normalize import NormalizeInputs, NormalizeOptions, normalize
from convgrad.torch._ops.operator import Operator, Plan, needs_gradient
from convgrad.torch._ops.unit import resnet_unit
from convgrad.torch._ops.unit_records import UnitInputs, UnitOptions
from convgrad.torch._planning.checks import expect_floats, expect_positive_eps, has_channels_last
from convgrad.torch._planning.convolution import AtenOptions, Convolution, read_convolution
from convgrad.torch._planning.thresholds import expect_faster_conv, expect_faster_norm
from convgrad.torch._records import RecordReader
from convgrad.torch._tensors import Ints, dense_strides, sum_type

Steps = dict[str, dict[str, Any]]  # for each step of a chain, its arguments by name
Fused = Callable[[Operands, Sequence[Any]], Tensor]  # takes the values of `Chain.operands` and of `Chain.options`


class ChainPlanner:
    def __init__(self, chain: Chain, algorithm: str) -> None:
        steps = {name: node for name, node in chain._asdict().items() if node is not None}
        self._kinds = {name: str(kind_of(node)) for name, node in steps.items()}
        self._arguments = {name: arguments_of(node) for name, node in steps.items()}
        self._input_nodes, self._algorithm = (*chain.operands(), *chain.options()), algorithm
        self._adds_to_z, self._x_may_change = chain.adds_to_z, chain.x_may_change
        self._label = f" ({', '.join(kind.rstrip('_') for kind in self._kinds.values())})"
        operator = resnet_unit if chain.conv else normalize
        self.name = operator.name + self._label if chain.norm else self._kinds["conv"]  # in a report

    def plan(self, operands: Operands, options: Sequence[Any], is_traced: bool = False) -> Fused:
        """It raises one of PLANNING_ERRORS for a call that stays with PyTorch."""
        if any(isinstance(option, Tensor) for option in options):
            raise Unsupported("an option is a tensor, but no plain number")
        steps = map_arg(self._arguments, dict(zip(self._input_nodes, (*operands, *options), strict=True)).get)
        if "conv" not in steps:
            return self._plan_norm(steps, operands, is_traced)
        convolution = self._read_convolution(steps, operands)
        if "norm" in steps:
            fused = self._plan_unit(steps, convolution, operands, is_traced)
        else:
            fused = self._plan_convolution(convolution, operands, is_traced)
        pads_a_copy = "pad" in steps or has_uneven_padding(convolution.options)
        return functools.partial(_on_a_copy_of_x, fused) if pads_a_copy and self._x_may_change else fused

    # ---- One method for each operator

    def _plan_convolution(self, convolution: Convolution, example: Operands, is_traced: bool) -> Fused:
        if self._kinds["conv"] == "conv":
            plain = _bind(conv, _conv_inputs(example), convolution.options, is_traced)
            return lambda operands, _options: plain(_conv_inputs(operands)).y
        options = TransposeOptions(size=convolution.x_shape[2:], conv=convolution.options)
        transposed = _bind(conv_transpose, _transpose_inputs(example), options, is_traced)
        return lambda operands, _options: transposed(_transpose_inputs(operands)).x

    def _plan_norm(self, steps: Steps, example: Operands, is_traced: bool) -> Fused:
        is_instance_norm = self._kinds["norm"] == "instance_norm"
        read_inputs = _instance_norm_inputs if is_instance_norm else _norm_inputs
        shape = example.x.shape
        channels_last = self._check_images(
            example, shape, dense_strides(shape) if is_instance_norm else example.x.stride()
        )
        norm, groups = self._read_norm(steps, example), self._read_groups(steps["norm"], shape)
        expect_faster_norm(shape, groups, channels_last, fused=len(steps) > 1)
        options = NormalizeOptions(norm, groups=groups, channels_last=channels_last)
        with disable_proxy_modes_tracing():
            inputs = read_inputs(example)
        run = _bind_norm(normalize, inputs, options, is_traced, updates=norm.mode == "train" and not groups)
        return lambda operands, _options: run(read_inputs(operands)).y

    def _plan_unit(self, steps: Steps, convolution: Convolution, example: Operands, is_traced: bool) -> Fused:
        if convolution.options.padding_mode != "zeros":
            raise Unsupported("its padding is not of zeros")
        shape = convolution.y_shape
        channels_last = self._check_images(example, shape, dense_strides(shape, convolution.options.channels_last))
        norm, main = self._read_norm(steps, example), convolution.options._replace(channels_last=channels_last)
        if any(vector is None for vector in example.norm_vectors):
            raise Unsupported("its batch norm lacks parameters or running statistics")
        options = UnitOptions(norm, main=main, shortcut=main)
        run = _bind_norm(resnet_unit, _unit_inputs(example), options, is_traced, updates=norm.mode == "train")

        def fused(operands: Operands, _options: object) -> Tensor:
            conv_bias = operands.conv_bias
            if conv_bias is not None and not is_traced and not math.isfinite(conv_bias.detach().sum()):
                raise Unsupported("its convolution's bias is not finite, and so cannot be folded into the norm")
            if conv_bias is not None and is_traced and norm.mode == "train":
                # A tracer cannot be asked. The batch's mean cancels the bias, but one that is not finite leaves NaN.
                operands = operands._replace(bias=operands.bias + 0 * conv_bias.detach())
            return run(_unit_inputs(operands)).y

        return fused

    # ---- From the steps' arguments to options

    def _read_convolution(self, steps: Steps, operands: Operands) -> Convolution:
        given, x, w = steps["conv"], operands.x, operands.w
        assert w is not None
        axes = w.ndim - 2
        widths = [0] * (2 * axes)  # what is padded before the convolution, in F.pad's order: the last axis first
        if pad := steps.get("pad"):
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
            # It stays out of a traced graph, unless its sizes are symbols, which the tracer has to follow.
            with disable_proxy_modes_tracing() if all(type(length) is int for length in x.shape) else nullcontext():
                padded = functional.pad(x.detach(), widths if mode == "constant" else steps["pad"]["pad"], mode)
        transposed = self._kinds["conv"] == "conv_transpose"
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
        convolution = read_convolution(padded, w, operands.conv_bias, aten_options, self._algorithm)
        if not transposed:
            added = [widths[2 * (axes - 1 - axis) + side] for axis in range(axes) for side in (0, 1)]
            total = tuple(map(sum, zip(convolution.options.padding, added, strict=True)))
            options = convolution.options._replace(padding=total, padding_mode=read_padding_mode(mode))
            convolution = convolution._replace(x_shape=x.shape, options=options)
        expect_faster_conv(convolution)
        return convolution

    def _check_images(self, operands: Operands, shape: Ints, strides: Ints) -> bool:
        """For a norm's result of this shape and these strides. Returns whether its channels are last."""
        z = operands.z
        expect_floats(operands.x, z)
        channels_last = has_channels_last(shape, strides)
        if z is not None and (z.shape != shape or (self._adds_to_z and z.stride() != strides)):
            raise Unsupported("its terms differ in shape or in strides")
        return channels_last

    def _read_norm(self, steps: Steps, operands: Operands) -> NormOptions:
        """It declines all that the kernel would refuse and PyTorch would not: a traced graph cannot fall back later."""
        given, x = steps["norm"], operands.x
        expect_positive_eps(given["eps"])
        types = {vector.dtype for vector in operands.norm_vectors if vector is not None}
        if len(types) > 1 or not types <= {x.dtype, sum_type(x)}:
            raise Unsupported("its parameters have other types")
        is_batch_norm = self._kinds["norm"] == "batch_norm"
        is_updating = is_batch_norm and given["training"]
        if is_updating and operands.running_mean is not None and types != {sum_type(x)}:
            raise Unsupported("its running statistics have 16 bits")
        act, slope = self._read_activation(steps)
        momentum = given["momentum"] if is_updating else 0.0
        if not (0 <= momentum <= 1 and math.isfinite(given["eps"]) and math.isfinite(slope)):
            raise Unsupported("its momentum is not from 0 to 1, or its eps or slope is not finite")
        mode = "frozen" if is_batch_norm and not is_updating else "train"
        return NormOptions(mode, eps=given["eps"], momentum=momentum, act=act, slope=slope, label=self._label)

    def _read_groups(self, given: dict[str, Any], shape: Ints) -> int:
        kind = self._kinds["norm"]
        if kind == "batch_norm":
            return 0
        if kind == "instance_norm" and (given["running_mean"] is not None or not given["use_input_stats"]):
            raise Unsupported("it is an instance norm with running statistics")
        groups: int = given.get("num_groups", shape[1])
        if not 1 <= groups < math.prod(shape[1:]):
            raise Unsupported("its groups have under two values each")
        return groups

    def _read_activation(self, steps: Steps) -> tuple[str | None, float]:
        kind, given = self._kinds.get("act"), steps.get("act", {})
        if kind == "hardtanh" and (given["min_val"], given["max_val"]) != (0, 6):
            raise Unsupported("its hardtanh is not a ReLU6")
        return "relu6" if kind == "hardtanh" else kind, given.get(SLOPE, 0.0)


def _bind(operator: Operator[Any, Any, Any], example: Any, options: Any, is_traced: bool) -> Callable[[Any], Any]:
    """The operator as a function of its inputs."""
    if is_traced:
        return functools.partial(operator.dispatch, options=options)
    # A compiled function may call `backward`, and the compiler would then bring each gradient back to this backend.
    return Plan(operator, example, options, hides_gradient=True).apply


def _bind_norm(
    operator: Operator[Any, Any, Any], example: Any, options: Any, is_traced: bool, *, updates: bool
) -> Callable[[Any], Any]:
    """`_bind`. Unless it `updates` running statistics, a call that autograd does not record saves no state."""
    with_state = _bind(operator, example, options, is_traced)
    if updates:
        return with_state
    without_state = _bind(operator, example, options._replace(norm=options.norm._replace(mode="infer")), is_traced)
    return lambda inputs: (with_state if needs_gradient(inputs) else without_state)(inputs)


def _on_a_copy_of_x(fused: Fused, operands: Operands, options: Sequence[Any]) -> Tensor:
    return fused(operands._replace(x=operands.x.clone()) if torch.is_grad_enabled() else operands, options)


# ---- From a chain's operands to each operator's inputs


def _reader(input_type: Any, **fields: str) -> Callable[[Operands], Any]:
    """Each keyword is a field of the inputs, and its value the operand that goes there."""
    names: list[str | None] = [None] * len(Operands._fields)
    for field, operand in fields.items():
        names[Operands._fields.index(operand)] = field
    return RecordReader(input_type, names)


_AROUND_A_NORM = {name: name for name in ("x", "scale", "bias", "z", "running_mean", "running_var")}

_conv_inputs = _reader(ConvInputs, x="x", w="w", bias="conv_bias")
_transpose_inputs = _reader(TransposeInputs, y="x", w="w", bias="conv_bias")
_norm_inputs = _reader(NormalizeInputs, **_AROUND_A_NORM)
_unit_inputs = _reader(UnitInputs, w="w", conv_bias="conv_bias", **_AROUND_A_NORM)


def _instance_norm_inputs(operands: Operands) -> NormalizeInputs:
    """PyTorch's keeps a copy of its scale, and of an input that is not contiguous."""
    scale = None if operands.scale is None else operands.scale.clone()
    return NormalizeInputs(x=operands.x.contiguous(), scale=scale, bias=operands.bias, z=operands.z)
