"""A graph that the backend has rewritten can be traced again, and then holds convgrad's registered operators."""

import io

import pytest
import torch
from functorch.compile import aot_function, nop
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import convgrad.torch as ct
from support.tensors import Recorder, as_channels_last, taken
from support.torch_programs import BLOCK, Program, block, images, norm, rewritten_graph, unit

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


def network(m, x):
    y = functional.conv_transpose2d(block(m, x), m.conv.weight, padding=1)
    return functional.leaky_relu(m.gn(functional.silu(m.last_bn(m.conv(functional.pad(y, (1, 0)))))), 0.3)


NETWORK = BLOCK | {"conv_transpose", unit("pad", "conv", "batch_norm", "silu"), norm("group_norm", "leaky_relu")}


def copies(inputs):
    return [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]


def run_both_passes(function, inputs):
    """On copies of the inputs: the output, the gradients, and the inputs afterwards, with their running statistics."""
    inputs = copies(inputs)
    (y,) = function(*inputs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), dtype=y.dtype)
    return y, torch.autograd.grad(y, [each for each in inputs if each.requires_grad], dy), inputs


def exported(graph, inputs, **options):
    return torch.export.export(graph, tuple(inputs), **options)


def exported_and_loaded(graph, inputs):
    torch.export.save(exported(graph, inputs, strict=False).run_decompositions(), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


TRACERS = {
    "make_fx": lambda graph, inputs: make_fx(graph)(*inputs),
    "make_fx before dispatch": lambda graph, inputs: make_fx(graph, pre_dispatch=True)(*inputs),
    "symbolic make_fx": lambda graph, inputs: make_fx(graph, tracing_mode="symbolic")(*inputs),
    "export": lambda graph, inputs: exported(graph, inputs, strict=False).module(),
    "strict export": lambda graph, inputs: exported(graph, inputs, strict=True).module(),
    "saved export": exported_and_loaded,
    "AOTAutograd": lambda graph, _inputs: aot_function(graph, nop),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_is_still_fused_and_gives_the_same_bits(tracer, training):
    model = Program(network, last_bn=nn.BatchNorm2d(4)).train(training)
    graph, inputs = rewritten_graph(model, as_channels_last(images()).requires_grad_())
    expected = run_both_passes(graph, inputs)
    traced = TRACERS[tracer](graph, copies(inputs))
    with ct.report() as report:
        assert_close(run_both_passes(traced, inputs), expected, rtol=0, atol=0)
    gradients = {name.replace(" (", "_grad (") for name in NETWORK}
    assert taken(report) == NETWORK | gradients | {"conv", "conv_grad"}


def test_a_traced_graph_has_only_the_work_of_the_program():
    model = Program(lambda m, x: functional.instance_norm(m.bn(m.conv(functional.pad(x, (1, 1)))), weight=m.gn.weight))
    graph, inputs = rewritten_graph(model.eval(), images())
    calls = [str(node.target) for node in make_fx(graph)(*inputs).graph.nodes if node.op == "call_function"]
    assert [name for name in calls if "convgrad" in name or "pad" in name] == [
        "convgrad.resnet_unit.default",
        "convgrad.normalize.default",
    ]


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
def test_a_graph_that_was_traced_for_inference_can_be_differentiated_in_another_memory_order(arrange):
    model = Program(lambda m, x: m.bn(m.conv(m.gn(x).relu())).relu()).eval()
    graph, inputs = rewritten_graph(model, images())
    with torch.no_grad():
        traced = make_fx(graph)(*inputs)
    assert "'infer'" in traced.code
    inputs = [arrange(each) if each.ndim == 4 else each for each in inputs]
    assert_close(run_both_passes(traced, inputs), run_both_passes(graph, inputs))


def test_a_traced_graph_keeps_a_nan_in_the_bias_of_a_convolution():
    model, x = Program(lambda m, x: m.bn(m.conv(x)).relu()), images()
    model.conv.bias.detach()[1] = torch.nan
    graph, inputs = rewritten_graph(model, x)
    traced = make_fx(graph)(*copies(inputs))
    assert "convgrad.resnet_unit" in traced.code
    assert_close(traced(*inputs)[0], model(x), equal_nan=True)


@pytest.mark.parametrize(
    "model",
    [
        Program(lambda m, x: m.bn(x).relu()).bfloat16(),
        Program(lambda m, x: m.bn(x).relu(), bn=nn.BatchNorm2d(4, momentum=1.5)),
    ],
    ids=["16-bit statistics", "a momentum over 1"],
)
def test_what_the_kernel_would_refuse_is_traced_as_pytorch_has_it(model):
    x = images().to(model.bn.weight.dtype)
    graph, inputs = rewritten_graph(model, x)
    traced = make_fx(graph)(*copies(inputs))
    assert "convgrad" not in traced.code
    assert_close(traced(*inputs)[0], model(x))


@pytest.mark.parametrize("training", [True, False])
def test_opcheck(training):
    model = Program(lambda m, x: functional.silu(m.gn((m.bn_z(m.bn(m.conv(x)).relu()) + x).relu()))).train(training)
    graph, inputs = rewritten_graph(model, images())
    traced = make_fx(graph)(*copies(inputs))
    with Recorder() as recorder:
        run_both_passes(traced, inputs)
    names = {operator.__name__.removesuffix(".default") for operator in recorder.calls}
    assert names == {"resnet_unit", "resnet_unit_grad", "normalize", "normalize_grad"}
    for operator, calls in recorder.calls.items():
        for arguments in calls:
            differentiable = "_grad" not in operator.__name__
            fresh = [
                each.detach().requires_grad_(differentiable and each.requires_grad) if torch.is_tensor(each) else each
                for each in arguments
            ]
            assert set(torch.library.opcheck(operator, fresh).values()) == {"SUCCESS"}


@pytest.mark.usefixtures("fresh_compiler")
def test_the_flop_counter_sees_the_gradient_of_a_fused_unit():
    def count(run):
        loss = run(x).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    model, x = Program(block), images().requires_grad_()
    assert count(torch.compile(model, backend="convgrad")) == count(model) > 0
