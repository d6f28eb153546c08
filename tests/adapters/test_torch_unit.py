"""ResnetUnit against the separate layers that it is made of."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from convgrad.torch import ResnetUnit
from support.tensors import as_channels_last, assert_same_layers, leaves, output_and_gradients


class Separate(nn.Module):
    def __init__(self, unit):
        super().__init__()
        self.unit = copy.deepcopy(unit)

    def forward(self, x, z=None):
        unit = self.unit
        y = unit.bn(unit.conv(x))
        if z is not None:
            y = y + (z if unit.conv_z is None else unit.bn_z(unit.conv_z(z)))
        return y.relu() if unit.act else y


def pair(axes, kernel, conv_options=(), bn_options=()):
    conv = getattr(nn, f"Conv{axes}d")(4, 6, kernel, **{"stride": 2, "padding": kernel // 2} | dict(conv_options))
    bn = getattr(nn, f"BatchNorm{axes}d")(6, **dict(bn_options))
    for tensor in (*bn.parameters(), bn.running_mean, bn.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 1.5)
    return nn.Sequential(conv, bn).double()


def compare_through_modes(unit, inputs):
    separate = Separate(unit)
    for training in True, True, False:
        assert_same_layers(unit.train(training), separate.train(training), *inputs)
    with torch.no_grad():
        assert_close(unit(*inputs), separate(*inputs))


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
@pytest.mark.parametrize("act", ["relu", None])
@pytest.mark.parametrize("residual", ["none", "added", "shortcut"])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_every_form(calls, axes, residual, act, arrange):
    shortcut = pair(axes, 1, bn_options={"momentum": 0.3}) if residual == "shortcut" else None
    unit = ResnetUnit.from_modules(*pair(axes, 3), shortcut=shortcut, act=act)
    x = (2, 4, *[5] * axes)
    shapes = {"none": [x], "added": [x, (2, 6, *[3] * axes)], "shortcut": [x, x]}[residual]
    compare_through_modes(unit, [arrange(tensor) for tensor in leaves(*shapes)])
    assert [call.options["mode"] for call in calls[::2]] == ["train", "train", "frozen", "infer"]


@pytest.mark.parametrize(
    ("conv_options", "bn_options"),
    [
        ({"bias": False, "groups": 2, "dilation": 2}, {"momentum": None}),
        ({"padding_mode": "reflect"}, {"affine": False, "eps": 0.1}),
        ({"padding": "same", "stride": 1}, {"track_running_stats": False}),
        ({}, {"bias": False, "momentum": 1.0}),
    ],
)
def test_the_options_of_the_layers(calls, conv_options, bn_options):
    compare_through_modes(ResnetUnit.from_modules(*pair(2, 3, conv_options, bn_options)), leaves((2, 4, 6, 5)))
    assert set(calls.names) == {"resnet_unit", "resnet_unit_grad"}


def test_what_cannot_be_fused_runs_as_separate_layers(calls):
    other_eps = ResnetUnit.from_modules(*pair(2, 3), shortcut=pair(2, 1, bn_options={"eps": 0.1}))
    compare_through_modes(other_eps, leaves((2, 4, 5, 5), (2, 4, 5, 5)))
    hooked = ResnetUnit.from_modules(*pair(2, 3))
    hooked.conv.register_forward_hook(lambda layer, x, y: y.square())
    compare_through_modes(hooked, leaves((2, 4, 5, 5)))
    half_frozen = ResnetUnit.from_modules(*pair(2, 3), shortcut=pair(2, 1).eval())
    assert_same_layers(half_frozen, Separate(half_frozen), *leaves((2, 4, 5, 5), (2, 4, 5, 5)))
    plain = ResnetUnit.from_modules(*pair(2, 3))
    assert_same_layers(plain, Separate(plain), *leaves((0, 4, 5, 5)))
    assert "resnet_unit" not in calls.names


def test_one_tensor_as_input_and_residual():
    unit = ResnetUnit(3, 3, (3,), padding=1, dtype=torch.float64)
    separate, inputs = Separate(unit), leaves((2, 3, 5))
    assert_close(*(output_and_gradients(lambda x, f=f: f(x, x), inputs) for f in (unit, separate)))


def test_it_shares_parameters_and_mode_with_its_layers():
    conv, bn = pair(2, 3).eval()
    unit = ResnetUnit.from_modules(conv, bn)
    assert not unit.training
    assert list(map(id, unit.parameters())) == list(map(id, (*conv.parameters(), *bn.parameters())))
    unit.train()(*leaves((2, 4, 5, 5))).sum().backward()
    assert bn.num_batches_tracked == 1
    assert conv.weight.grad is not None


def test_its_stored_form():
    unit = ResnetUnit(2, 3, 3, momentum=0.2)
    statistics = ["bn.running_mean", "bn.running_var", "bn.num_batches_tracked"]
    assert list(unit.state_dict()) == ["conv.weight", "bn.weight", "bn.bias", *statistics]
    stored, x = pickle.dumps(unit, 2), torch.randn(2, 2, 4, 4)
    assert b"cconvgrad.torch\nResnetUnit\n" in stored
    assert_close(pickle.loads(stored)(x), unit(x))


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(calls, autocast):
    unit = ResnetUnit(8, 8, 3, padding=1, act=None)
    separate, (x, z) = Separate(unit), leaves((4, 8, 6, 6), (4, 8, 6, 6), dtype=torch.float32)
    exact = [*output_and_gradients(separate, [x, z], list(separate.parameters())), *separate.buffers()]
    if not autocast:
        unit, x, z = unit.bfloat16(), x.bfloat16(), z.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        results = [*output_and_gradients(unit, [x, z], list(unit.parameters())), *unit.buffers()]
    assert results[0].dtype == torch.bfloat16
    assert calls.names == ["resnet_unit", "resnet_unit_grad"]
    for result, expected in zip(results, exact, strict=True):
        assert (result.float() - expected).norm() <= 0.04 * expected.float().norm()


def test_only_the_gradients_that_are_asked_for_are_computed(calls):
    unit, (x,) = ResnetUnit(2, 2, 1, dtype=torch.float64), leaves((2, 2, 3, 3))
    unit(x.detach(), x).sum().backward(inputs=[x, unit.bn.bias])
    assert calls[1].options["wrt"] == ("bias", "z")


def test_its_state_lives_as_long_as_the_graph_is_usable():
    y = ResnetUnit(2, 2, 1)(torch.randn(2, 2, 3, 3))
    state = weakref.ref(y.grad_fn.state)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    gc.collect()
    assert state() is None
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


def test_checkpointing():
    unit, inputs = ResnetUnit(2, 2, 1, dtype=torch.float64), leaves((2, 2, 3, 3))
    for reentrant in False, True:
        (x,) = inputs = [inputs[0].detach().requires_grad_()]
        checkpoint(unit, x, use_reentrant=reentrant).square().sum().backward()
        assert_close(x.grad, torch.autograd.grad(unit(x).square().sum(), x)[0])


def test_a_change_before_the_backward_pass_is_noticed():
    unit = ResnetUnit(2, 2, 1)
    y = unit(torch.randn(2, 2, 3, 3))
    nn.init.zeros_(unit.conv.weight)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_a_storage_that_moves_before_the_backward_pass_is_noticed():
    unit = ResnetUnit(2, 2, 1)
    y = unit(torch.randn(2, 2, 3, 3))
    unit.conv.weight.untyped_storage().resize_(1 << 20)
    with pytest.raises(RuntimeError, match="moved"):
        y.sum().backward()


def test_double_backward_is_refused():
    (x,) = leaves((2, 2, 3, 3), dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(ResnetUnit(2, 2, 1)(x).sum(), x, create_graph=True)


def test_bad_arguments_are_named_and_change_nothing():
    conv, bn = pair(2, 3)
    unit, (x,) = ResnetUnit.from_modules(conv, bn), leaves((2, 4, 5, 5))
    before = copy.deepcopy(unit.state_dict())
    for call, error, words in [
        (lambda: ResnetUnit.from_modules(bn, conv), TypeError, "conv is of type BatchNorm2d"),
        (lambda: ResnetUnit.from_modules(conv, nn.SyncBatchNorm(6)), TypeError, "bn is of type SyncBatchNorm"),
        (lambda: ResnetUnit.from_modules(conv, nn.BatchNorm2d(5)), ValueError, "6 features"),
        (lambda: ResnetUnit.from_modules(conv, bn, shortcut=conv), TypeError, "shortcut"),
        (lambda: ResnetUnit.from_modules(conv, bn, act="gelu"), ValueError, "act"),
        (lambda: ResnetUnit.from_modules(conv, bn, shortcut=pair(2, 1))(x), ValueError, "z is None"),
        (lambda: unit(x, x), ValueError, "z has shape"),
        (lambda: unit(x[:1, :, :1, :1]), ValueError, "one value"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert_close(unit.state_dict(), before)
