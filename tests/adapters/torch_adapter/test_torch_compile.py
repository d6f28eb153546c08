"""The registered operators, under torch.library's own checks and under the compiler."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import convgrad
import convgrad.torch as ct
from support.tensors import Recorder, as_channels_last, assert_same_layers, leaves, output_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def everything(x, w, bias, alpha):
    y = ct.prelu(ct.conv(x, w, bias, stride=2, padding="same"), alpha)
    back = ct.conv_transpose(y, w, bias=alpha[:2], stride=2, padding=1).movedim(1, -1)
    return ct.col2vol(ct.vol2col(back, (2, 3), layout="NHWC").tanh(), back.shape[1:3], layout="NHWC")


def inputs_of_everything(batch=2, size=7):
    return leaves((batch, 2, size, size + 1), (3, 2, 3, 3), (3,), (3,))


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
def test_opcheck_passes_on_every_operator(arrange):
    x, *parameters = inputs_of_everything()
    with Recorder() as recorder:
        output_and_gradients(everything, [arrange(x), *parameters])
    names = {operator.__name__.removesuffix(".default") for operator in recorder.calls}
    assert names == {"conv", "conv_transpose", "conv_grad", "vol2col", "col2vol", "prelu", "prelu_grad"}
    for operator, calls in recorder.calls.items():
        for arguments in calls:
            fresh = [each.detach().requires_grad_() if isinstance(each, torch.Tensor) else each for each in arguments]
            assert set(torch.library.opcheck(operator, fresh).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True), ("aot_eager", None)])
def test_the_functions_compile_as_one_graph(calls, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend=backend, dynamic=dynamic)
    for batch, size in [(2, 7), (3, 10), (5, 9)][: 1 if dynamic is False else 3]:
        inputs = inputs_of_everything(batch, size)
        expected = output_and_gradients(everything, inputs)
        eager_calls = sorted(calls.names)
        calls.clear()
        assert_close(output_and_gradients(compiled, inputs), expected)
        assert sorted(calls.names) == eager_calls
        calls.clear()


@pytest.mark.parametrize(
    ("backend", "dynamic", "memory_format"),
    [("inductor", False, torch.channels_last), ("aot_eager", True, torch.contiguous_format)],
)
def test_an_accelerated_model_compiles_as_one_graph(calls, backend, dynamic, memory_format):
    torch.compiler.reset()
    layers = nn.Conv2d(2, 4, 3, padding="same", padding_mode="reflect"), nn.PReLU(4)
    layers += nn.Conv2d(4, 4, 2, padding="same"), nn.BatchNorm2d(4), nn.ReLU()
    stock = nn.Sequential(*layers, nn.ConvTranspose2d(4, 2, 3, 2, output_padding=1)).double()
    ours = ct.accelerate(copy.deepcopy(stock.to(memory_format=memory_format)))
    ours = nn.Sequential(*ours[:2], ct.ResnetUnit.from_modules(ours[2], ours[3]), ours[5])
    ours.compile(fullgraph=True, backend=backend, dynamic=dynamic)
    assert_same_layers(ours, stock, *leaves((2, 2, 6, 7)))
    assert {"conv", "conv_transpose", "conv_grad", "prelu", "prelu_grad", "resnet_unit", "resnet_unit_grad"} == set(
        calls.names
    )


def test_a_compiled_model_may_break_its_graph_at_a_unit():
    torch.compiler.reset()
    stock = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).double()
    unit = ct.ResnetUnit.from_modules(*copy.deepcopy(stock)[:2])
    unit.forward = torch.compiler.disable(unit.forward, recursive=False)
    ours = nn.Sequential(unit)
    ours.compile(backend="aot_eager")
    assert_same_layers(ours, stock, *leaves((2, 2, 6, 7)))


def test_options_may_be_symbolic_too():
    def there_and_back(x, w, stride, padding, groups):
        options = {"stride": stride, "padding": padding, "groups": groups}
        return ct.conv_transpose(ct.conv(x, w, **options), w, x.shape[2:], **options)

    torch.compiler.reset()
    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager", dynamic=True)
    inputs = leaves((2, 4, 6, 7), (4, 2, 3, 3))
    for options in (2, 2, 2), (3, 0, 2), ((1, 2), "same", 2):
        functions = [lambda x, w, f=f, options=options: f(x, w, *options) for f in (compiled, there_and_back)]
        assert_close(*(output_and_gradients(function, inputs) for function in functions))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_sees_the_work(pre_dispatch):
    graph, inputs = make_fx(everything, pre_dispatch=pre_dispatch)(*inputs_of_everything()), inputs_of_everything()
    assert_close(output_and_gradients(graph, inputs), output_and_gradients(everything, inputs))


def test_a_graph_names_the_release_so_that_the_compilers_cache_cannot_serve_another():
    graph = make_fx(everything)(*inputs_of_everything()).graph
    releases = [node.args[-1] for node in graph.nodes if getattr(node.target, "namespace", None) == "convgrad"]
    assert releases == [convgrad.__version__] * 5


def test_the_compiler_notices_a_patch_of_a_class(monkeypatch):
    torch.compiler.reset()
    stock, (x,) = (
        nn.Sequential(nn.Conv2d(2, 2, 1), nn.ConvTranspose2d(2, 2, 1), nn.PReLU()).double(),
        leaves((1, 2, 3, 3)),
    )
    ours = torch.compile(ct.accelerate(copy.deepcopy(stock)), fullgraph=True, backend="eager")
    assert_close(ours(x), stock(x))
    for owner, name in (nn.Conv2d, "_conv_forward"), (nn.ConvTranspose2d, "forward"), (nn.PReLU, "forward"):
        monkeypatch.setattr(owner, name, lambda _layer, x, *_: x.cos())
        assert_close(ours(x), stock(x))


def test_meta_tensors_give_shapes():
    inputs = inputs_of_everything()
    assert everything(*[tensor.to("meta") for tensor in inputs]).shape == everything(*inputs).shape
