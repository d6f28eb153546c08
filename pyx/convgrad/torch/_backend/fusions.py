"""Puts one call in the place of a chain, and plans it for the arguments that it gets when the graph runs."""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.nn import functional

import convgrad
from convgrad._borders import read_padding_mode
from convgrad.torch._autograd import is_in_forward_mode
from convgrad.torch._backend.chains import Chain
from convgrad.torch._backend.checkpoints import first_interception
from convgrad.torch._backend.passes import Passes
from convgrad.torch._backend.steps import NORMS, arguments_of, kind_of
from convgrad.torch._enable.norms import expect_positive, has_channels_last
from convgrad.torch._ops.conv import conv_operator, is_lopsided, transpose_operator
from convgrad.torch._ops.operator import PLAIN_TYPES, find_interception, find_odd_tensor
from convgrad.torch._planning.cache import Left, Plans, Run, dense_strides, expect_floats
from convgrad.torch._planning.convolution import Layer, per_axis, read_layer
from convgrad.torch._planning.thresholds import expect_conv_gain, expect_norm_gain
from convgrad.torch._private import overrides_functions, overrides_operators
from convgrad.torch._report import recorded, recorded_with_gradient
from convgrad.torch._tensors import operand_types, sum_type

_TENSORS = 8  # of Chain.inputs

# While a chain runs its own nodes on a subclass, whose ``__torch_function__`` may hand them back: see subclasses.py.
graph_algorithm: ContextVar[str | None] = ContextVar("graph_algorithm", default=None)


def replace_chain(chain: Chain, algorithm: str) -> None:
    """The call stands where the chain's last node did."""
    nodes, inputs = chain.nodes, chain.inputs()
    fusion = Fusion(chain, _unfused(chain, inputs, algorithm), algorithm, chain.oddity)

    def fused(*arguments: Any) -> Any:
        return fusion.run(arguments)

    graph = nodes[-1].graph
    with graph.inserting_after(nodes[-1]):
        call = graph.call_function(fused, tuple(inputs))
    nodes[-1].replace_all_uses_with(call, propagate_meta=True)
    for node in reversed(nodes):
        graph.erase_node(node)


def _unfused(chain: Chain, inputs: Sequence[Node | None], algorithm: str) -> Run:
    """The chain as a function of its inputs, for the calls that it cannot take. A unit's halves get their own try."""
    graph = Graph()
    copies = {}
    for index, node in enumerate(inputs):
        placeholder = graph.placeholder(f"input_{index}")
        if node is not None:
            copies[node], placeholder.meta = placeholder, dict(node.meta)
    for node in chain.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[chain.nodes[-1]])
    if chain.conv and chain.norm:
        for half in Chain(*map_arg(tuple(chain), copies.__getitem__)).halves():
            replace_chain(half, algorithm)
    return GraphModule({}, graph).forward  # type: ignore[no-any-return]


@functools.cache
def lone_step(function: Callable[..., Any], count: int, keywords: tuple[str, ...], algorithm: str) -> Run:
    """A convolution or a norm outside any graph. It takes so many arguments, and then the values of the keywords."""
    graph = Graph()
    given = [graph.placeholder(f"argument_{place}") for place in range(count + len(keywords))]
    node = graph.call_function(function, tuple(given[:count]), dict(zip(keywords, given[count:], strict=True)))
    graph.output(node)
    chain = Chain(norm=node) if kind_of(node) in NORMS else Chain(conv=node)
    places = [None if each is None else given.index(each) for each in chain.inputs()]
    fusion = Fusion(chain, _unfused(chain, chain.inputs(), algorithm), algorithm, None)
    return lambda *values: fusion.run([None if place is None else values[place] for place in places])


def _as_plain(tensor: Tensor | None) -> Any:
    """A subclass that would see nothing of a call, as while its own ``__torch_function__`` runs, is as good as none."""
    if tensor is None or type(tensor) in PLAIN_TYPES or not isinstance(tensor, Tensor):
        return tensor
    return tensor if overrides_functions(tensor) or overrides_operators(type(tensor)) else tensor.as_subclass(Tensor)


def _as_number(option: Any) -> Any:
    """The compiler makes tensors of NumPy's numbers, and a plan holds for any values of a tensor."""
    if isinstance(option, (tuple, list)):
        return type(option)(map(_as_number, option))
    return option.item() if isinstance(option, Tensor) and option.numel() == 1 and not option.requires_grad else option


class Fusion:
    """Stands for one chain. It takes the values of `Chain.inputs`, and so does `unfused`."""

    def __init__(self, chain: Chain, unfused: Run, algorithm: str, refusal: str | None) -> None:
        steps = {name: node for name, node in chain._asdict().items() if node is not None}
        self._kinds = {name: str(kind_of(node)) for name, node in steps.items()}
        self._arguments = {name: arguments_of(node) for name, node in steps.items()}
        self._inputs, self._unfused, self._algorithm, self._refusal = chain.inputs(), unfused, algorithm, refusal
        self._adds_to_z, self._x_may_change = chain.adds_to_z, chain.x_may_change
        self._fused = f" ({', '.join(kind.rstrip('_') for kind in self._kinds.values())})"
        # What is left to PyTorch is listed with its gradient. A unit's halves list their own.
        leave = recorded if chain.conv and chain.norm else recorded_with_gradient
        if chain.norm is None:
            self._plans = Plans(self._kinds["conv"], self._plan, reports_itself=True, leave=leave)
        else:
            self._plans = Plans(("resnet_unit" if chain.conv else "normalize") + self._fused, self._plan, leave=leave)

    def run(self, arguments: Sequence[Any]) -> Any:
        operands, options = [_as_plain(each) for each in arguments[:_TENSORS]], arguments[_TENSORS:]
        if reason := self._refusal or self._find_obstacle(operands):
            token = graph_algorithm.set(self._algorithm)
            try:
                return self._plans.leave(self._plans.operator, reason, self._unfused, arguments)
            finally:
                graph_algorithm.reset(token)
        if operands[1] is not None and torch.is_autocast_enabled("cpu"):
            operands[:3] = [each if each is None else each.to(*operand_types(each)) for each in operands[:3]]
        return self._plans.run(self._unfused, (*operands, *map(_as_number, options)))

    @staticmethod
    def _find_obstacle(operands: Sequence[Any]) -> str | None:
        interception = first_interception.get()
        if interception is None:
            interception = find_interception()
        if any(vector is not None and vector.requires_grad for vector in operands[-2:]):
            return "its running statistics want gradients"
        return (
            interception
            or find_odd_tensor(operands)
            or ("it is under forward-mode AD" if is_in_forward_mode() else None)
        )

    def _plan(self, *arguments: Any) -> Run:
        steps = map_arg(self._arguments, dict(zip(self._inputs, arguments, strict=True)).get)
        x, w, offset, scale, bias, z, *running = arguments[:_TENSORS]
        if any(isinstance(option, Tensor) for option in arguments[_TENSORS:]):
            raise Left("an option is a tensor, but no plain number")
        layer = None if w is None else self._read_layer(steps, x, w, offset)
        run = self._plan_steps(steps, layer, x, scale, bias, z, running)
        pads_a_copy = layer is not None and ("pad" in steps or is_lopsided(layer.options))
        if not (pads_a_copy and self._x_may_change):
            return run
        return lambda x, *rest: run(x.clone() if torch.is_grad_enabled() else x, *rest)

    def _plan_steps(
        self, steps: dict[str, Any], layer: Layer | None, x: Tensor, scale: Any, bias: Any, z: Any, running: list[Any]
    ) -> Run:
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
        if layer is None:
            expect_norm_gain(shape, options["groups"], last, fused=len(steps) > 1)
        elif any(vector is None for vector in (scale, bias, *running)):
            raise Left("its batch norm lacks parameters or running statistics")
        passes = Passes(self._fused, shape, x.dtype, last, layer, **options, **self._read_activation(steps))
        return passes.apply_as_instance_norm if is_instance_norm else passes.apply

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
        if conv.get("transposed", transposed) != transposed:
            raise Left("it is transposed by an option that varies")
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
        expect_positive(norm["eps"])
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
