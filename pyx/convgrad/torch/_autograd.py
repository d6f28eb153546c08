"""What the operators need to know of autograd's state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convgrad.torch._tensors import lend

Gradients = tuple[Tensor | None, ...]


def has_tangent(*values: object) -> bool:
    return any(isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values)


def is_in_forward_mode() -> bool:
    """Quicker than asking each tensor for its tangent."""
    return bool(forward_ad._current_level >= 0)


def refuse_tangents(*values: object) -> None:
    """Left alone, PyTorch would drop them at a custom operator without a word."""
    if has_tangent(*values):
        raise NotImplementedError("an operand has a forward-mode tangent; convgrad differentiates in reverse mode only")


def asked_for(ctx: Any, count: int) -> list[bool]:
    """Which of the first inputs this backward pass wants gradients of. Those inputs are tensors or None.

    ``needs_input_grad`` says only which could be wanted: ``autograd.grad(y, x)`` has no use for a filter's.
    """
    needed = list(ctx.needs_input_grad[:count])
    if torch.compiler.is_compiling():
        return needed
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [is_needed and _is_reached(next(nodes)) for is_needed in needed]


def _is_reached(node: object) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it is one of the leaves that autograd.grad returns
        return True


def gradient_arguments(names: Sequence[str], gradients: Gradients) -> dict[str, Any]:
    """The `wrt` and `out` that fill the gradients that are not None."""
    wanted = {name: gradient for name, gradient in zip(names, gradients, strict=True) if gradient is not None}
    return {"wrt": tuple(wanted), "out": tuple(map(lend, wanted.values()))}
