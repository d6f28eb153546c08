"""An accelerated model does what the stock one does."""

import copy
import io
import logging
import pickle
from itertools import product
from types import MethodType

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import convgrad
from convgrad.torch import accelerate, restore
from support.tensors import as_channels_last, assert_same_layers, leaves, needs_torchscript, output_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def small_model():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.PReLU(4), nn.Sequential(nn.ConvTranspose2d(4, 3, 2, 2), nn.Tanh())
    return nn.Sequential(*layers).double()


def both(layer):
    return accelerate(copy.deepcopy(layer.double())), layer


def runs_on_convgrad(model, calls):
    calls.clear()
    model(torch.ones(1, 2, 4, 4, dtype=torch.float64))
    return calls.names == ["conv", "prelu", "conv_transpose"]


def is_from_convgrad(y):
    """Or squeezed from such a tensor. A call that convgrad refuses would pass through PyTorch unnoticed."""
    return "convgrad" in y.grad_fn.name() + str(y.grad_fn.next_functions[0][0].name())


@st.composite
def geometries(draw):
    axes = draw(st.integers(1, 3))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    groups = draw(st.integers(1, 3))
    channels = groups * draw(st.integers(1, 3)), groups * draw(st.integers(1, 3))
    options = {"stride": per_axis(1, 3), "padding": per_axis(0, 3), "dilation": per_axis(1, 3), "groups": groups}
    shape = (*draw(st.sampled_from([(), (1,), (2,)])), channels[0], *per_axis(7, 9))
    return axes, (*channels, per_axis(1, 3)), options | {"bias": draw(st.booleans())}, shape, per_axis


@given(
    geometries(),
    st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    st.sampled_from([None, "same", "valid"]),
)
def test_convolutions(geometry, mode, word):
    axes, sizes, options, shape, _ = geometry
    options |= {"padding": word, "stride": 1} if word else {}
    layer = getattr(nn, f"Conv{axes}d")(*sizes, padding_mode=mode, **options)
    assert is_from_convgrad(assert_same_layers(*both(layer), *leaves(shape))[0])


@given(geometries(), st.data())
def test_transposed_convolutions(geometry, data):
    axes, sizes, options, shape, _ = geometry
    extra = [
        data.draw(st.integers(0, max(pair) - 1)) for pair in zip(options["stride"], options["dilation"], strict=True)
    ]
    layer = getattr(nn, f"ConvTranspose{axes}d")(*sizes, output_padding=extra, **options)
    assert is_from_convgrad(assert_same_layers(*both(layer), *leaves(shape))[0])


def test_an_output_padding_that_reaches_the_stride(calls):
    ours, stock = both(nn.ConvTranspose2d(2, 3, 2, (1, 2), (0, 1), output_padding=(2, 3), dilation=(3, 4)))
    (x,) = leaves((2, 2, 3, 4))
    assert_close(ours(x), stock(x))
    assert calls.names == ["conv_transpose"]
    assert torch.autograd.gradcheck(lambda x, w: torch.func.functional_call(ours, {"weight": w}, x), (x, ours.weight))


@pytest.mark.parametrize("size", [(9, 11), (10, 12), (2, 3, 10, 11)])
def test_output_size(calls, size):
    assert_same_layers(*both(nn.ConvTranspose2d(2, 3, 3, 2, 1)), *leaves((2, 2, 5, 6)), output_size=size)
    assert calls.names[0] == "conv_transpose"


@pytest.mark.parametrize(("slopes", "shape"), [(1, ()), (1, (5,)), (1, (2, 3)), (3, (2, 3)), (3, (3, 3, 2, 3))])
def test_prelu(calls, slopes, shape):
    layer = nn.PReLU(slopes)
    nn.init.normal_(layer.weight)
    assert_same_layers(*both(layer), *leaves(shape))
    assert calls.names == ["prelu", "prelu_grad"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(4, 5, 3),
        lambda: nn.Conv2d(1, 5, 3),
        lambda: nn.Conv2d(4, 4, 1),
        lambda: nn.Conv1d(4, 5, 3),
        lambda: nn.Conv2d(4, 4, 3, groups=4),
        lambda: nn.ConvTranspose2d(4, 5, 2, 2),
        lambda: nn.Conv3d(4, 5, 3),
    ],
)
def test_results_have_the_memory_format_that_pytorch_gives(make):
    for last_input, last_layer in product([False, True], repeat=2):
        stock = make()
        axes = len(stock.kernel_size)
        if last_layer and axes > 1:
            stock.to(memory_format=torch.channels_last if axes == 2 else torch.channels_last_3d)
        x = torch.randn(2, stock.in_channels, *[6] * axes)
        ours = accelerate(copy.deepcopy(stock))
        y, expected = assert_same_layers(ours, stock, as_channels_last(x) if last_input else x, tolerance=1e-4)
        assert y.stride() == expected.stride()


def test_options_that_were_set_after_construction():
    layer = nn.Conv2d(2, 2, 3)
    layer.stride, layer.padding, layer.dilation = 2, [1], (2, 1)
    assert_same_layers(*both(layer), *leaves((1, 2, 7, 7)))


def test_state_hooks_and_a_live_optimiser_are_untouched(calls):
    models, seen = (small_model(), small_model()), []
    models[0].load_state_dict(models[1].state_dict())
    optimisers = [torch.optim.Adam(model.parameters()) for model in models]
    models[0][0].register_forward_hook(lambda *_: seen.append("forward"))
    models[0][1].register_full_backward_hook(lambda *_: seen.append("backward"))
    parameters, text = list(map(id, models[0].parameters())), repr(models[0])
    for switch in restore, accelerate, accelerate, restore:
        assert switch(models[0]) is models[0]
        calls.clear()
        x = torch.randn(2, 2, 4, 4).double()
        for model, optimiser in zip(models, optimisers, strict=True):
            optimiser.zero_grad()
            model(x).square().sum().backward()
            optimiser.step()
        assert bool(calls) == (switch is accelerate)
        assert (list(map(id, models[0].parameters())), repr(models[0])) == (parameters, text)
        assert_close(models[0].state_dict(), models[1].state_dict())
    assert seen == ["forward", "backward"] * 4
    assert list(map(type, models[0].modules())) == list(map(type, models[1].modules()))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_accelerated_and_has_its_own_weights(calls, duplicate):
    ours, stock = both(small_model())
    twin = duplicate(ours)
    nn.init.zeros_(ours[0].weight)
    assert_same_layers(twin, stock, *leaves((1, 2, 4, 4)))
    assert runs_on_convgrad(twin, calls)
    assert not runs_on_convgrad(restore(twin), calls)
    assert runs_on_convgrad(ours, calls)


def algorithms(model, calls):
    calls.clear()
    model(*leaves((1, 2, 4, 4))).sum().backward()
    return [call.options["algorithm"] for call in calls if call.name.startswith("conv")]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_the_algorithm_serves_both_passes_and_survives_copying(calls, duplicate):
    model = small_model()
    attributes = set(vars(model[0]))
    assert algorithms(accelerate(model), calls) == ["auto"] * 5
    accelerate(model, algorithm="direct")
    assert algorithms(nn.Sequential(*map(duplicate, model)), calls) == ["direct"] * 5
    assert algorithms(accelerate(model), calls) == ["auto"] * 5
    assert set(vars(restore(model)[0])) == attributes


def test_the_algorithm_of_lazy_and_parametrized_layers(calls):
    layers = nn.LazyConv2d(2, 1), parametrizations.weight_norm(nn.Conv2d(2, 2, 1))
    model = accelerate(nn.Sequential(*layers).double(), algorithm="direct")
    assert algorithms(model, calls) == algorithms(copy.deepcopy(model), calls) == ["direct"] * 4


@pytest.mark.parametrize(("algorithm", "error"), [("fft", ValueError), (None, TypeError)])
def test_a_bad_algorithm_changes_nothing(algorithm, error):
    layer = nn.PReLU()
    with pytest.raises(error, match=f"algorithm is {algorithm!r}"):
        accelerate(layer, algorithm=algorithm)
    assert type(layer) is nn.PReLU


def test_the_stored_form_of_a_layer_stays(calls):
    """Files of earlier releases start each layer with this call."""
    start = b"cconvgrad.torch\n_new_accelerated\n(ctorch.nn.modules.activation\nPReLU\ntR."
    layer = pickle.loads(start)
    layer.__setstate__(vars(nn.PReLU()))
    assert layer(-torch.ones(1)).item() == -0.25
    assert calls.names == ["prelu"]
    assert b"cconvgrad.torch\n_new_accelerated\n" in pickle.dumps(layer, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(calls, dtype):
    stock = small_model().float()
    ours, x = accelerate(copy.deepcopy(stock)), torch.randn(2, 2, 6, 6)
    exact = output_and_gradients(stock, [x], list(stock.parameters()))
    results = output_and_gradients(torch.autocast("cpu", dtype)(ours), [x], list(ours.parameters()))
    assert [result.dtype for result in results] == [dtype] + [torch.float32] * (len(results) - 1)
    assert calls.names[:3] == ["conv", "prelu", "conv_transpose"]
    for result, expected in zip(results, exact, strict=True):
        assert (result - expected).norm() < 0.05 * expected.norm()


class OwnInit(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 1)


class OwnForward(OwnInit):
    def forward(self, x):
        return 2 * super().forward(x)


class OwnInnerForward(OwnInit):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight.sign(), bias)


def test_a_forward_of_its_own_is_left_and_logged(calls, caplog):
    patched = OwnInit()
    patched.forward = torch.tanh
    stock = nn.Sequential(OwnInit(), OwnForward(), OwnInnerForward(), patched)
    with caplog.at_level(logging.WARNING, "convgrad.torch"):
        ours, _ = both(stock)
    x = torch.randn(1, 2, 3, 3).double()
    assert_close(saved_and_loaded(ours)(x), stock(x))
    assert calls.names == ["conv"]
    assert caplog.messages[0].endswith(": 1 (OwnForward), 2 (OwnInnerForward), 3 (OwnInit)")
    assert isinstance(ours[0], OwnInit)
    assert type(restore(ours)[0]) is OwnInit


def pad_circularly(layer, x, weight, bias):
    return nn.functional.conv2d(nn.functional.pad(x, [1] * 4, mode="circular"), weight, bias)


class Circular(nn.Conv2d):
    _conv_forward = pad_circularly


@pytest.mark.parametrize("owner", ["layer", "its class", "PyTorch's class", "a subclass", "a second base"])
def test_a_later_patch_of_the_inner_forward_is_obeyed(monkeypatch, owner):
    layer = accelerate(nn.Conv2d(1, 1, 3, padding=1, bias=False))
    nn.init.ones_(layer.weight)
    if owner == "layer":
        layer._conv_forward = MethodType(pad_circularly, layer)
    elif owner == "a subclass":
        layer.__class__ = type("Patched", (type(layer),), {"_conv_forward": pad_circularly})
    elif owner == "a second base":
        layer.__class__ = type("Patched", (type(layer), Circular), {})
    else:
        monkeypatch.setattr(type(layer) if owner == "its class" else nn.Conv2d, "_conv_forward", pad_circularly)
    for each in layer, copy.deepcopy(layer):
        assert_close(each(torch.ones(1, 1, 4, 4)), torch.full((1, 1, 4, 4), 9.0))


@pytest.mark.parametrize("owner", [nn.Conv2d, nn.ConvTranspose2d, nn.PReLU])
def test_a_later_patch_of_a_class_is_obeyed(monkeypatch, owner):
    (ours, stock), forward = both(small_model()), owner.forward
    monkeypatch.setattr(owner, "forward", lambda layer, x: forward(layer, x).square())
    assert_same_layers(ours, stock, *leaves((1, 2, 4, 4)))


def test_a_wrapper_of_a_forward_outlives_restore(calls):
    ours, stock = both(small_model())
    for layer in ours[0], ours[1], ours[2][0]:
        layer.forward = lambda x, inner=layer.forward: inner(x)
    assert runs_on_convgrad(ours, calls)
    assert_same_layers(restore(ours), stock, *leaves((1, 2, 4, 4)))


@pytest.fixture
def shard():
    torch.distributed.init_process_group("fake", store=torch.distributed.HashStore(), rank=0, world_size=1)
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    yield lambda layer: fully_shard(layer, mesh=mesh)
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("parametrized", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_restore_leaves_the_class_of_fsdp(calls, shard, first, parametrized):
    stock, (x,) = nn.Conv2d(2, 3, 3).double(), leaves((1, 2, 4, 4))
    layer = copy.deepcopy(stock)
    if parametrized:
        parametrize.register_parametrization(layer, "weight", nn.Identity())
    layer = shard(accelerate(layer)) if first else accelerate(shard(layer))
    for switch in restore, accelerate, restore:
        calls.clear()
        assert isinstance(switch(layer), FSDPModule)
        assert_close(output_and_gradients(layer, [x]), output_and_gradients(stock, [x]))
        assert calls.names == (["conv", "conv_grad"] if switch is accelerate else [])


@pytest.mark.parametrize("frozen", ["nothing", "input", "weights"])
def test_the_flop_counter_gives_the_count_of_pytorch(calls, frozen):
    def count(model):
        x = torch.ones(2, 4, 7, 8, dtype=torch.float64, requires_grad=frozen != "input")
        with FlopCounterMode(display=False) as counter:
            y = model.requires_grad_(frozen != "weights")(x)
            forward = counter.get_total_flops()
            y.sum().backward()
        return forward, counter.get_total_flops()

    layers = nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.PReLU(), nn.ConvTranspose2d(6, 9, 2, 3, output_padding=1, groups=3)
    ours, stock = map(count, both(nn.Sequential(*layers, nn.Conv2d(9, 2, 2, padding="same"))))
    assert ours == stock
    assert {"conv", "conv_transpose", "conv_grad"} <= set(calls.names)


@pytest.mark.parametrize("normalise", [parametrizations.weight_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize("first", [False, True])
def test_parametrized_layers(calls, normalise, first):
    def make(switch):
        torch.manual_seed(0)
        layer = nn.Conv2d(2, 3, 3).double()
        return normalise(switch(layer)) if first else switch(normalise(layer))

    ours, stock = make(accelerate), make(restore)
    assert_same_layers(ours, stock, *leaves((1, 2, 5, 5)))
    assert calls.names == ["conv", "conv_grad"]
    assert type(parametrize.remove_parametrizations(restore(make(accelerate)), "weight")) is nn.Conv2d
    calls.clear()
    restore(copy.deepcopy(ours))
    parametrize.remove_parametrizations(ours, "weight")(*leaves((1, 2, 5, 5)))
    assert calls.names == ["conv"]


def test_a_lazy_layer(calls):
    layer = accelerate(nn.LazyConv2d(3, 2))
    for _ in range(2):
        layer(torch.ones(1, 2, 3, 3))
    assert calls.names == ["conv", "conv"]
    assert type(restore(layer)) is nn.Conv2d


def test_a_gradient_penalty():
    def penalty_gradients(model):
        x = torch.linspace(-2, 2, 64).double().reshape(2, 2, 4, 4).requires_grad_()
        (dx,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad((dx.norm() - 1) ** 2, [x, *model.parameters()])

    assert_close(*map(penalty_gradients, both(small_model())))


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample[None]).sum()

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def dual_output(model, x):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x))))


USES = {
    "per-sample gradients": per_sample_gradients,
    "forward mode": dual_output,
    "vectorised jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "checkpoint": lambda model, x: output_and_gradients(lambda x: checkpoint(model, x, use_reentrant=False), [x]),
    "inference mode": lambda model, x: torch.inference_mode()(model)(x),
    "no images": lambda model, x: model(x[:0]),
    "meta": lambda model, x: model.to("meta")(x.to("meta")).shape,
    "complex": lambda model, x: model[0].to(torch.cdouble)(x * 1j),
    "jit.trace": pytest.param(lambda model, x: torch.jit.trace(model, x)(x + 1), marks=needs_torchscript),
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
}


@pytest.mark.filterwarnings("ignore:Complex modules", "ignore::DeprecationWarning")
@pytest.mark.parametrize("use", USES.values(), ids=list(USES))
def test_other_uses_of_a_model(use):
    x = torch.randn(2, 2, 3, 3).double()
    assert_close(*(use(model, x) for model in both(small_model())))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_graphs_hold_only_pytorch_operators(strict):
    model, x = accelerate(small_model()), torch.randn(2, 2, 3, 3).double()
    assert "ops.convgrad" not in torch.export.export(model, (x,), strict=strict).graph_module.code


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.Conv2d(2, 2, 1), torch.ones(1, 2, 3, 3).double()),
        (nn.Conv2d(2, 2, 1), torch.ones(2, 3)),
        (nn.Conv2d(2, 2, 1), torch.ones(1, 3, 3, 3)),
        (nn.Conv2d(2, 2, 5), torch.ones(1, 2, 3, 3)),
        (nn.ConvTranspose1d(2, 2, 1, output_padding=1), torch.ones(1, 2, 3)),
        (nn.ConvTranspose1d(2, 2, 1), torch.ones(1, 3, 3)),
        (nn.PReLU(3), torch.ones(2, 4)),
    ],
)
def test_bad_input_raises_what_pytorch_raises(layer, x):
    with pytest.raises(RuntimeError) as expected:
        layer(x)
    with pytest.raises(RuntimeError) as raised:
        accelerate(copy.deepcopy(layer))(x)
    assert str(raised.value) == str(expected.value)


def test_it_follows_the_thread_count_of_pytorch(calls):
    before, model = torch.get_num_threads(), accelerate(small_model())
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            calls.clear()
            with convgrad.threads(2):
                model(*leaves((1, 2, 4, 4))).sum().backward()
            assert {call.threads for call in calls} == {count}
    finally:
        torch.set_num_threads(before)


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match="model is of type OrderedDict"):
        accelerate(small_model().state_dict())
