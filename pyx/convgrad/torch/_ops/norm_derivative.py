"""What the derivatives of `normalize` and `resnet_unit` share: saving their state, and the gradient's own gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convgrad._activations import C_ACTIVATIONS
from convgrad.torch._ops.activations import activate
from convgrad.torch._ops.norm_steps import NormOptions
from convgrad.torch._ops.operator import Inputs, Operator
from convgrad.torch._ops.schema import Names
from convgrad.torch._records import RecordReader
from convgrad.torch._report import recorded

Biases = dict[str, Tensor | None]


class SavedState:
    """Saves those of an operator's inputs and results whose names the inputs of its gradient have, after their `dy`.

    Eager PyTorch lets a bias or an added `z` change before the backward pass. So they are saved only for an activation
    whose gradient reads them, and then each bias as a copy.
    """

    def __init__(self, input_type: Any, result_type: Any, gradient_input_type: Any) -> None:
        self._input_type, self._gradient_input_type = input_type, gradient_input_type
        self._biases = [name for name in input_type._fields if "bias" in name]
        always = set(gradient_input_type._fields) - {"z", *self._biases}
        names = [name if name in always else None for name in (*input_type._fields, *result_type._fields)]
        self._read = RecordReader(gradient_input_type, names)

    def save(self, ctx: Any, inputs: Any, results: Any) -> None:
        norm = ctx.options.norm
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(inputs if norm.mode == "infer" else self._choose(inputs, results, norm)))
        ctx.biases = {name: getattr(inputs, name) for name in self._biases}  # for their places in the autograd graph

    def restore(self, ctx: Any, dy: Tensor, operator: Operator[Any, Any, Any]) -> tuple[Any, Any]:
        """Returns the inputs of the gradient, and the options of the forward pass."""
        tensors, options = ctx.saved_tensors, ctx.options
        if options.norm.mode == "infer":  # a graph that was traced without gradients is differentiated after all
            inputs, options = self._input_type(*tensors), options._replace(norm=options.norm._replace(mode="frozen"))
            with torch.no_grad():
                tensors = self._choose(inputs, operator.dispatch(inputs, options), options.norm)
        return self._gradient_input_type(dy, *tensors), options

    def _choose(self, inputs: Any, results: Any, norm: NormOptions) -> Any:
        chosen = self._read(inputs + results)
        if C_ACTIVATIONS[norm.act].needs_input:
            biases = {name: getattr(inputs, name) for name in self._biases if name in chosen._fields}
            copies = {name: bias.clone() for name, bias in biases.items() if bias is not None}
            chosen = chosen._replace(z=inputs.z, **copies)
        elif getattr(inputs, "w_z", None) is not None:  # `z` is then a shortcut's input
            chosen = chosen._replace(z=inputs.z)
        return chosen[1:]


def gradients_in_steps(
    name: str,
    saved: Any,
    biases: Biases,
    wanted: Names,
    norm: NormOptions,
    *,
    input_type: type[Inputs],
    before_activation: Callable[[Inputs], Tensor],
    z_gradient: Callable[[Tensor], Tensor],
) -> Inputs:
    """The gradients by operators that autograd can follow, for ``create_graph=True``. A report lists it as `name`.

    `before_activation` computes the forward pass again, from inputs that lack a `z` if it was not saved. `z_gradient`
    is the fused kernel's gradient of an added `z`, given `dy`.
    """

    def differentiate(saved: Any) -> Inputs:
        dy = saved.dy
        if C_ACTIVATIONS[norm.act].saves_mask:  # it is linear in pieces, whose slopes are constants
            with torch.no_grad():
                slopes = z_gradient(torch.ones((), dtype=dy.dtype, device=dy.device).expand(dy.shape))
            dy = torch.where(slopes == 0, 0, dy * slopes)
        nothing: Any = input_type._make([None] * len(input_type._fields))
        gradients = {"z": dy} if "z" in wanted else {}
        with torch.autocast(dy.device.type, enabled=False):
            inputs = _inputs_as_they_were(input_type._fields, saved, biases)
            y = before_activation(nothing._replace(**inputs))
            if C_ACTIVATIONS[norm.act].needs_input:
                y = activate(y, norm.act, norm.slope, inputs.get("alpha"))
            if sources := {name: inputs[name] for name in wanted if name in inputs}:
                found = torch.autograd.grad(y, list(sources.values()), dy, create_graph=True)
                gradients.update(zip(sources, found, strict=True))
        return nothing._replace(**gradients)  # type: ignore[no-any-return]

    return recorded(name + norm.label, "it is itself differentiated", differentiate, (saved,))  # type: ignore[no-any-return]


def _inputs_as_they_were(names: Names, saved: Any, biases: Biases) -> dict[str, Tensor]:
    """Each is a view of its own, so that no input is reached by way of another."""
    inputs = {name: getattr(saved, name, None) for name in names}
    for name, bias in biases.items():
        copy = inputs[name]  # where there is none, no gradient depends on the values
        inputs[name] = bias if bias is None or copy is None else copy.detach() + (bias - bias.detach())
    return {name: tensor.view_as(tensor) for name, tensor in inputs.items() if tensor is not None}


def norm_in_steps(
    x: Tensor, norm: NormOptions, *, scale: Any, bias: Any, mean: Tensor, invstd: Tensor, groups: int = 0
) -> Tensor:
    """With PyTorch's own operators. The saved statistics serve only where they do not depend on `x`."""
    if groups:
        return functional.group_norm(x, groups, scale, bias, norm.eps)
    if norm.mode == "train":
        return functional.batch_norm(x, None, None, scale, bias, True, 0.0, norm.eps)
    per_channel = (-1, *[1] * (x.ndim - 2))
    y = (x - mean.view(per_channel)) * (invstd if scale is None else invstd * scale).view(per_channel)
    return (y if bias is None else y + bias.view(per_channel)).to(x.dtype)
