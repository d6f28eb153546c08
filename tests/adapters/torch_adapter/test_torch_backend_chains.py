"""The backend's chains without a norm of PyTorch's, with PReLU, and around a residual block."""

import copy
import operator

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close

import convgrad.torch as ct
from convgrad.torch._planning import thresholds
from support.tensors import as_channels_last, output_and_gradients, taken
from support.torch_programs import Program, assert_as_eager, conv, images, norm, rewritten_graph, step, unit

pytestmark = pytest.mark.usefixtures("any_size", "fresh_compiler")

in_both_orders = pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])

ACTIVATIONS = {
    "relu": nn.ReLU(inplace=True),
    "hardtanh": nn.ReLU6(),
    "leaky_relu": nn.LeakyReLU(0.3),
    "silu": nn.SiLU(),
    "hardswish": nn.Hardswish(),
    "gelu": nn.GELU(),
    "prelu": nn.PReLU(4),
}
RELUS = ("relu", "hardtanh", "leaky_relu")
LAYERS = {"conv": nn.Conv2d, "conv_transpose": nn.ConvTranspose2d}


def inferred_operators(model, x):
    with ct.report() as report, torch.no_grad():
        assert_close(torch.compile(model.eval(), backend="convgrad")(x), model(x))
    return taken(report)


def penalty(model, run, x):
    x = x.detach().requires_grad_()
    (dx,) = torch.autograd.grad(run(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()], materialize_grads=True)


def assert_same_second_derivatives(model):
    twin, x = copy.deepcopy(model), images()
    assert_close(penalty(model, torch.compile(model, backend="convgrad"), x), penalty(twin, twin, x))


# ---- No norm


@in_both_orders
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_a_bias_an_add_and_an_activation(act, kind, arrange):
    layers = {"conv": LAYERS[kind](4, 4, 3, padding=1), "act": copy.deepcopy(ACTIVATIONS[act])}
    model, x = Program(lambda m, x: m.act(m.conv(x) + x) * 2, **layers), arrange(images() * 4)
    whole = conv(kind, "add", act)
    assert (whole if act in RELUS else conv(kind, "add")) in assert_as_eager(model, x)
    assert inferred_operators(model, x) == {whole}


@pytest.mark.parametrize("act", RELUS)
def test_the_second_derivatives_of_a_chain_without_a_norm(act):
    assert_same_second_derivatives(Program(lambda m, x: m.act(m.conv(x * 4) + x) * 2, act=ACTIVATIONS[act]))


def overwrites_the_result(m, x):
    y = functional.leaky_relu(m.conv(x))
    return y.mul_(-1)


@pytest.mark.parametrize(
    ("body", "operators"),
    [
        (overwrites_the_result, {"conv"}),
        (lambda m, x: functional.relu6(m.conv(x)), {"conv"}),  # which its caller may overwrite
        (lambda m, x: functional.leaky_relu(m.conv(x), -0.5) * 2, {"conv"}),
        (lambda m, x: as_channels_last(x) + m.conv(x), {"conv"}),
        (lambda m, x: m.conv(x).relu(), {conv("conv", "relu")}),
    ],
)
def test_an_activation_is_fused_in_training_only_if_its_result_tells_its_gradient(body, operators):
    assert assert_as_eager(Program(body)) == operators


@pytest.mark.parametrize("trace", [False, True])
def test_a_graph_for_inference_can_still_be_differentiated(trace):
    model, x = Program(lambda m, x: functional.silu(m.conv(x))), images()
    with torch.no_grad():
        graph, inputs = rewritten_graph(model, x)
        run = make_fx(graph)(*inputs) if trace else graph
    weight = next(each for each in inputs if each.shape == model.conv.weight.shape)
    found = torch.autograd.grad(run(*inputs)[0].sum(), weight)
    assert_close(found, torch.autograd.grad(model(x).sum(), model.conv.weight))


# ---- A scale and a shift


def vectors(m):
    return [each.view(1, 4, 1, 1) for each in (m.bn.weight, m.bn.bias, m.bn.running_mean, m.bn.running_var)]


def as_in_detr(m, y):
    weight, bias, mean, var = vectors(m)
    scale = weight * (var + 1e-5).rsqrt()
    return y * scale + (bias - mean * scale)


def as_in_a_textbook(m, y):
    weight, bias, mean, var = vectors(m)
    return weight * ((y - mean) / torch.sqrt(var + 1e-5)) + bias


def in_place(m, y):
    y *= m.bn.weight[:, None, None]
    y -= m.bn.bias[:, None, None]
    return y


SPELLINGS = {
    "DETR": as_in_detr,
    "a textbook": as_in_a_textbook,
    "in place": in_place,
    "addcmul": lambda m, y: torch.addcmul(vectors(m)[1], y, vectors(m)[0]),
    "methods": lambda m, y: vectors(m)[1].add(y.div(vectors(m)[0])),
    "no shift": lambda m, y: y * vectors(m)[0],
}


@in_both_orders
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_scale_and_a_shift(spelling, arrange):
    model = Program(lambda m, x: (SPELLINGS[spelling](m, m.conv(x)) + x).relu())
    assert assert_as_eager(model, arrange(images())) == {unit("conv", "scale_shift", "add", "relu")}


def changes_the_scale_between(m, x):
    scale = m.bn.running_var.view(4, 1, 1).clone()
    y = m.conv(x) - scale
    return y * scale.mul_(2)


@pytest.mark.parametrize(
    ("body", "operators"),
    [
        (lambda m, x: (m.conv(x) + vectors(m)[1]).relu(), {conv("conv", "relu")}),
        (lambda m, x: vectors(m)[1] - m.conv(x), {"conv"}),
        (lambda m, x: vectors(m)[1] / m.conv(x), {"conv"}),
        (lambda m, x: m.conv(x[..., :4]) * m.bn.weight, {"conv"}),  # which runs along the width
        (lambda m, x: (m.conv(x) * vectors(m)[0] + vectors(m)[1]) * vectors(m)[3], {unit("conv", "scale_shift")}),
        (lambda m, x: m.conv(x) * vectors(m)[0].detach().float(), {"conv"}),
        (changes_the_scale_between, {"conv"}),
        (
            lambda m, x: as_in_detr(m, functional.conv_transpose2d(x, m.conv.weight)).relu(),
            {"conv_transpose", "conv", norm("scale_shift", "relu")},
        ),
    ],
)
def test_other_arithmetic_after_a_convolution(body, operators):
    assert assert_as_eager(Program(body)) == operators


def test_an_infinite_scale_gives_infinities():
    model, x = Program(lambda m, x: (m.conv(x) - vectors(m)[2]) / vectors(m)[3] + vectors(m)[1]), images()
    model.bn.running_var[1] = 0
    assert model(x)[:, 1].isinf().all()
    assert inferred_operators(model, x) == {unit("conv", "scale_shift")}


def test_the_second_derivatives_of_a_scale_and_a_shift():
    assert_same_second_derivatives(Program(lambda m, x: as_in_a_textbook(m, m.conv(x)).relu()))


# ---- PReLU and dropout


@in_both_orders
@pytest.mark.parametrize("slopes", [1, 4])
@pytest.mark.parametrize(
    ("body", "operators"),
    [
        (lambda m, x: m.act(x), {"prelu"}),
        (lambda m, x: m.act(m.bn(m.conv(x)) + x), {unit("conv", "batch_norm", "add", "prelu")}),
        (lambda m, x: m.act(m.gn(x)), {norm("group_norm", "prelu")}),
        (lambda m, x: m.act(functional.dropout(functional.instance_norm(x), 0.0)), {norm("instance_norm", "prelu")}),
    ],
)
def test_prelu(body, operators, slopes, arrange):
    model = Program(body, act=nn.PReLU(slopes))
    model.act.weight.detach().sub_(1.5)  # some are negative
    assert assert_as_eager(model, arrange(images())) == operators


def test_the_second_derivatives_of_a_fused_prelu():
    assert_same_second_derivatives(Program(lambda m, x: m.act(m.gn(m.act(m.bn(m.conv(x)) + x))), act=nn.PReLU()))


@in_both_orders
@pytest.mark.parametrize(
    "body", [lambda m, x: m.act(m.bn(m.conv(x)) + x), lambda m, x: m.act(m.gn(x))], ids=["a unit", "a group norm"]
)
def test_the_gradient_of_the_slopes_is_summed_over_many_blocks(body, arrange):
    layers = {"conv": nn.Conv2d(70, 70, 1), "bn": nn.BatchNorm2d(70), "gn": nn.GroupNorm(7, 70), "act": nn.PReLU(70)}
    assert_as_eager(Program(body, **layers), arrange(torch.randn(5, 70, 61, 67, dtype=torch.float64)))


def test_prelu_and_a_residual_block_under_autocast():
    model = Program(lambda m, x: m.act(m.bn(m.conv(y := m.act(x))) + m.conv_z(y)), act=nn.PReLU(4)).float()
    twin, x = copy.deepcopy(model), images().float()
    found, expected = (
        output_and_gradients(torch.autocast("cpu")(run), [x], [each.act.weight])
        for each, run in ((model, torch.compile(model, backend="convgrad")), (twin, twin))
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, rtol=0, atol=0.03 * float(theirs.detach().abs().max()))


def test_a_dropout_is_kept_only_while_it_drops():
    model, x, results = Program(lambda m, x: m.drop(m.bn(m.conv(x))).relu(), drop=nn.Dropout()), images(), []
    twin = copy.deepcopy(model)
    for each, run in (model, torch.compile(model, backend="convgrad")), (twin, twin):
        torch.manual_seed(1)
        results.append(step(each, run, x))
    assert_close(*results)
    assert inferred_operators(model, x) == {unit("conv", "batch_norm", "relu")}


# ---- A residual's second gradient


def sums_of_gradients(model, x):
    """How often the backward pass adds two images."""
    y = torch.compile(model, backend="convgrad")(x.requires_grad_())
    with torch.profiler.profile(record_shapes=True) as profile:
        y.backward(torch.ones_like(y))
    return sum(
        event.name in ("aten::add", "aten::add_") and len(event.input_shapes[0]) == 4 for event in profile.events()
    )


def adds_its_one_channel_to_four(m, x):
    grey = x.mean(1, keepdim=True)
    return functional.conv2d(grey, m.conv.weight[:, :1], padding=1) + grey


BLOCKS = {
    "a unit": lambda m, x: (m.bn_z(m.conv_z(m.bn(m.conv(x)).relu())) + x).relu(),
    "a shortcut": lambda m, x: (m.bn(m.conv(x)) + m.bn_z(m.conv_z(x))).relu(),
    "no norm": lambda m, x: x + m.conv_z(m.conv(x).relu()),
    "an add after the activation": lambda m, x: m.bn(m.conv(x)).relu() + x,
    "an add that broadcasts": adds_its_one_channel_to_four,
    "transposed": lambda m, x: m.conv_z(functional.conv_transpose2d(x, m.conv.weight, padding=1)) + x,
    "a border": lambda m, x: m.conv_z(functional.conv2d(functional.pad(x, (1, 1, 1, 1), "reflect"), m.conv.weight)) + x,
}


@in_both_orders
@pytest.mark.parametrize("name", BLOCKS)
def test_the_second_gradient_of_a_block_is_added_as_the_first_is_stored(name, arrange):
    model = Program(BLOCKS[name])
    assert_as_eager(model, arrange(images()))
    assert sums_of_gradients(model, arrange(images())) == 0


def test_the_count_of_sums_sees_one():
    assert sums_of_gradients(Program(lambda m, x: m.conv_z(m.conv(x).sin()) + x), images()) == 1


@pytest.mark.parametrize("name", BLOCKS)
def test_the_second_derivatives_of_a_block(name):
    assert_same_second_derivatives(Program(BLOCKS[name]))


def test_a_block_gives_only_the_gradients_that_are_asked_for():
    model, x = Program(BLOCKS["a unit"]).eval(), images().requires_grad_()
    compiled = torch.compile(model, backend="convgrad")
    for wanted in x, model.conv.weight, model.conv_z.weight:
        assert_close(*[torch.autograd.grad(run(x).square().sum(), wanted) for run in (compiled, model)])


def test_two_heads_on_one_input_keep_their_own_backward_passes():
    model, x = Program(lambda m, x: (m.conv(x), m.conv_z(x))), images().requires_grad_()
    graph, _ = rewritten_graph(model, x)
    assert not graph.graph.find_nodes(op="call_function", target=operator.getitem)
    found = [torch.autograd.grad(y.sum(), x) for y in reversed(torch.compile(model, backend="convgrad")(x))]
    assert_close(found, [torch.autograd.grad(y.sum(), x) for y in reversed(model(x))])


# ---- A residual's memory in inference


def kept_for_later(m, z):
    return m.conv(m.bn(m.conv(z)) + z) * z


@pytest.mark.parametrize(
    ("block", "overwrites"),
    [
        (lambda m, z: (m.bn(m.conv(m.conv(z).relu())) + z).relu(), True),
        (lambda m, z: m.conv(m.conv(z).relu()) + z, True),
        (lambda m, z: m.conv(z) + z, False),  # which reads z around each pixel that it writes
        (lambda m, z: m.conv(m.conv(m.conv(z)) + z) + m.conv(z), False),
        (kept_for_later, False),
    ],
)
def test_a_block_writes_over_its_input_only_if_nothing_reads_that_later(block, overwrites, calls):
    model = Program(lambda m, x: m.conv_z(block(m, m.conv_z(x))))
    assert_as_eager(model)
    calls.clear()
    inferred_operators(model, images())
    z = calls[0].options["out"]
    assert any(call.options["out"] is z for call in calls[1:]) == overwrites


def test_a_block_never_writes_over_what_its_caller_holds():
    model, x = Program(lambda m, x: m.conv_z(m.conv(m.conv(x)) + x)), as_channels_last(images())
    before = x.clone()
    inferred_operators(model, x)
    assert torch.equal(x, before)


# ---- Chains that are too small


def test_a_chain_of_a_fixed_small_size_is_left_to_pytorch_and_listed(monkeypatch):
    monkeypatch.setattr(thresholds, "_LEAST_TRAINED_PRODUCTS", 1 << 22)
    monkeypatch.setattr(thresholds, "_LEAST_FOR_ONEDNN", 20_481)
    model = Program(lambda m, x: m.conv_z(m.conv(x).relu()))
    assert assert_as_eager(model, images(1)) == set()
    with ct.report() as report:
        torch.compile(model, backend="convgrad")(images(1))
    assert [(entry.operator, entry.reason) for entry in report.entries] == [("conv", thresholds.TOO_SMALL)] * 2
    assert assert_as_eager(model, images(1), options={"algorithm": "direct"}) == {conv("conv", "relu"), "conv"}
    assert assert_as_eager(model, images(2)) == {conv("conv", "relu"), "conv"}
