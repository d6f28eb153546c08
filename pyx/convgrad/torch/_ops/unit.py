"""The fused unit and its gradients as two operators. Neither changes an argument.

The first returns ``y`` and three tensors for the second, of which "infer" gives none:

- ``conv``: each branch's convolution, with its axes in memory order. The mask follows that order, which is thus in
  the shape, where a saved-tensor hook cannot lose it.
- ``statistics``: for each branch, the mean and invstd that were used, then in "train" the batch's mean and unbiased
  variance.
- ``mask``: None without a ReLU.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import convgrad
from convgrad.torch._autograd import Gradients, asked_for, gradient_arguments
from convgrad.torch._ops.conv import (
    OPTIONS,
    Ints,
    Options,
    count_flops,
    count_gradient_flops,
    new_output,
    new_real_output,
)
from convgrad.torch._ops.operator import Operator
from convgrad.torch._tensors import lend, new_image, sum_type, where_torch_runs

BATCH_STATISTICS = slice(2, 4)

Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

_NAMES = ("x", "w", "scale", "bias", "z", "w_z", "scale_z", "bias_z")
_TENSORS = len(_NAMES) + 4  # the running statistics come after those
_SETTINGS = f"str mode, float eps, str? act, {OPTIONS}, {OPTIONS.replace(',', '_z,')}_z"


class _Settings(NamedTuple):
    """The last arguments of both operators."""

    mode: str
    eps: float
    act: str | None
    main: Options
    shortcut: Options  # unused without one

    @classmethod
    def read(cls, rest: Sequence[Any]) -> "_Settings":
        end = 3 + len(Options._fields) - 1  # it has no padding mode
        return cls(rest[0], rest[1], rest[2], Options(*rest[3:end]), Options(*rest[end:]))

    def keywords(self, w_z: Tensor | None, bn_z: convgrad.BatchNorm | None) -> dict[str, Any]:
        keywords = self.main.keywords() | {"mode": self.mode, "act": self.act}
        del keywords["padding_mode"]
        if bn_z is not None:
            geometry = self.shortcut.keywords()
            del geometry["algorithm"], geometry["padding_mode"]
            keywords["shortcut"] = convgrad.Shortcut(lend(w_z), bn_z, **geometry)
        return keywords


def _with_state(y: Tensor, w_z: Tensor | None, settings: _Settings) -> Results:
    if settings.mode == "infer":
        return y, None, None, None
    branches, (batch, channels, *size) = 1 if w_z is None else 2, y.shape
    in_memory = (batch, *size, channels) if settings.main.channels_last else y.shape
    return (
        y,
        y.new_empty((branches, *in_memory)),
        y.new_zeros((branches, 4, channels), dtype=sum_type(y)),
        None if settings.act is None else y.new_empty((y.numel() + 7) // 8, dtype=torch.uint8),
    )


def _lend_state(conv: Tensor, statistics: Any, mask: Tensor | None, settings: _Settings) -> dict[str, Any]:
    """`statistics` is lent already."""
    images = lend(conv.movedim(-1, 2) if settings.main.channels_last else conv)
    state = {} if mask is None else {"mask": lend(mask)}
    for index, end in enumerate(("", "_z")[: len(images)]):
        state |= {f"conv{end}": images[index], f"mean{end}": statistics[index, 0], f"invstd{end}": statistics[index, 1]}
    return state


def _new_results(*arguments: Any) -> Results:
    x, w, _, _, _, w_z = arguments[:6]
    settings = _Settings.read(arguments[_TENSORS:])
    return _with_state(new_output(x, w, None, *settings.main), w_z, settings)


def _run_unit(*arguments: Any) -> Results:
    x, w, scale, bias, z, w_z, scale_z, bias_z, *given = arguments[:_TENSORS]
    settings = _Settings.read(arguments[_TENSORS:])
    y, conv, statistics, mask = results = _with_state(new_real_output(x, w, settings.main), w_z, settings)
    rows = lend(statistics)
    state = None if conv is None else _lend_state(conv, rows, mask, settings)
    if settings.mode == "train":  # at momentum 0, the running statistics become the batch's
        running = [rows[index, row] for index in range(len(rows)) for row in range(4)[BATCH_STATISTICS]]
    else:
        running = [lend(tensor) for tensor in given]
    bn = convgrad.BatchNorm(lend(scale), lend(bias), *running[:2])
    bn_z = None if w_z is None else convgrad.BatchNorm(lend(scale_z), lend(bias_z), *running[2:])
    keywords = settings.keywords(w_z, bn_z)
    keywords.update(momentum=0.0, eps=settings.eps, state=state)
    with where_torch_runs(x):
        convgrad.resnet_unit(lend(x), lend(w), bn, z=lend(z), out=lend(y), **keywords)
    return results


def _new_gradients(*arguments: Any) -> Gradients:
    x, w, _, z, w_z, _, _, _, _, dy, wanted, *rest = arguments
    settings = _Settings.read(rest)
    gradients: list[Tensor | None] = []
    for image, filters, options, wants in (x, w, settings.main, wanted[:4]), (z, w_z, settings.shortcut, wanted[4:]):
        gradients += [
            new_image(dy, (dy if image is None else image).shape, options.channels_last) if wants[0] else None,
            torch.empty_like(filters) if wants[1] else None,
            *[dy.new_empty(dy.shape[1], dtype=sum_type(dy)) if want else None for want in wants[2:]],
        ]
    return tuple(gradients)


def _run_grad(*arguments: Any) -> Gradients:
    x, w, scale, z, w_z, scale_z, conv, statistics, mask, dy, _, *rest = arguments
    settings, gradients = _Settings.read(rest), _new_gradients(*arguments)
    state = _lend_state(conv.contiguous(), lend(statistics), None if mask is None else mask.contiguous(), settings)
    bn = convgrad.BatchNorm(lend(scale), None, None, None)
    bn_z = None if w_z is None else convgrad.BatchNorm(lend(scale_z), None, None, None)
    residual = dy.shape if z is None else lend(z)  # `wanted` says whether one was added
    with where_torch_runs(dy):
        saved = convgrad.resnet_unit_saved(lend(x), lend(w), bn, state, z=residual, **settings.keywords(w_z, bn_z))
        convgrad.resnet_unit_grad(saved, lend(dy), **gradient_arguments(_NAMES, gradients))
    return gradients


def _read_again(tensors: Sequence[Any]) -> Sequence[Any]:
    """Not the biases, nor a `z` that is only added: those may change before the backward pass."""
    x, w, scale, _, z, w_z, scale_z = tensors[:7]
    return x, w, scale, None if w_z is None else z, w_z, scale_z


def _keep(ctx: Any, inputs: Sequence[Any], output: Results) -> None:
    state, ctx.settings = output[1:], inputs[_TENSORS:]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[tensor for tensor in state if tensor is not None])
    ctx.save_for_backward(*(inputs[:_TENSORS] if ctx.settings[0] == "infer" else (*_read_again(inputs), *state)))


def _unit_backward(ctx: Any, dy: Tensor | None, *_state: None) -> Gradients:
    if torch.is_grad_enabled():
        _refuse_derivative()
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    tensors, settings = ctx.saved_tensors, ctx.settings
    if settings[0] == "infer":  # a graph that was traced without gradients is differentiated after all
        settings = "frozen", *settings[1:]
        tensors = *_read_again(tensors), *unit_operator(*tensors, *settings)[1:]
    gradients = unit_grad_operator(*tensors, dy, asked_for(ctx, len(_NAMES)), *settings)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(_NAMES))


def _refuse_derivative(*_arguments: object) -> Gradients:
    raise NotImplementedError("ResnetUnit has no double backward; use accelerate on the separate layers")


def _count_unit(*arguments: Any, out_shape: Sequence[Ints]) -> int:
    return sum(count_flops(w, out_shape[0]) for w in (arguments[1], arguments[5]) if w is not None)


def _count_grad(*arguments: Any, out_shape: object) -> int:
    _, w, _, _, w_z, _, _, _, _, dy, wanted, *rest = arguments
    settings = _Settings.read(rest)
    shortcut = 0 if w_z is None else count_gradient_flops(w_z, dy, wanted[4:], settings.shortcut.groups)
    return count_gradient_flops(w, dy, wanted, settings.main.groups) + shortcut


unit_operator = Operator(
    "resnet_unit(Tensor x, Tensor w, Tensor scale, Tensor bias, Tensor? z, Tensor? w_z, Tensor? scale_z, "
    f"Tensor? bias_z, Tensor? mean, Tensor? var, Tensor? mean_z, Tensor? var_z, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _run_unit,
    _new_results,
    _keep,
    _unit_backward,
    _count_unit,
)
unit_grad_operator = Operator(
    "resnet_unit_grad(Tensor x, Tensor w, Tensor scale, Tensor? z, Tensor? w_z, Tensor? scale_z, Tensor conv, "
    f"Tensor statistics, Tensor? mask, Tensor dy, bool[8] wanted, {_SETTINGS}) "
    f"-> ({', '.join(['Tensor'] * len(_NAMES))})",
    _run_grad,
    _new_gradients,
    lambda ctx, inputs, output: None,
    _refuse_derivative,
    _count_grad,
)
