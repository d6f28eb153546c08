"""Compares PyTorch computations."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")


class Recorder(TorchDispatchMode):
    """The arguments of each call of convgrad's operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "convgrad":
            self.calls.setdefault(operator, []).append(arguments)
        return operator(*arguments, **options or {})


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def as_channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def lazily_negated(tensor):
    """The same values, held as their negatives."""
    return torch.complex(tensor.detach(), -tensor.detach()).conj().imag


def lazy_zeros(tensor, offset=0):
    """Zeros with no memory. A view's address is its offset, and so need not be null."""
    return torch._efficientzerotensor(offset + tensor.numel(), dtype=tensor.dtype)[offset:].view(tensor.shape)


LAZY_FORMS = {"negated": lazily_negated, "zero": lazy_zeros, "zero view": lambda tensor: lazy_zeros(tensor, 2)}


def spelled_out(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor._is_zerotensor() else tensor.resolve_neg()


def output_and_gradients(function, inputs, parameters=()):
    """For the same upstream gradient on every call."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y, *torch.autograd.grad(y, [*inputs, *parameters], dy)]


def assert_same_layers(ours, theirs, *inputs, tolerance=1e-10, **options):
    """Their outputs, the gradients of their inputs and parameters, and their buffers afterwards."""
    results = [
        [
            *output_and_gradients(lambda *xs, layer=layer: layer(*xs, **options), inputs, list(layer.parameters())),
            *layer.buffers(),
        ]
        for layer in (ours, theirs)
    ]
    assert_close(*results, rtol=tolerance, atol=tolerance)
    return results[0][0], results[1][0]


def taken(report):
    """The operators that ran on convgrad."""
    return {entry.operator for entry in report.entries if entry.reason is None}


def moving_strides(tensor):
    return [stride for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1]
