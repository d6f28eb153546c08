"""Finds what has to see a call, such as a mode, a tracer or a subclass, and so forbids going straight to a kernel.

A ``find_`` function returns the reason as a report shows it, or None.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convgrad.torch._private import (
    PLAIN_TYPES,
    are_plain_and_in_memory,
    has_dispatch_mode,
    has_function_mode,
    has_function_transform,
    is_compiler_watching,
    is_exporting,
    is_stand_in,
)
from convgrad.torch._tensors import FLOAT_TYPES


def is_transformed() -> bool:
    """Whether ``torch.func`` or ``torch.jit.trace`` follows the calls. Those know only PyTorch's own operators."""
    return bool(has_function_transform() or torch.jit.is_tracing())


def has_tangent(*values: object) -> bool:
    return any(isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values)


def is_intercepted(tensors: Sequence[Any]) -> bool:
    """Whether a call on these has to go through the dispatcher."""
    if torch.compiler.is_compiling() or is_compiler_watching():
        return True
    return bool(find_interception()) or not are_plain_and_in_memory(tensors)


def find_interception() -> str | None:
    """What would miss any call that does not go through the dispatcher."""
    if has_function_mode() or has_dispatch_mode():
        return "a mode is in force, which has to see PyTorch's own operators"
    return "it is being transformed or traced" if is_transformed() else None


def find_odd_tensor(tensors: Sequence[Any]) -> str | None:
    """What keeps one of these from being read at its address."""
    if are_plain_and_in_memory(tensors):
        return None
    for tensor in tensors:
        if isinstance(tensor, Tensor) and type(tensor) not in PLAIN_TYPES:
            return f"an operand is of the subclass {type(tensor).__name__}"
    return "an operand is empty, batched, lazily negated or not dense"


def find_operator_obstacle(*tensors: Tensor | None) -> str | None:
    """Why one of convgrad's operators cannot replace PyTorch's, even through the dispatcher."""
    if is_transformed() or (is_exporting() and torch.onnx.is_in_onnx_export()):
        return "it is being transformed or traced"
    for tensor in tensors:
        if tensor is None:
            continue
        if not (type(tensor) in PLAIN_TYPES or is_stand_in(tensor)):
            return f"an operand is of the subclass {type(tensor).__name__}"
        if tensor.layout != torch.strided or tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda):
            return "an operand is not a dense tensor on the CPU or a GPU"
        if tensor.dtype not in FLOAT_TYPES or tensor.numel() == 0:
            return "an operand is empty, or not of the four float types"
    return "it is under forward-mode AD" if has_tangent(*tensors) else None
