"""Compares PyTorch computations."""

import torch
from torch.testing import assert_close


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def as_channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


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
