"""``torch.compile(model, backend="convgrad")`` against the same model run eagerly."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import convgrad.torch as ct
from support.processes import python_output
from support.tensors import as_channels_last, output_and_gradients, taken
from support.torch_programs import BLOCK, Program, assert_as_eager, block, images, norm, step, unit

pytestmark = [
    pytest.mark.usefixtures("any_size", "fresh_compiler"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


ACTIVATIONS = {
    "relu": lambda y: y.relu_(),
    "relu6": functional.relu6,
    "hardtanh": nn.ReLU6(inplace=True),
    "leaky_relu": nn.LeakyReLU(0.3),
    "silu": nn.SiLU(inplace=True),
    "hardswish": nn.Hardswish(),
    "gelu": nn.GELU(),
}


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_residual_block(axes, arrange):
    assert assert_as_eager(Program(block, axes), arrange(images(axes=axes)), fullgraph=True) == BLOCK


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_every_activation(act):
    activate = ACTIVATIONS[act]
    found = assert_as_eager(Program(lambda m, x: activate(m.gn(activate(m.bn(m.conv(x)))))))
    assert found == {unit("conv", "batch_norm", act), norm("group_norm", act)}


def overwrites_the_input_of_a_pad(m, x):
    x = x * 2
    x += m.bn(m.conv_z(functional.pad(x, (1, 0, 0, 1))))[..., 1:, 1:]
    return x


def overwrites_x_before_the_add(m, x):
    x = x * 2
    y = m.bn(m.conv(functional.pad(x, (0, 0))))
    x.mul_(3)
    return (y + x).relu()


def overwrites_z_after_a_smooth_activation(m, x):
    z = x * 2
    return functional.silu(m.bn(m.conv(x)) + z) + z.mul_(3)


def overwrites_z_before_the_activation(m, x):
    y, z = m.bn(m.conv(x)), m.gn(x)
    y += z
    return z.relu_() * y.relu()


def on_views_of_one_buffer(m, x):
    def normalize(y, first):
        mean, var = m.bn.running_mean[first:], m.bn.running_var[first:]
        return functional.batch_norm(y[:, : 4 - first], mean, var, training=m.training, momentum=0.5)

    y = functional.batch_norm(m.conv(x), m.bn.running_mean[:], m.bn.running_var[:], m.bn.weight, m.bn.bias, m.training)
    return y + torch.cat([normalize(x, 2)] * 2, 1)


def overwrites_the_input_of_an_even_kernel(m, x):
    x = x * 2
    x += functional.conv2d(x, m.conv.weight[..., :2], padding="same")
    return x


def adds_into_z(m, x):
    z = x * 2
    view = z[:]
    z += m.bn(m.conv(x))
    return view


def adds_a_transposed_z(m, x):
    z = x.mT.contiguous().mT
    return m.gn(x).add(z)


def keeps_the_name_of_the_norm(m, x):
    y = m.bn(m.conv(x))
    y.relu_()
    return y * 2


def breaks_the_graph(m, x):
    y = m.conv(x)
    torch._dynamo.graph_break()
    return m.bn(y).relu()


def stops_gradients_between(m, x):
    y = m.conv(x)
    with torch.no_grad():
        y = m.bn(y)
    return y * x


PLAIN = unit("conv", "batch_norm")
PROGRAMS = {
    "zero padding": (lambda m, x: m.bn(m.conv(nn.ZeroPad2d((0, 2, 1, 0))(x))), {unit("pad", "conv", "batch_norm")}),
    "padding of ones": (lambda m, x: m.bn(m.conv(functional.pad(x, (1, 1), value=1.0))), {PLAIN}),
    "reflection": (lambda m, x: m.bn(m.conv(functional.pad(x, (1, 1, 1, 1), "reflect"))), {PLAIN}),
    "cropping": (lambda m, x: m.bn(m.conv(functional.pad(x, (1, -1)))), {norm("batch_norm")}),
    "padded channels": (lambda m, x: m.conv(functional.pad(x[:, :3], (0, 0, 0, 0, 0, 1))), set()),
    "an even kernel": (lambda m, x: functional.conv2d(x, m.conv.weight[..., :2], padding="same"), {"conv"}),
    "transposed": (
        lambda m, x: m.bn(functional.conv_transpose2d(x, m.conv.weight, m.conv.bias, 2, 1, 1)),
        {"conv_transpose", "conv", norm("batch_norm")},
    ),
    "no batch": (lambda m, x: m.conv(x[0]), set()),
    "a convolution used twice": (lambda m, x: m.bn(y := m.conv(x)) * y, {"conv", norm("batch_norm")}),
    "a norm used twice": (lambda m, x: (y := m.bn(m.conv(x))).relu() * y, {PLAIN}),
    "a norm added to itself": (lambda m, x: (y := m.bn(m.conv(x))) + y, {PLAIN}),
    "one norm in both terms": (
        lambda m, x: m.bn(m.conv(x)) + m.bn(m.conv_z(x)),
        {PLAIN, unit("conv", "batch_norm", "add")},
    ),
    "statistics read between": (  # which only training changes
        lambda m, x: m.bn(m.conv(x)) + m.bn.running_mean.view(4, 1, 1) * x,
        {PLAIN, unit("conv", "batch_norm", "add")},
    ),
    "z first": (lambda m, x: (x + m.bn(m.conv(x))).relu(), {unit("conv", "batch_norm", "add", "relu")}),
    "z first in another format": (lambda m, x: as_channels_last(x) + m.gn(x), set()),
    "z last in another format": (adds_a_transposed_z, {norm("group_norm", "add")}),
    "a broadcast term": (lambda m, x: m.bn(m.conv(x)) + x[:, :, :1], {PLAIN}),
    "a scaled term": (lambda m, x: torch.add(m.bn(m.conv(x)), x, alpha=2), {PLAIN}),
    "a narrower term": (lambda m, x: m.bn(m.conv(x)) + x.detach().float(), {PLAIN}),
    "another hardtanh": (lambda m, x: functional.hardtanh(m.gn(x), 0.5, 6.0), {norm("group_norm")}),
    "gelu by tanh": (lambda m, x: functional.gelu(m.gn(x), approximate="tanh"), {norm("group_norm")}),
    "a group norm's residual": (lambda m, x: functional.relu6(m.gn(x) + x), {norm("group_norm", "add", "relu6")}),
    "instance norm": (
        lambda m, x: functional.leaky_relu(functional.instance_norm(as_channels_last(x), weight=m.gn.weight)),
        {norm("instance_norm", "leaky_relu")},
    ),
    "a bare batch norm": (
        lambda m, x: functional.batch_norm(m.conv(x), None, None, training=True).relu(),
        {"conv", norm("batch_norm", "relu")},
    ),
    "features": (
        lambda m, x: functional.batch_norm(x[:, :, 0, 0] * 2, m.bn.running_mean, m.bn.running_var, training=True),
        {norm("batch_norm")},
    ),
    "a checkpoint": (
        lambda m, x: checkpoint(lambda x: m.gn(m.conv(x)).relu(), x, use_reentrant=False),
        {"conv", norm("group_norm", "relu")},
    ),
    "vmap": (lambda m, x: torch.vmap(lambda x: m.gn(m.conv(x[None])).relu())(x), set()),
    "pad then overwrite": (overwrites_the_input_of_a_pad, {unit("pad", "conv", "batch_norm")}),
    "overwrite then add": (overwrites_x_before_the_add, {unit("pad", "conv", "batch_norm")}),
    "silu then overwrite": (overwrites_z_after_a_smooth_activation, {unit("conv", "batch_norm", "add", "silu")}),
    "add then overwrite": (overwrites_z_before_the_activation, {unit("conv", "batch_norm", "add"), norm("group_norm")}),
    "views of one buffer": (on_views_of_one_buffer, {PLAIN, unit("conv", "batch_norm", "add")}),
    "an even kernel then overwrite": (overwrites_the_input_of_an_even_kernel, {"conv"}),
    "adding into z": (adds_into_z, {PLAIN}),
    "an unused in-place result": (keeps_the_name_of_the_norm, {PLAIN}),
    "a graph break": (breaks_the_graph, {"conv", norm("batch_norm", "relu")}),
    "no_grad between": (stops_gradients_between, {"conv", norm("batch_norm")}),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_fuses_only_what_is_safe(name):
    body, operators = PROGRAMS[name]
    assert assert_as_eager(Program(body)) == operators


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_other_batch_norms(options):
    model = Program(lambda m, x: m.bn(m.conv(x)).relu(), bn=nn.BatchNorm2d(4, **options))
    assert assert_as_eager(model, images(), images())


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_batch_sizes(dynamic):
    model = Program(lambda m, x: m.act(block(m, m.pad(x)[..., 1:])), pad=nn.ZeroPad2d(1), act=nn.ReLU6())
    assert assert_as_eager(model, images(3), images(5), images(2), dynamic=dynamic) == BLOCK


def test_numbers_that_become_inputs_are_checked_on_each_call():
    model = Program(lambda m, x: m.act(m.bn(m.conv(m.pad(x)))), pad=nn.ConstantPad2d(1, 0.0), act=nn.ReLU6())
    assert assert_as_eager(model, dynamic=True) == {unit("pad", "conv", "batch_norm", "hardtanh")}
    model.pad.value, model.act.max_val = 2.0, 1.0
    assert not any("hardtanh" in name or "pad" in name for name in assert_as_eager(model, dynamic=True))


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_border_is_folded_into_its_convolution(mode, arrange):
    model = Program(lambda m, x: m.bn(m.conv(x)).relu(), conv=nn.Conv2d(4, 4, 3, padding=(2, 1), padding_mode=mode))
    assert assert_as_eager(model, arrange(images())) == {"conv", norm("batch_norm", "relu")}
    compiled, x = torch.compile(model, backend="convgrad"), images()
    compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert not [event.name for event in profile.events() if "pad" in event.name]


def test_a_border_inside_zeros_stays_apart():
    assert assert_as_eager(Program(lambda m, x: m.conv(functional.pad(x, (1, 2, 0, 1), "reflect")))) == {"conv"}


def test_the_input_of_a_pad_may_be_overwritten_after_the_graph():
    model, x = Program(lambda m, x: m.bn(m.conv(functional.pad(x, (1, 1))))), images()
    expected = torch.autograd.grad(model(x).sin().sum(), model.conv.weight)
    y = torch.compile(model, backend="convgrad")(x)
    x.zero_()
    assert_close(torch.autograd.grad(y.sin().sum(), model.conv.weight), expected)


@pytest.mark.parametrize("convert", [lambda model: torch.autocast("cpu")(model), lambda model: model.bfloat16()])
def test_bfloat16(convert):
    model = Program(lambda m, x: functional.silu(m.gn(m.bn(m.conv(x))))).float()
    twin, x = copy.deepcopy(model), images().bfloat16()
    with ct.report() as report:
        found = output_and_gradients(torch.compile(convert(model), backend="convgrad"), [x], [model.conv.weight])
    for ours, theirs in zip(found, output_and_gradients(convert(twin), [x], [twin.conv.weight]), strict=True):
        assert_close(ours, theirs, rtol=0, atol=0.03 * float(theirs.detach().abs().max()))
    assert_close(model.bn.running_mean, twin.bn.running_mean, rtol=0.02, atol=0)
    assert norm("group_norm", "silu") in taken(report)


def deep(m, x):
    return functional.leaky_relu(m.gn(functional.silu(m.bn(m.conv(x)))) + m.bn_z(m.conv_z(x)).relu(), 0.3)


def penalty(model, run, x):
    (dx,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()], materialize_grads=True)


def batched(model, run, x):
    y = run(x)
    return torch.autograd.grad(y, [x, model.bn.weight], torch.stack([y.sin(), y.cos()]).detach(), is_grads_batched=True)


def restrided(model, run, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().contiguous(), lambda tensor: tensor):
        return step(model, run, as_channels_last(x))


def forward_mode(model, run, x):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(run(torch.autograd.forward_ad.make_dual(x, x.cos()))))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("use", [penalty, batched, restrided, forward_mode])
def test_other_uses_of_autograd(use, training):
    model, x = Program(deep).train(training), images().requires_grad_()
    twin = copy.deepcopy(model)
    with ct.report() as report:
        found = use(model, torch.compile(model, backend="convgrad"), x)
    expected = (partial(step, twin, twin, as_channels_last(x)) if use is restrided else partial(use, twin, twin, x))()
    assert_close(found, expected, rtol=1e-8, atol=1e-8)
    assert report.entries or (use is forward_mode and torch.__version__ >= "2.14")  # its compiler may skip such a frame


def test_a_checkpoint_keeps_its_random_numbers():
    def dropped(m, x):
        return checkpoint(lambda x: functional.dropout(m.bn(m.conv(x))).sin(), x, use_reentrant=False)

    model, x, results = Program(dropped), images(), []
    twin = copy.deepcopy(model)
    for each, run in (model, torch.compile(model, backend="convgrad", fullgraph=True)), (twin, twin):
        torch.manual_seed(1)
        results.append(step(each, run, x))
    assert_close(*results)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True)], ids=str)
def test_a_checkpoint_may_update_statistics_and_be_used_twice(layer):
    def twice(m, x):
        for _ in range(2):
            x = checkpoint(lambda x: m.bn(m.conv(x)).sin(), x, use_reentrant=False)
        return x

    assert assert_as_eager(Program(twice, bn=layer))


def test_a_checkpoint_runs_again_under_a_mode():
    model, x = Program(lambda m, x: checkpoint(partial(block, m), x, use_reentrant=False).sin()).eval(), images()
    expected = torch.autograd.grad(model(x).sum(), model.conv.weight)
    loss = torch.compile(model, backend="convgrad")(x).sum()
    with FlopCounterMode(display=False):
        loss.backward()
    assert_close((model.conv.weight.grad,), expected)


@pytest.mark.parametrize("act", ["relu", "silu"])
def test_the_biases_may_change_before_the_backward_pass(act):
    model, x = Program(lambda m, x: getattr(functional, act)(m.bn(m.conv(x)))), images()
    expected = torch.autograd.grad(model(x).square().sum(), model.conv.weight)
    loss = torch.compile(model, backend="convgrad")(x).square().sum()
    with torch.no_grad():
        model.bn.bias.add_(1), model.conv.bias.add_(1)
    assert_close(torch.autograd.grad(loss, model.conv.weight), expected)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("where", ["x", "conv.bias", "bn.bias", "conv_z.weight"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_and_inf_go_where_eager_pytorch_takes_them(value, where, training):
    model, x = Program(block).train(training), images()
    (x if where == "x" else model.get_parameter(where)).detach().view(-1)[1] = value
    twin = copy.deepcopy(model)
    results = step(model, torch.compile(model, backend="convgrad"), x), step(twin, twin, x)
    # A sum of infinities of both signs is NaN or not by its order.
    found, expected = ([each.where(each.isfinite(), -1) for each in result if each is not None] for result in results)
    assert_close(found, expected)


def test_one_value_per_channel_raises_the_error_of_pytorch():
    with pytest.raises(Exception, match="Expected more than 1 value per channel"):
        torch.compile(Program(block), backend="convgrad")(images()[:1, :, :1, :1])


def test_a_whole_compiled_step_beside_enable():
    model = Program(block)
    twin, x = copy.deepcopy(model), images()
    twin(x).square().sum().backward()
    with ct.enable(), ct.report() as report:
        torch.compile(lambda: model(x).square().sum().backward(), backend="convgrad")()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert taken(report) == BLOCK | {name.replace("unit", "unit_grad") for name in BLOCK}


def test_options(calls):
    step(model := Program(block), torch.compile(model, backend="convgrad", options={"algorithm": "direct"}), images())
    assert [call.options["algorithm"] for call in calls] == ["direct"] * 4
    for options in {"algorithm": "fastest"}, {"fuse": True}:
        torch.compiler.reset()
        with pytest.raises(Exception, match=r"ValueError: (algorithm is 'fastest'|options has \['fuse'\])"):
            torch.compile(model, backend="convgrad", options=options)(images())


def test_it_needs_no_import_and_no_compiler():
    program = """
        import os, sys, torch
        os.environ["PATH"] = os.environ["CXX"] = ""
        model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU())
        print("convgrad" in sys.modules, end=" ")
        y = torch.compile(model, backend="convgrad")(torch.ones(2, 8, 9, 9))
        print(y.grad_fn.name())
    """
    assert python_output(program) == "False convgrad::resnet_unitBackward"
