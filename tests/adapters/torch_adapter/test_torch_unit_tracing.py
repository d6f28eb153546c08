"""ResnetUnit as tracers and the compiler see it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from convgrad.torch import ResnetUnit, accelerate
from support.tensors import (
    Recorder,
    as_channels_last,
    assert_same_layers,
    leaves,
    needs_torchscript,
    output_and_gradients,
)
from support.torch_units import Separate, pair, unit_and_inputs, unit_with_shortcut

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def two_inputs(batch=2, size=5):
    return tuple(leaves(*[(batch, 4, size, size + 1)] * 2))


def statistics(module, with_counts):
    """An exported graph may drop the counts that it does not use."""
    return [buffer for buffer in module.buffers() if with_counts or buffer.ndim]


def compiled(backend, **options):
    def trace(unit, _inputs):
        torch.compiler.reset()
        return torch.compile(unit, fullgraph=True, backend=backend, **options)

    return trace


def with_make_fx(mode, **options):
    def trace(unit, inputs):
        def function(state, *inputs):
            return torch.func.functional_call(unit, state, inputs)

        graph = make_fx(function, tracing_mode=mode, **options)(copy.deepcopy(unit).state_dict(keep_vars=True), *inputs)
        return lambda *inputs: graph(unit.state_dict(keep_vars=True), *inputs)

    return trace


def exported(unit, inputs, **options):
    batch = {0: torch.export.Dim("batch", min=2)}
    return torch.export.export(unit, inputs, dynamic_shapes=(batch, batch), **options)


def exported_and_loaded(unit, inputs):
    torch.export.save(exported(unit, inputs).run_decompositions(), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


# name: (tracer, whether the batch may change)
TRACERS = {
    "inductor": (compiled("inductor"), False),
    "dynamic shapes": (compiled("aot_eager", dynamic=True), True),
    "dynamo alone": (compiled("eager"), True),
    "fx": (lambda unit, _: torch.fx.symbolic_trace(unit), True),
    "pickled fx": (lambda unit, _: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(unit))), True),
    "make_fx": (with_make_fx("real"), False),
    "make_fx before dispatch": (with_make_fx("real", pre_dispatch=True), False),
    "symbolic make_fx": (with_make_fx("symbolic"), True),
    "export": (lambda unit, inputs: exported(unit, inputs).module(), True),
    "strict export": (lambda unit, inputs: exported(unit, inputs, strict=True).module(), True),
    "saved export": (exported_and_loaded, True),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("trace", "dynamic"), TRACERS.values(), ids=list(TRACERS))
def test_it_is_traced_fused_and_updates_its_statistics_once(calls, trace, dynamic, training):
    unit = unit_with_shortcut(algorithm="direct").train(training)
    separate = Separate(unit)
    traced = trace(unit, two_inputs())
    owner = traced if isinstance(traced, nn.Module) else unit
    for batch in 2, 3 if dynamic else 2:
        inputs = two_inputs(batch)
        calls.clear()
        results = output_and_gradients(traced, inputs, list(owner.parameters()))
        assert_close(results, output_and_gradients(separate, inputs, list(separate.parameters())))
        assert_close(statistics(owner, training), statistics(separate, training))
        assert calls.names == ["resnet_unit", "resnet_unit_grad"]
        assert calls[0].options["algorithm"] == "direct"


@pytest.mark.parametrize("tracer", ["dynamic shapes", "fx", "saved export"])
@pytest.mark.parametrize("act", ["leaky_relu", "gelu"])
def test_another_activation_is_traced(calls, act, tracer):
    unit, inputs = unit_and_inputs("added", act=act, slope=0.3)
    expected = output_and_gradients(Separate(unit), inputs)
    traced = TRACERS[tracer][0](unit, tuple(inputs))
    assert_close(output_and_gradients(traced, inputs), expected)
    assert calls.names[-2:] == ["resnet_unit", "resnet_unit_grad"]


def test_compiled_autograd_follows_the_backward_pass_of_eager_layers(calls):
    unit, (x,) = unit_and_inputs("none")
    model = nn.Sequential(unit, accelerate(nn.Conv2d(6, 2, 1).double()))
    expected = torch.autograd.grad(model(x).square().sum(), x)
    loss = model(x).square().sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    assert_close((x.grad,), expected)
    assert calls.names[-2:] == ["conv_grad", "resnet_unit_grad"]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("gradients", [True, False])
def test_make_fx_of_the_module_itself(gradients, training):
    unit, (x, z) = unit_with_shortcut().train(training), two_inputs()
    with torch.set_grad_enabled(gradients):
        graph = make_fx(unit)(x, z)
    separate = Separate(unit)
    assert_close(output_and_gradients(graph, [2 * x, z]), output_and_gradients(separate, [2 * x, z]))
    assert_close(list(unit.buffers()), list(separate.buffers()))


def test_make_fx_of_the_backward_pass():
    def gradients(layer, *inputs):
        return torch.autograd.grad(layer(*inputs).square().sum(), inputs)

    unit, inputs = unit_with_shortcut(), two_inputs()
    graph = make_fx(lambda x, z: gradients(unit, x, z))(*two_inputs())
    assert "convgrad.resnet_unit_grad" in graph.code
    expected = gradients(Separate(unit), *inputs)  # first: make_fx may drop a detach, and spoil the unit's buffers
    assert_close(graph(*inputs), expected)


def test_an_fx_graph_follows_a_change_of_mode():
    unit = ResnetUnit.from_modules(*pair(2, 3))
    separate, graph = Separate(unit), torch.fx.symbolic_trace(nn.Sequential(unit))
    for training in False, True:
        assert_same_layers(graph.train(training), separate.train(training), *leaves((2, 4, 5, 5)))


def test_the_compiler_notices_a_change_of_layer(calls, monkeypatch):
    unit = accelerate(ResnetUnit.from_modules(*pair(2, 3), shortcut=pair(2, 1)))
    traced, separate = compiled("eager")(unit, None), Separate(unit)
    assert_same_layers(traced, separate, *two_inputs())
    assert calls.names[0] == "resnet_unit"
    with monkeypatch.context() as patcher:
        patcher.setattr(nn.Conv2d, "_conv_forward", lambda layer, x, *_: x[:, :1, ::2, ::2].expand(-1, 6, -1, -1))
        assert_close(traced(*(inputs := two_inputs())), separate(*inputs))
    unit.bn, separate.unit.bn = nn.GroupNorm(2, 6).double(), nn.GroupNorm(2, 6).double()
    assert_same_layers(traced, separate, *two_inputs())


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
@pytest.mark.parametrize("mode", ["train", "frozen", "infer"])
@pytest.mark.parametrize("residual", ["added", "shortcut"])
def test_opcheck(residual, mode, arrange):
    unit, inputs = unit_with_shortcut(), two_inputs()
    if residual == "added":
        unit, inputs = ResnetUnit.from_modules(*pair(2, 3), act=None), leaves((2, 4, 5, 5), (2, 6, 3, 3))
    with Recorder() as recorder, torch.set_grad_enabled(mode != "infer"):
        y = unit.train(mode == "train")(*map(arrange, inputs))
        if mode != "infer":
            y.square().sum().backward()
    assert len(recorder.calls) == (1 if mode == "infer" else 2)
    for operator, (arguments,) in recorder.calls.items():
        differentiable = operator is torch.ops.convgrad.resnet_unit.default
        fresh = [
            each.detach().requires_grad_(differentiable and each.requires_grad) if torch.is_tensor(each) else each
            for each in arguments
        ]
        assert set(torch.library.opcheck(operator, fresh).values()) == {"SUCCESS"}


def test_the_flop_counter_gives_the_count_of_pytorch(calls):
    def count(layer):
        with FlopCounterMode(display=False) as counter:
            layer(*two_inputs()).sum().backward()
        return counter.get_total_flops()

    unit = unit_with_shortcut()
    assert count(unit) == count(exported(unit, two_inputs()).module()) == count(Separate(unit))
    assert calls.names[-2:] == ["resnet_unit", "resnet_unit_grad"]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@needs_torchscript
def test_torchscript_gets_the_layers():
    assert "convgrad::" not in str(torch.jit.trace(unit_with_shortcut().eval(), two_inputs()).inlined_graph)


def test_tracers_that_know_only_pytorch_get_the_layers(monkeypatch):
    unit, inputs = unit_with_shortcut().eval(), two_inputs()
    assert_close(*(torch.func.jacrev(layer)(*inputs) for layer in (unit, Separate(unit))))
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    assert "ops.convgrad" not in exported(unit, inputs).graph_module.code
