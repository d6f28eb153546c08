"""Chooses the operator that stands for a chain, given the arguments that it gets when the graph runs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import map_arg
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from convgrad._adapter.fallback import Unsupported
from convgrad.torch._backend.chains import Chain, Operands
from convgrad.torch._backend.memory_order import is_free, with_dense_strides
from convgrad.torch._backend.options import (
    Step,
    Steps,
    outside_any_trace,
    read_activation,
    read_groups,
    read_norm,
    read_padded_convolution,
)
from convgrad.torch._backend.residuals import Savings
from convgrad.torch._backend.steps import arguments_of, kind_of
from convgrad.torch._ops.conv import (
    ConvInputs,
    TransposeInputs,
    TransposeOptions,
    conv,
    conv_transpose,
    has_uneven_padding,
)
from convgrad.torch._ops.normalize import NormalizeInputs, NormalizeOptions, normalize
from convgrad.torch._ops.operator import Operator, Plan, needs_gradient
from convgrad.torch._ops.prelu import PreluInputs, PreluOptions, prelu
from convgrad.torch._ops.unit import resnet_unit
from convgrad.torch._ops.unit_records import UnitInputs, UnitOptions
from convgrad.torch._planning.checks import expect_floats, has_channels_last
from convgrad.torch._planning.convolution import Convolution
from convgrad.torch._planning.thresholds import expect_faster_norm, expect_faster_prelu, is_faster_with_channels_last
from convgrad.torch._records import RecordReader
from convgrad.torch._tensors import Ints, dense_strides, is_channels_last, sum_type

# Takes the values of `Chain.operands` and of `Chain.options`. It returns the result, and for a second use also x again.
Fused = Callable[[Operands, Sequence[Any]], Any]
Bound = Callable[[Any], Any]  # the same, as a function of an operator's inputs

_NO_GRADIENT = "its activation's gradient does not follow from its result"


class ChainPlanner:
    def __init__(self, chain: Chain, algorithm: str, savings: Savings) -> None:
        nodes = {name: node for name, node in chain._asdict().items() if node is not None}
        self._steps = {name: Step(str(kind_of(node)), arguments_of(node)) for name, node in nodes.items()}
        self._input_nodes, self._algorithm, self._savings = (*chain.operands(), *chain.options()), algorithm, savings
        self._adds_to_z, self._is_for_inference = chain.adds_to_z, chain.is_for_inference
        self._x_may_change, self._z_may_change = chain.x_may_change, chain.z_may_change
        self._free_operands = [name for name, node in chain.operands()._asdict().items() if is_free(node)]
        self._is_result_free = is_free(chain.result)
        kinds = [step.kind.rstrip("_") for step in self._steps.values()]
        self._label = f" ({', '.join(kinds)})" if chain.norm or chain.has_halves else ""
        if chain.norm:
            self.name = (resnet_unit if chain.conv else normalize).name + self._label  # in a report
        else:
            self.name = self._steps["conv" if chain.conv else "act"].kind + self._label

    def plan(self, operands: Operands, options: Sequence[Any], is_traced: bool = False) -> Fused:
        """It raises one of PLANNING_ERRORS for a call that stays with PyTorch."""
        if any(isinstance(option, Tensor) for option in options):
            raise Unsupported("an option is a tensor, but no plain number")
        values = dict(zip(self._input_nodes, (*operands, *options), strict=True))
        steps = {name: Step(kind, map_arg(arguments, values.get)) for name, (kind, arguments) in self._steps.items()}
        expect_floats(operands.x, operands.z)
        copied = ["z"] if self._z_may_change else []
        if "conv" in steps:
            convolution = self._read_convolution(steps, operands)
            plan = self._plan_unit if "norm" in steps else self._plan_convolution
            fused = plan(steps, convolution, operands, is_traced)
            pads_a_copy = "pad" in steps or has_uneven_padding(convolution.options)
            copied += ["x"] if pads_a_copy and self._x_may_change else []
        else:
            fused = (self._plan_norm if "norm" in steps else self._plan_prelu)(steps, operands, is_traced)
        return functools.partial(_on_copies, copied, fused) if copied else fused

    # ---- One method for each operator

    def _plan_convolution(self, steps: Steps, convolution: Convolution, example: Operands, is_traced: bool) -> Fused:
        act, slope = read_activation(steps, example)
        is_for_inference = self._is_for_inference or slope < 0
        if is_for_inference and is_traced:  # the traced graph might be differentiated
            raise Unsupported(_NO_GRADIENT)
        options = convolution.options._replace(act=act, slope=slope, label=self._label)
        if steps["conv"].kind == "conv":
            read_inputs = _completed(_conv_inputs, steps, example, convolution.y_shape[1])
            run = _bind(conv, read_inputs(example), options, is_traced, self._savings)
        else:
            read_inputs = _completed(_transpose_inputs, steps, example, convolution.x_shape[1])
            transposed = TransposeOptions(size=convolution.x_shape[2:], conv=options)
            run = _bind(conv_transpose, read_inputs(example), transposed, is_traced, self._savings)

        def fused(operands: Operands, _options: object) -> Any:
            if is_for_inference and needs_gradient(operands):
                raise Unsupported(_NO_GRADIENT)
            return run(read_inputs(operands))

        return fused

    def _plan_unit(self, steps: Steps, convolution: Convolution, example: Operands, is_traced: bool) -> Fused:
        if convolution.options.padding_mode != "zeros":
            raise Unsupported("its padding is not of zeros")
        norm, main = read_norm(steps, example, self._label), convolution.options
        read_inputs = _completed(_unit_inputs, steps, example, convolution.y_shape[1])
        inputs = read_inputs(example)
        if any(vector is None for vector in (inputs.scale, inputs.bias, inputs.running_mean, inputs.running_var)):
            raise Unsupported("its batch norm lacks parameters or running statistics")
        options = UnitOptions(norm, main=main, shortcut=main)
        run = _bind_norm(resnet_unit, inputs, options, is_traced, self._savings, updates=norm.mode == "train")

        def fused(operands: Operands, _options: object) -> Any:
            conv_bias = operands.conv_bias
            if conv_bias is not None and not is_traced and not math.isfinite(conv_bias.detach().sum()):
                raise Unsupported("its convolution's bias is not finite, and so cannot be folded into the norm")
            if conv_bias is not None and is_traced and norm.mode == "train":
                # A tracer cannot be asked. The batch's mean cancels the bias, but one that is not finite leaves NaN.
                operands = operands._replace(bias=operands.bias + 0 * conv_bias.detach())
            return run(read_inputs(operands))

        return fused

    def _plan_norm(self, steps: Steps, example: Operands, is_traced: bool) -> Fused:
        shape, read_inputs = example.x.shape, _norm_inputs
        is_instance_norm = steps["norm"].kind == "instance_norm"
        if self._is_result_free:
            channels_last = is_channels_last(example.x)
            self._expect_same_terms(example, shape, strides=None)
        else:
            strides = dense_strides(shape) if is_instance_norm else example.x.stride()
            channels_last = has_channels_last(shape, strides)
            self._expect_same_terms(example, shape, strides)
        norm, groups = read_norm(steps, example, self._label), read_groups(steps["norm"], shape)
        expect_faster_norm(shape, groups, channels_last, fused=len(steps) > 1)
        if is_instance_norm:
            read_inputs = functools.partial(_instance_norm_inputs, keeps_order=self._is_result_free)
        read_inputs = _completed(read_inputs, steps, example, shape[1])
        options = NormalizeOptions(norm, groups=groups, channels_last=channels_last)
        with disable_proxy_modes_tracing():
            inputs = read_inputs(example)
        run = _bind_norm(
            normalize, inputs, options, is_traced, self._savings, updates=norm.mode == "train" and not groups
        )
        return lambda operands, _options: run(read_inputs(operands))

    def _plan_prelu(self, steps: Steps, example: Operands, is_traced: bool) -> Fused:
        read_activation(steps, example)
        if not self._is_result_free:
            has_channels_last(example.x.shape, example.x.stride())  # PyTorch's result then has the same strides
        expect_faster_prelu(example.x.shape)
        run = _bind(prelu, _prelu_inputs(example), PreluOptions(), is_traced, self._savings)
        return lambda operands, _options: run(_prelu_inputs(operands))

    # ---- Memory orders

    def _read_convolution(self, steps: Steps, example: Operands) -> Convolution:
        """A visible image has eager PyTorch's order. The gradient of a free one has that image's."""
        with outside_any_trace(example.x):
            dense = {name: with_dense_strides(getattr(example, name).detach()) for name in self._free_operands}
        eager = example._replace(**dense)
        convolution = read_padded_convolution(steps, eager, self._algorithm)
        is_transposed = steps["conv"].kind == "conv_transpose"
        shape = convolution.x_shape if is_transposed else convolution.y_shape
        is_input_last = is_result_last = convolution.options.y_channels_last
        strides = dense_strides(shape, is_result_last)
        if "norm" in steps:
            is_input_last = is_result_last = has_channels_last(shape, strides)
        self._expect_same_terms(eager, shape, strides)
        if "x" in self._free_operands:
            is_input_last = is_channels_last(example.x)
        if self._is_result_free:
            is_result_last = is_faster_with_channels_last(shape)
        x_last, y_last = (is_result_last, is_input_last) if is_transposed else (is_input_last, is_result_last)
        return convolution._replace(
            options=convolution.options._replace(x_channels_last=x_last, y_channels_last=y_last)
        )

    def _expect_same_terms(self, example: Operands, shape: Ints, strides: Ints | None) -> None:
        """That z suits a result of this shape, and of these strides if they can be seen."""
        z = example.z
        if z is not None and (z.shape != shape or (self._adds_to_z and strides not in (None, z.stride()))):
            raise Unsupported("its terms differ in shape or in strides")


def _bind(operator: Operator[Any, Any, Any], example: Any, options: Any, is_traced: bool, savings: Savings) -> Bound:
    if is_traced:
        return lambda inputs: operator.dispatch(inputs, options)[0]
    # A compiled function may call `backward`, and the compiler would then bring each gradient back to this backend.
    plan = Plan(operator, example, options, hides_gradient=True)
    if savings.second_use:
        return plan.apply_and_fork
    overwrites_z = savings.overwrites_z and example.z.stride() == operator.new_results(example, options)[0].stride()

    def run(inputs: Any) -> Tensor:
        if torch.is_grad_enabled():
            return plan.apply(inputs)[0]
        return plan.run_into(inputs, inputs.z) if overwrites_z else plan.run_listed(inputs)[0]

    return run


def _bind_norm(
    operator: Operator[Any, Any, Any], example: Any, options: Any, is_traced: bool, savings: Savings, *, updates: bool
) -> Bound:
    """`_bind`. Unless it `updates` running statistics, a call that autograd does not record saves no state."""
    with_state = _bind(operator, example, options, is_traced, savings._replace(overwrites_z=False))
    if updates:
        return with_state
    options = options._replace(norm=options.norm._replace(mode="infer"))
    without_state = _bind(operator, example, options, is_traced, savings._replace(second_use=None))
    return lambda inputs: (with_state if needs_gradient(inputs) else without_state)(inputs)


def _on_copies(names: Sequence[str], fused: Fused, operands: Operands, options: Sequence[Any]) -> Any:
    """Of the operands that the backward pass reads, and that eager PyTorch would leave free to change."""
    if needs_gradient(operands):
        operands = operands._replace(**{name: getattr(operands, name).clone() for name in names})
    return fused(operands, options)


# ---- From a chain's operands to each operator's inputs

ReadInputs = Callable[[Operands], Any]


def _reader(input_type: Any, **fields: str) -> ReadInputs:
    """Each keyword is a field of the inputs, and its value the operand that goes there."""
    names: list[str | None] = [None] * len(Operands._fields)
    for field, operand in fields.items():
        names[Operands._fields.index(operand)] = field
    return RecordReader(input_type, names)


_AROUND_A_NORM = {name: name for name in ("x", "scale", "bias", "z", "running_mean", "running_var", "alpha")}

_conv_inputs = _reader(ConvInputs, x="x", w="w", bias="conv_bias", z="z", alpha="alpha")
_transpose_inputs = _reader(TransposeInputs, y="x", w="w", bias="conv_bias", z="z", alpha="alpha")
_norm_inputs = _reader(NormalizeInputs, **_AROUND_A_NORM)
_unit_inputs = _reader(UnitInputs, w="w", conv_bias="conv_bias", **_AROUND_A_NORM)
_prelu_inputs = _reader(PreluInputs, x="x", alpha="alpha")


def _instance_norm_inputs(operands: Operands, keeps_order: bool) -> Any:
    """PyTorch's keeps a copy of its scale, and of an input that is not contiguous."""
    scale = None if operands.scale is None else operands.scale.clone()
    return _norm_inputs(operands._replace(x=operands.x if keeps_order else operands.x.contiguous(), scale=scale))


def _completed(read_inputs: ReadInputs, steps: Steps, example: Operands, channels: int) -> ReadInputs:
    """Also gives each channel a slope of its own, and a scale and shift the statistics of a batch norm."""
    statistics = {}
    if "norm" in steps and steps["norm"].kind == "scale_shift":
        zeros = torch.zeros(channels, dtype=sum_type(example.x), device=example.x.device)
        statistics = {"running_mean": zeros, "running_var": zeros + 1} | (
            {"bias": zeros} if example.bias is None else {}
        )
    shares_slope = example.alpha is not None and example.alpha.shape != (channels,)

    def read_completed(operands: Operands) -> Any:
        alpha = operands.alpha.expand(channels) if shares_slope else operands.alpha
        return read_inputs(operands._replace(alpha=alpha, **statistics))

    return read_completed if statistics or shares_slope else read_inputs
