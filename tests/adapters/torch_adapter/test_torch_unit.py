"""ResnetUnit against the separate layers that it is made of."""

import copy
import inspect
import pickle
import weakref
from functools import partial, wraps

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from convgrad.torch import ResnetUnit, accelerate, report, restore
from support.processes import python_output
from support.tensors import (
    LAZY_FORMS,
    as_channels_last,
    assert_same_layers,
    leaves,
    output_and_gradients,
    spelled_out,
    taken,
)
from support.torch_units import ACTIVATIONS, Separate, pair, unit_and_inputs, unit_with_shortcut

RESIDUALS = ["none", "added", "shortcut"]

needs_norms_without_bias = pytest.mark.skipif(
    "bias" not in inspect.signature(nn.BatchNorm2d).parameters, reason="this PyTorch's batch norms always have a bias"
)


def compare_through_modes(unit, inputs):
    separate = Separate(unit)
    for training in True, True, False:
        assert_same_layers(unit.train(training), separate.train(training), *inputs)
    with torch.no_grad():
        assert_close(unit(*inputs), separate(*inputs))


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
@pytest.mark.parametrize("act", ["relu", None])
@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_every_form(calls, axes, residual, act, arrange):
    shortcut = pair(axes, 1, bn_options={"momentum": 0.3}) if residual == "shortcut" else None
    unit = ResnetUnit.from_modules(*pair(axes, 3), shortcut=shortcut, act=act)
    x = (2, 4, *[5] * axes)
    shapes = {"none": [x], "added": [x, (2, 6, *[3] * axes)], "shortcut": [x, x]}[residual]
    compare_through_modes(unit, [arrange(tensor) for tensor in leaves(*shapes)])
    assert [call.options["mode"] for call in calls[::2]] == ["train", "train", "frozen", "infer"]


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_every_activation(calls, act, residual, arrange):
    unit, inputs = unit_and_inputs(residual, act=act, slope=0.3)
    compare_through_modes(unit, list(map(arrange, inputs)))
    assert {(call.name.removesuffix("_grad"), call.options["act"]) for call in calls} == {("resnet_unit", act)}


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_every_activation_of_a_unit_that_cannot_fuse(calls, act):
    unit, inputs = unit_and_inputs("added", act=act, slope=0.3)
    unit.bn.register_forward_hook(lambda *_: None)
    compare_through_modes(unit, inputs)
    assert "resnet_unit" not in calls.names


def test_the_slope_is_shown_and_survives_pickling():
    unit = pickle.loads(pickle.dumps(ResnetUnit(1, 1, 1, act="leaky_relu", slope=0.25, eps=0.5).eval()))
    assert unit.extra_repr() == "act='leaky_relu', slope=0.25"
    assert unit(torch.zeros(1, 1, 1, 1), torch.full((1, 1, 1, 1), -8.0)).item() == -2


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_smooth_activation_lets_the_biases_change_before_the_backward_pass(create_graph):
    unit, inputs = unit_and_inputs("shortcut", act="silu")
    unit.conv.bias = unit.conv_z.bias = None
    expected, loss = torch.autograd.grad(Separate(unit)(*inputs).sum(), inputs), unit(*inputs).sum()
    with torch.no_grad():
        unit.bn.bias.add_(1), unit.bn_z.bias.add_(1)
    assert_close(torch.autograd.grad(loss, inputs, create_graph=create_graph), expected)


def test_a_smooth_activation_notices_a_change_of_the_added_residual():
    unit, (x, z) = unit_and_inputs("added", act="gelu")
    y = unit(x, z := z * 1)
    z.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("act", [None, "leaky_relu", "silu"])
def test_the_route_of_cuda_tensors_gives_the_same_bits(monkeypatch, act, residual, training):
    def results():
        twin = copy.deepcopy(unit).train(training)
        return [*output_and_gradients(twin, inputs, list(twin.parameters())), *twin.buffers()]

    unit, inputs = unit_and_inputs(residual, act=act, slope=0.3)
    through_the_table = results()
    monkeypatch.setattr("convgrad.torch._ops.unit_kernels._suits_bridge", lambda _: False)
    monkeypatch.setattr("convgrad.torch._ops.operator._plans", {})
    monkeypatch.delattr("convgrad.torch._bridge.Kernel")
    assert_close(results(), through_the_table, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("conv_options", "bn_options"),
    [
        ({"bias": False, "groups": 2, "dilation": 2}, {"momentum": None}),
        ({"padding_mode": "reflect"}, {"affine": False, "eps": 0.1}),
        ({"padding": "same", "stride": 1}, {"track_running_stats": False}),
        pytest.param({}, {"bias": False, "momentum": 1.0}, marks=needs_norms_without_bias),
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


@pytest.mark.parametrize("checkpointed", [False, True])
def test_its_state_is_freed_with_the_saved_tensors(calls, checkpointed):
    unit, x = ResnetUnit(2, 2, 1), torch.randn(2, 2, 3, 3, requires_grad=True)
    y = checkpoint(lambda x: unit(x * 2), x, use_reentrant=False) if checkpointed else unit(x * 2)
    tensors = calls[0].operands.x, *calls[0].options["state"].values()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del tensors
    calls.clear()
    assert [storage() is None for storage in storages] == [checkpointed] * 5
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    calls.clear()
    assert all(storage() is None for storage in storages)
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


def scattered(tensor):
    """A copy with gaps, and its axes in the opposite order in memory."""
    axes = list(range(tensor.ndim))[::-1]
    return torch.stack([tensor.permute(axes)] * 2, -1)[..., 0].permute(axes)


def under_hooks(pack, function, x):
    with saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(x)


WAYS_TO_SAVE = {
    "clones": partial(under_hooks, torch.clone),
    "contiguous copies": partial(under_hooks, partial(torch.clone, memory_format=torch.contiguous_format)),
    "scattered copies": partial(under_hooks, scattered),
    "checkpoint": partial(checkpoint, use_reentrant=False),
}


@pytest.mark.parametrize("arrange", [torch.clone, as_channels_last])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("save", WAYS_TO_SAVE.values(), ids=list(WAYS_TO_SAVE))
def test_an_input_may_be_overwritten_once_it_is_saved_elsewhere(calls, save, training, arrange):
    def block(layer, x):
        h = x * 1
        h += layer(h, h)
        return h

    layers = [nn.Conv2d(6, 6, kernel, padding="same").double() for kernel in (3, 1)]
    unit = ResnetUnit.from_modules(layers[0], pair(2, 1)[1], shortcut=(layers[1], pair(2, 1)[1])).train(training)
    inputs = [arrange(*leaves((2, 6, 5, 4)))]
    results = [
        output_and_gradients(partial(save, partial(block, layer)), inputs, list(layer.parameters()))
        for layer in (Separate(unit), unit)
    ]
    assert_close(*results)
    assert calls.names[-1] == "resnet_unit_grad"


def test_reentrant_checkpointing():
    unit, (x,) = ResnetUnit(2, 2, 1, dtype=torch.float64), leaves((2, 2, 3, 3))
    checkpoint(unit, x, use_reentrant=True).square().sum().backward()
    assert_close(x.grad, torch.autograd.grad(Separate(unit)(x).square().sum(), x)[0])


def test_the_output_and_an_added_residual_may_be_overwritten():
    def block(layer, x):
        z = x * 1
        y = layer(x, z)
        return y.add_(z.mul_(2))

    unit, inputs = ResnetUnit(2, 2, 1, act=None, dtype=torch.float64), leaves((2, 2, 3, 3))
    assert_close(*(output_and_gradients(partial(block, layer), inputs) for layer in (Separate(unit), unit)))


def test_a_change_before_the_backward_pass_is_noticed():
    unit = ResnetUnit(2, 2, 1)
    y = unit(torch.randn(2, 2, 3, 3))
    nn.init.zeros_(unit.conv.weight)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_a_storage_may_move_before_the_backward_pass():
    """FSDP frees a parameter's storage after the forward pass, and fills a new one."""
    unit, (x,) = ResnetUnit(2, 2, 1, dtype=torch.float64), leaves((2, 2, 3, 3))
    expected = torch.autograd.grad(Separate(unit)(x).square().sum(), x)
    y = unit(x)
    unit.conv.weight.untyped_storage().resize_(1 << 20)
    assert_close(torch.autograd.grad(y.square().sum(), x), expected)


class DoublingNorm(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


class DoublingConv(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


def squared(method):
    return wraps(method)(lambda *arguments: method(*arguments).square())


def patch(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, squared(getattr(owner, name)))


def on_top(layer, **members):
    layer.__class__ = type("OnTop", (type(layer),), members)


# Each takes a unit, the ending of one branch's names, and monkeypatch.
CHANGES = {
    "SyncBatchNorm": lambda unit, end, _: setattr(unit, f"bn{end}", nn.SyncBatchNorm(6).double()),
    "GroupNorm": lambda unit, end, _: setattr(unit, f"bn{end}", nn.GroupNorm(2, 6).double()),
    "Identity": lambda unit, end, _: setattr(unit, f"bn{end}", nn.Identity()),
    "a norm's subclass": lambda unit, end, _: setattr(unit, f"bn{end}", DoublingNorm(6).double()),
    "a convolution's subclass": lambda unit, end, _: setattr(unit, f"conv{end}", DoublingConv(4, 6, 1, 2).double()),
    "Sequential": lambda unit, end, _: setattr(unit, f"conv{end}", pair(2, 3)),
    "a parametrization": lambda unit, end, _: parametrizations.spectral_norm(getattr(unit, f"conv{end}")),
    "a class on top": lambda unit, end, _: on_top(getattr(unit, f"conv{end}"), __call__=squared(nn.Conv2d.forward)),
    "a norm's forward": lambda unit, end, patcher: patch(getattr(unit, f"bn{end}"), "forward", patcher),
    "a forward": lambda unit, end, patcher: patch(getattr(unit, f"conv{end}"), "forward", patcher),
    "a _conv_forward": lambda unit, end, patcher: patch(getattr(unit, f"conv{end}"), "_conv_forward", patcher),
    "a hook": lambda unit, end, _: getattr(unit, f"bn{end}").register_forward_pre_hook(lambda _, x: x[0].square()),
}


@pytest.mark.parametrize("switch", [restore, accelerate])
@pytest.mark.parametrize("end", ["", "_z"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_layer_that_was_changed_is_run(calls, monkeypatch, change, end, switch):
    unit = unit_with_shortcut()
    separate = Separate(unit)
    for each in switch(unit), separate.unit:
        torch.manual_seed(1)
        change(each, end, monkeypatch)
    assert_same_layers(unit, separate, *leaves((2, 4, 5, 5), (2, 4, 5, 5)))
    assert "resnet_unit" not in calls.names


@pytest.mark.parametrize("switch", [restore, accelerate])
@pytest.mark.parametrize(
    ("owner", "name"), [(nn.Conv2d, "forward"), (nn.Conv2d, "_conv_forward"), (nn.BatchNorm2d.__base__, "forward")]
)
def test_a_patched_class_is_run(monkeypatch, owner, name, switch):
    unit = unit_with_shortcut()
    separate = Separate(unit)
    switch(unit)
    patch(owner, name, monkeypatch)
    assert_same_layers(unit, separate, *leaves((2, 4, 5, 5), (2, 4, 5, 5)))


def test_a_class_that_was_patched_before_the_import_is_run():
    code = """
import functools, torch
torch.nn.BatchNorm2d.forward = functools.wraps(torch.nn.BatchNorm2d.forward)(lambda self, x: torch.full_like(x, 7))
import convgrad.torch
print(convgrad.torch.ResnetUnit(1, 1, 1)(torch.randn(2, 1, 2, 2)).unique().tolist())
"""
    assert python_output(code) == "[7.0]"


@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        ("forward", lambda _, x, y: y.square()),
        ("forward_pre", lambda _, x: x[0].square()),
        ("full_backward", lambda _, dx, dy: (2 * dx[0],)),
        ("full_backward_pre", lambda _, dy: (2 * dy[0],)),
    ],
)
def test_a_global_hook_is_run(monkeypatch, kind, hook):
    def on_batch_norms(layer, *arguments):
        return hook(layer, *arguments) if isinstance(layer, nn.BatchNorm2d) else None

    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # a hook's removal leaves it set
    unit = ResnetUnit.from_modules(*pair(2, 3))
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(on_batch_norms):
        assert_same_layers(unit, Separate(unit), *leaves((2, 4, 5, 5)))


def test_a_batch_norm_of_another_rank_raises_its_error():
    unit = ResnetUnit(2, 2, 1)
    unit.bn = nn.BatchNorm3d(2)
    with pytest.raises(ValueError, match="expected 5D input"):
        unit(torch.randn(2, 2, 3, 3))


def test_a_graph_that_saved_the_running_statistics_stays_usable():
    unit, (x,) = ResnetUnit.from_modules(*pair(2, 3)), leaves((2, 4, 5, 5))
    y = unit.bn(unit.conv(x))
    expected = torch.autograd.grad(y.pow(3).sum(), x, retain_graph=True)
    unit(x)
    assert_close(torch.autograd.grad(y.pow(3).sum(), x), expected)


def mapped_gradients(layer, inputs):
    y = layer(*inputs)
    dys = torch.linspace(-1, 1, 3 * y.numel()).to(y).reshape(3, *y.shape)
    return torch.func.vmap(lambda dy: torch.autograd.grad(y, inputs, dy, retain_graph=True))(dys)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("use", [partial(torch.autograd.functional.jacobian, vectorize=True), mapped_gradients])
def test_batched_gradients(calls, use, training):
    unit, inputs = unit_with_shortcut().train(training), tuple(leaves((2, 4, 3, 3), (2, 4, 3, 3)))
    assert_close(use(unit, inputs), use(Separate(unit), inputs))
    assert set(calls.names) == {"resnet_unit", "resnet_unit_grad"}


@pytest.mark.parametrize("disguise", LAZY_FORMS.values(), ids=list(LAZY_FORMS))
def test_lazily_negated_and_zero_tensors(calls, disguise):
    unit = ResnetUnit.from_modules(*pair(2, 3))
    x, z, dy = leaves((2, 4, 5, 5), (2, 6, 3, 3), (2, 6, 3, 3))
    for inputs in (disguise(x), z, dy), (x, disguise(z), dy), (x, z, disguise(dy)):
        results = []
        for layer, (*operands, upstream) in (Separate(unit), map(spelled_out, inputs)), (unit, inputs):
            y = layer(*operands)
            results.append((y, torch.autograd.grad(y, list(layer.parameters()), upstream)))
        assert_close(*results)
    assert calls.names == ["resnet_unit", "resnet_unit_grad"] * 3


def algorithms(calls, unit):
    calls.clear()
    unit(*leaves((2, 4, 5, 5), (2, 4, 5, 5))).sum().backward()
    return {call.options["algorithm"] for call in calls if call.name != "resnet_unit_grad"}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda unit: pickle.loads(pickle.dumps(unit))])
def test_the_algorithm_survives_copying(calls, duplicate):
    assert algorithms(calls, duplicate(unit_with_shortcut())) == {"auto"}
    assert algorithms(calls, duplicate(unit_with_shortcut(algorithm="direct"))) == {"direct"}


def test_the_algorithm_of_an_unfused_unit_and_of_accelerated_layers(calls):
    unfused = unit_with_shortcut(algorithm="direct")
    unfused.bn = nn.Identity()
    assert algorithms(calls, unfused) == {"direct"}
    unit = accelerate(unit_with_shortcut(), algorithm="direct")
    assert algorithms(calls, unit) == {"direct"}
    assert calls.names == ["resnet_unit", "resnet_unit_grad"]
    assert algorithms(calls, restore(unit)) == {"auto"}


def test_direct_is_exact_on_integers_in_both_passes():
    unit = ResnetUnit(64, 64, 3, padding=1, act=None, eps=0.25, algorithm="direct").eval()
    unit.bn.running_var.fill_(0.75)
    unit.conv.weight.data = torch.randint(-3, 4, (64, 64, 3, 3)).float()
    x, dy = torch.randint(-3, 4, (2, 2, 64, 32, 32)).float().requires_grad_()
    results = []
    for layer, dtype in (unit, torch.float32), (copy.deepcopy(unit.conv).double(), torch.float64):
        y = layer(x.to(dtype))
        results.append((y, torch.autograd.grad(y, (x, next(layer.parameters())), dy.to(dtype))))
    assert_close(*results, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("residual", RESIDUALS)
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_double_backward(act, residual, training):
    def penalty_gradients(layer):
        sources = [*inputs, *layer.parameters()]
        gradients = torch.autograd.grad(layer(*inputs).sin().sum(), sources, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
        return gradients, torch.autograd.grad(penalty, sources, materialize_grads=True)

    unit, inputs = unit_and_inputs(residual, act=act, slope=0.3)
    expected = penalty_gradients(Separate(unit.train(training)))
    with report() as found:
        assert_close(penalty_gradients(unit), expected)
    assert "resnet_unit" in taken(found)


def test_bad_arguments_are_named_and_change_nothing():
    conv, bn = pair(2, 3)
    unit, (x,) = ResnetUnit.from_modules(conv, bn), leaves((2, 4, 5, 5))
    before = copy.deepcopy(unit.state_dict())
    for call, error, words in [
        (lambda: ResnetUnit.from_modules(bn, conv), TypeError, "conv is of type BatchNorm2d"),
        (lambda: ResnetUnit.from_modules(conv, nn.SyncBatchNorm(6)), TypeError, "bn is of type SyncBatchNorm"),
        (lambda: ResnetUnit.from_modules(conv, nn.BatchNorm2d(5)), ValueError, "6 features"),
        (lambda: ResnetUnit.from_modules(conv, bn, shortcut=conv), TypeError, "shortcut"),
        (lambda: ResnetUnit.from_modules(conv, bn, act="tanh"), ValueError, "act is 'tanh'"),
        (lambda: ResnetUnit.from_modules(conv, bn, slope=torch.nan), ValueError, "slope is nan"),
        (lambda: ResnetUnit(2, 2, 1, slope="0.1"), TypeError, "slope is '0.1'"),
        (lambda: ResnetUnit.from_modules(conv, bn, algorithm="fft"), ValueError, "algorithm is 'fft'"),
        (lambda: ResnetUnit(2, 2, 1, algorithm=None), TypeError, "algorithm is None"),
        (lambda: ResnetUnit.from_modules(conv, bn, shortcut=pair(2, 1))(x), ValueError, "z is None"),
        (lambda: unit(x, x), ValueError, "z has shape"),
        (lambda: unit(x[:1, :, :1, :1]), ValueError, "one value"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert_close(unit.state_dict(), before)
