"""The backend chooses the memory order of the images that only it reads, and no program can tell."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close

from convgrad.torch._planning import thresholds
from convgrad.torch._tensors import is_channels_last
from support.torch_programs import Program, assert_as_eager, images, rewritten_graph

pytestmark = pytest.mark.usefixtures("any_size", "fresh_compiler")


def between_convolutions(middle, axes=2):
    return Program(lambda m, x: m.conv_z(middle(m, m.conv(x))), axes)


def last_convolution_reads_channels_last(calls):
    return is_channels_last([call for call in calls if call.name == "conv"][-1].operands.x)


def pool(name):
    return lambda _m, y: getattr(functional, f"{name}{y.ndim - 2}d")(y, 2)


def adds_in_place(m, y):
    y += m.conv(y.tanh())
    y *= 2
    return y


BLIND = {
    "nothing": lambda _m, y: y,
    "a batch norm": lambda m, y: m.bn(y).relu(),
    "a group norm": lambda m, y: functional.silu(m.gn(y) + y),
    "an instance norm": lambda _m, y: functional.instance_norm(y),
    "PReLU": lambda m, y: functional.prelu(y, m.gn.weight),
    "max pooling": pool("max_pool"),
    "average pooling": pool("avg_pool"),
    "adaptive pooling": pool("adaptive_avg_pool"),
    "upsampling": lambda _m, y: functional.interpolate(y, scale_factor=2.0),
    "interpolation": lambda _m, y: functional.interpolate(y, size=(9, 4), mode="bilinear"),
    "a shuffle": lambda _m, y: functional.pixel_shuffle(torch.cat([y, y.sigmoid(), y * y, y - 1], 1), 2),
    "padding": lambda _m, y: functional.elu(functional.pad(y, (1, 2))) / 2,
    "squeeze and excitation": lambda _m, y: y * functional.hardsigmoid(y.mean((2, 3), keepdim=True)),
    "its size": lambda _m, y: functional.mish(y) * y.size(2),
}


@pytest.mark.parametrize("name", BLIND)
def test_channels_are_last_between_two_convolutions(name, calls):
    assert_as_eager(between_convolutions(BLIND[name]))
    assert last_convolution_reads_channels_last(calls)


@pytest.mark.parametrize("axes", [1, 3])
@pytest.mark.parametrize("name", ["a batch norm", "an instance norm", "max pooling", "average pooling", "upsampling"])
def test_signals_and_volumes(name, axes, calls):
    assert_as_eager(between_convolutions(BLIND[name], axes), images(axes=axes))
    assert is_channels_last(next(call for call in calls if call.name in ("conv", "resnet_unit")).options["out"])


def test_changing_sizes(calls):
    model = between_convolutions(lambda m, y: functional.max_pool2d(m.bn(y).relu(), 2))
    assert_as_eager(model, images(3), images(5)[..., 1:].contiguous(), dynamic=True)
    assert last_convolution_reads_channels_last(calls)


def test_steps_in_place():
    assert_as_eager(between_convolutions(adds_in_place))


@pytest.mark.parametrize(
    "middle",
    [
        lambda _m, y: y.view(3, -1).view(y.shape),
        lambda _m, y: y.relu_().as_strided((3, 4, 2, 2), (1, 2, 3, 4)),
        lambda _m, y: functional.max_pool2d(y, 2).view(3, -1).view(3, 4, 3, 3),
        lambda _m, y: functional.max_pool2d(y, 2, return_indices=True)[1].view(3, 4, 1, -1) * y.mean(),
    ],
    ids=["a view", "strides after a step in place", "a view of a pool", "a pool's indices"],
)
def test_what_reads_strides_gets_those_of_eager_pytorch(middle):
    assert_as_eager(between_convolutions(middle))


def test_a_global_pool_leaves_no_trace_in_the_strides_of_its_axes_of_length_1():
    model, x = Program(lambda m, x: functional.adaptive_avg_pool2d(m.conv(x), 1)), images()
    assert torch.compile(model, backend="convgrad")(x).stride() == model(x).stride()


def test_a_dropout_draws_the_mask_of_eager_pytorch():
    model, x, results = between_convolutions(lambda _m, y: functional.dropout(y)), images(), []
    for run in torch.compile(model, backend="convgrad"), model:
        torch.manual_seed(1)
        results.append(run(x))
    assert_close(*results)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.conv_z(m.conv(x)),
        lambda m, x: m.conv_z(m.conv(x.detach()) + x),
        lambda m, x: m.conv_z(m.conv(x.detach()) * x),
        lambda m, x: m.conv_z(torch.cat([m.conv(x.detach()), x], 2)),
        lambda m, x: m.conv_z(m.gn(x)),
    ],
)
def test_the_gradient_of_a_visible_image_keeps_its_order(body):
    x = images().requires_grad_()
    y = torch.compile(Program(body), backend="convgrad")(x)
    assert not is_channels_last(torch.autograd.grad(y, x, torch.ones_like(y))[0])


def test_a_convolution_that_stays_with_pytorch_still_gives_its_order(monkeypatch):
    model = between_convolutions(lambda _m, y: y.relu())
    monkeypatch.setattr(thresholds, "_LEAST_PRODUCTS", images().numel() * model.conv_z.in_channels + 1)
    assert assert_as_eager(model) == {"conv (conv, relu)"}


def test_few_channels_stay_first(monkeypatch, calls):
    monkeypatch.setattr(thresholds, "_LEAST_CHANNELS_LAST", 5)
    assert_as_eager(between_convolutions(BLIND["nothing"]))
    assert not last_convolution_reads_channels_last(calls)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_traced_graph_has_the_same_orders(mode):
    model = Program(lambda m, x: functional.max_pool2d(m.conv_z(m.act(m.bn(m.conv(x)))), 2), act=nn.PReLU()).eval()
    graph, inputs = rewritten_graph(model, x := images())
    traced = make_fx(graph, tracing_mode=mode)(*inputs)
    assert traced.code.count("torch.ops.convgrad") == 2
    assert_close(traced(*inputs)[0], model(x), check_stride=True)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.channels_last_3d], ids=str)
def test_a_border_keeps_the_order_that_the_compiler_takes_it_to_lose(memory_format, mode):
    conv, size = (nn.Conv2d, (9, 8)) if memory_format == torch.channels_last else (nn.Conv3d, (7, 9, 8))
    model = nn.Sequential(conv(8, 8, 3, padding=1, padding_mode=mode), nn.Tanh(), conv(8, 8, 3), conv(8, 8, 3))
    x = torch.randn(2, 8, *size).contiguous(memory_format=memory_format)  # in float64, no volume keeps its order
    found, expected = torch.compile(model, backend="convgrad")(x), model(x)
    assert_close(found, expected)
    assert found.stride() == expected.stride()


def test_so_does_the_operator_that_an_export_makes_of_it():
    def program(x, w):
        padded = torch.ops.aten.reflection_pad3d.default(x, [1] * 6)
        return functional.conv3d(functional.conv3d(padded, w), w)

    x, w = torch.randn(2, 8, 7, 9, 8).contiguous(memory_format=torch.channels_last_3d), torch.randn(8, 8, 3, 3, 3)
    assert torch.compile(program, backend="convgrad")(x, w).stride() == program(x, w).stride()
