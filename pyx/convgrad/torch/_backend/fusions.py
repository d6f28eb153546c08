"""Plans a chain for the arguments that it gets when the graph runs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.nn import functional

import convgrad
from convgrad._borders import read_padding_mode
from convgrad.torch._aten_norm import has_channels_last
from convgrad.torch._autograd import is_in_forward_mode
from convgrad.torch._backend.chains import Chain
from convgrad.torch._backend.passes import Passes
from convgrad.torch._backend.steps import arguments_of, kind_of
from convgrad.torch._conv import conv_operator, transpose_operator
from convgrad.torch._gains import expect_conv_gain, expect_norm_gain
from convgrad.torch._operator import is_intercepted
from convgrad.torch._plans import Left, Plans, Run, dense_strides, expect_floats
from convgrad.torch._report import recorded
from convgrad.torch._stock_conv import Layer, per_axis, read_layer
from convgrad.torch._tensors import operand_types, sum_type

_TENSORS = 8  # of Chain.inputs


class Fusion:
    """Stands for one chain. It takes the values of `Chain.inputs`, and so does `unfused`."""

    def __init__(self, chain: Chain, inputs: Sequence[Node | None], unfused: Run, algorithm: str) -> None:
        steps = {name: node for name, node in chain._asdict().items() if node is not None}
        self._kinds = {name: str(kind_of(node)) for name, node in steps.items()}
        self._arguments = {name: arguments_of(node) for name, node in steps.items()}
        self._inputs, self._unfused, self._algorithm, self._adds_to_z = inputs, unfused, algorithm, chain.adds_to_z
        self._needs_own_x = chain.needs_own_x
        self._fused = f" ({', '.join(kind.rstrip('_') for kind in self._kinds.values())})"
        if chain.norm is None:
            self._plans = Plans(self._kinds["conv"], self._plan, reports_itself=True)
        else:
            self._plans = Plans(("resnet_unit" if chain.conv else "normalize") + self._fused, self._plan)

    def run(self, arguments: Sequence[Any]) -> Any:
        if is_intercepted(arguments[:1]) or is_in_forward_mode():
            return recorded(self._plans.operator, "a transform or a mode needs PyTorch's own", self._unfused, arguments)
        if arguments[1] is not None and torch.is_autocast_enabled("cpu"):
            cast = [each if each is None else each.to(*operand_types(each)) for each in arguments[:3]]
            arguments = *cast, *arguments[3:]
        if self._needs_own_x and torch.is_grad_enabled():
            arguments = arguments[0].clone(), *arguments[1:]
        return self._plans.run(self._unfused, arguments)

    def _plan(self, *arguments: Any) -> Run:
        steps = map_arg(self._arguments, dict(zip(self._inputs, arguments, strict=True)).get)
        x, w, offset, scale, bias, z, *running = arguments[:_TENSORS]
        layer = None if w is None else self._read_layer(steps, x, w, offset)
        if "norm" not in steps:
            assert layer is not None
            return self._plan_convolution(layer)
        if layer is not None and layer.options.padding_mode != "zeros":
            raise Left("its padding is not of zeros")
        expect_floats(x, z)
        is_instance_norm = self._kinds["norm"] == "instance_norm"  # which makes its input contiguous
        shape, strides = x.shape, dense_strides(x.shape) if is_instance_norm else x.stride()
        if layer is not None:
            shape, strides = layer.y, dense_strides(layer.y, layer.options.channels_last)
        last, options = has_channels_last(shape, strides), self._read_norm(steps["norm"], shape)
        if z is not None and (z.shape != shape or (self._adds_to_z and z.stride() != strides)):
            raise Left("its terms differ in shape or in strides")
        types = {vector.dtype for vector in (scale, bias, *running) if vector is not None}
        if len(types) > 1 or not types <= {x.dtype, sum_type(x)}:
            raise Left("its parameters have other types")
        if any(vector is not None and vector.requires_grad for vector in running):
            raise Left("its running statistics want gradients")
        if layer is None:
            expect_norm_gain(shape, options["groups"], last, fused=len(steps) > 1)
        elif any(vector is None for vector in (scale, bias, *running)):
            raise Left("its batch norm lacks parameters or running statistics")
        passes = Passes(self._fused, shape, x.dtype, last, layer, **options, **self._read_activation(steps))
        return (lambda x, *rest: passes.apply(x.contiguous(), *rest)) if is_instance_norm else passes.apply

    def _read_layer(self, steps: dict[str, Any], x: Tensor, w: Tensor, bias: Tensor | None) -> Layer:
        conv, axes, shape = steps["conv"], w.ndim - 2, x.shape
        stride, dilation = per_axis(conv["stride"], axes), per_axis(conv["dilation"], axes)
        zeros = [0] * (2 * axes)  # in F.pad's order, the last axis first
        if pad := steps.get("pad"):
            if pad["value"] not in (None, 0) or len(pad["pad"]) > 2 * axes or min(pad["pad"], default=0) < 0:
                raise Left("its padding is not of zeros around the spatial axes")
            zeros[: len(pad["pad"])] = pad["pad"]
        padding = conv["padding"]
        if isinstance(padding, str):  # PyTorch pads the odd cells of "same" with a copy
            sides = convgrad.Window(w.shape[2:], padding=padding, dilation=dilation).padding(shape[2:])
            padding = [before for before, _ in sides]
            for axis, (before, after) in enumerate(reversed(sides)):
                zeros[2 * axis + 1] += after - before
        mode = pad["mode"] if pad else "constant"
        if pad or any(zeros):  # the copy's strides decide the result's
            x = functional.pad(x.detach(), zeros if mode == "constant" else steps["pad"]["pad"], mode)
        transposed, extra = self._kinds["conv"] == "conv_transpose", conv.get("output_padding", 0)
        layer = read_layer(x, w, bias, stride, padding, dilation, transposed, extra, conv["groups"], self._algorithm)
        if not transposed:
            added = [zeros[2 * (axes - 1 - axis) + side] for axis in range(axes) for side in (0, 1)]
            options = layer.options._replace(padding=tuple(map(sum, zip(layer.options.padding, added, strict=True))))
            layer = layer._replace(x=shape, options=options._replace(padding_mode=read_padding_mode(mode)))
        expect_conv_gain(layer)
        return layer

    def _plan_convolution(self, layer: Layer) -> Run:
        if self._kinds["conv"] == "conv":
            return lambda x, w, bias, *_rest: conv_operator(x, w, bias, *layer.options)
        return lambda y, w, bias, *_rest: transpose_operator(y, w, bias, layer.x[2:], *layer.options)

    def _read_norm(self, norm: dict[str, Any], shape: Sequence[int]) -> dict[str, Any]:
        kind = self._kinds["norm"]
        if not norm["eps"] > 0:
            raise Left("its eps is not positive")
        if kind == "batch_norm":
            momentum = norm["momentum"] if norm["training"] else 0.0
            return {"groups": 0, "uses_batch": bool(norm["training"]), "momentum": momentum, "eps": norm["eps"]}
        if kind == "instance_norm" and (norm["running_mean"] is not None or not norm["use_input_stats"]):
            raise Left("it is an instance norm with running statistics")
        groups = norm.get("num_groups", shape[1])
        if not 1 <= groups < math.prod(shape[1:]):
            raise Left("its groups have under two values each")
        return {"groups": groups, "uses_batch": True, "momentum": 0.0, "eps": norm["eps"]}

    def _read_activation(self, steps: dict[str, Any]) -> dict[str, Any]:
        kind, arguments = self._kinds.get("act"), steps.get("act", {})
        if kind == "hardtanh" and (arguments["min_val"], arguments["max_val"]) != (0, 6):
            raise Left("its hardtanh is not a ReLU6")
        return {"act": "relu6" if kind == "hardtanh" else kind, "slope": arguments.get("negative_slope", 0.0)}
