"""Small models, and their comparison under the backend and in eager PyTorch."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import convgrad.torch as ct
from convgrad.torch._backend import compile_graph
from support.tensors import moving_strides, taken


class Program(nn.Module):
    def __init__(self, body, axes=2, **layers):
        super().__init__()
        conv, norm = getattr(nn, f"Conv{axes}d"), getattr(nn, f"BatchNorm{axes}d")
        usual = {"conv": conv(4, 4, 3, padding=1), "bn": norm(4), "conv_z": conv(4, 4, 1, bias=False), "bn_z": norm(4)}
        self.body = body
        for name, layer in (usual | {"gn": nn.GroupNorm(2, 4)} | layers).items():
            self.add_module(name, layer)
        with torch.no_grad():
            for tensor in (*self.parameters(), *self.buffers()):
                if tensor.ndim == 1:
                    tensor.uniform_(0.5, 2.5)
        self.double()

    def forward(self, x):
        return self.body(self, x)


def step(model, run, x):
    """The output, the gradients that there are, and the buffers."""
    x = x.detach().requires_grad_()
    y = run(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], dy, allow_unused=True), *model.buffers()]


def images(batch=3, axes=2):
    return torch.randn(batch, 4, *(7, 6, 5)[:axes], dtype=torch.float64)


def forward_operators(report):
    return {name for name in taken(report) if "_grad" not in name}


def assert_as_eager(model, *batches, tolerance=1e-9, **options):
    """Trains, fine-tunes and infers. Returns the operators that ran on convgrad in training, but for gradients."""
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, backend="convgrad", **options)
    with ct.report() as report:
        for training in (True, False):
            model.train(training), twin.train(training)
            for x in batches or [images()]:
                found, expected = step(model, compiled, x), step(twin, twin, x)
                assert_close(found, expected, rtol=tolerance, atol=tolerance)
                assert moving_strides(found[0]) == moving_strides(expected[0])
    with torch.no_grad():
        assert_close(compiled(x), twin(x), rtol=tolerance, atol=tolerance)
    return forward_operators(report)


def rewritten_graph(model, x, **options):
    """The graph that the backend makes of a copy of the model, and its inputs: the copy's state among them."""
    found = []

    def backend(graph, examples):
        forward = compile_graph(graph, examples)
        return lambda *inputs: found.append((graph, inputs)) or forward(*inputs)

    torch.compiler.reset()
    torch.compile(copy.deepcopy(model), backend=backend, fullgraph=True, **options)(x)
    return found[0]


def unit(*steps):
    return f"resnet_unit ({', '.join(steps)})"


def conv(*steps):
    """A chain with no norm."""
    return f"{steps[0]} ({', '.join(steps)})"


def norm(*steps):
    return f"normalize ({', '.join(steps)})"


def block(m, x):
    out = m.bn(m.conv(x))
    out += m.bn_z(m.conv_z(x))
    return functional.relu(out, inplace=True)


BLOCK = {unit("conv", "batch_norm"), unit("conv", "batch_norm", "add", "relu")}
