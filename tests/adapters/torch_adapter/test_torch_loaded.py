"""Models and inputs as programs really hold them: odd addresses, NumPy's numbers, subclasses, exported programs."""

import copy
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import convgrad.torch as ct
from support.tensors import taken
from support.torch_programs import BLOCK, Program, assert_as_eager, block, forward_operators, images, norm, step

pytestmark = pytest.mark.usefixtures("any_size", "fresh_compiler")


@contextmanager
def switched(way, model):
    """Yields what to call."""
    with ct.enable() if way == "enable" else nullcontext():
        if way == "backend":
            yield torch.compile(model, backend="convgrad")
        else:
            yield ct.accelerate(model) if way == "accelerate" else model


def at_an_odd_address(tensor):
    stored = bytearray(2) + tensor.detach().numpy().tobytes()
    return torch.frombuffer(stored, dtype=tensor.dtype, offset=2).view_as(tensor)


@pytest.mark.parametrize("way", ["enable", "backend", "accelerate", "unit"])
def test_tensors_at_odd_addresses_are_taken_and_updated(way):
    twin, x = Program(block), images()
    model = copy.deepcopy(twin)
    if way == "unit":
        model.body = lambda m, x: ct.ResnetUnit.from_modules(m.conv, m.bn, shortcut=(m.conv_z, m.bn_z))(x, x)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = at_an_odd_address(tensor) if tensor.is_floating_point() else tensor.data
    with switched(way, model) as run, ct.report() as report:
        found = step(model, run, at_an_odd_address(x))
    assert_close(found, step(twin, twin, x))
    assert {entry.reason for entry in report.entries} == {None}


@pytest.mark.parametrize("way", ["enable", "backend", "accelerate"])
def test_hand_made_filters_keep_their_rules(way):
    layer = nn.Conv2d(64, 64, 3, padding=1, bias=False)
    stars = torch.rand(2, 64, 24, 24) * 1e6 * (torch.rand(2, 1, 24, 24) < 0.02) + 1e-3
    with torch.no_grad():
        layer.weight.uniform_()
    exact = functional.conv2d(stars.double(), layer.weight.double(), padding=1)
    with switched(way, layer) as run, ct.report() as report:
        assert_close(run(stars).double(), exact, rtol=1e-4, atol=0)
    assert taken(report)


@pytest.mark.parametrize("way", ["accelerate", "unit"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_input_of_an_even_kernel_may_be_overwritten(way):
    def body(m, x):
        x = x * 2
        return x.add_(m.layers(x))

    layers = nn.Sequential(nn.Conv2d(4, 4, 2, padding="same"), nn.BatchNorm2d(4), nn.ReLU())
    twin, x = Program(body, layers=layers), images()
    model = copy.deepcopy(twin)
    model.layers = ct.ResnetUnit.from_modules(*model.layers[:2]) if way == "unit" else ct.accelerate(model.layers)
    assert_close(step(model, model, x), step(twin, twin, x))


def test_a_unit_keeps_a_nan_in_the_bias_of_its_convolution():
    conv, bn = nn.Conv2d(4, 4, 3).double(), nn.BatchNorm2d(4).double()
    conv.bias.detach()[1] = torch.nan
    assert_close(ct.ResnetUnit.from_modules(conv, bn)(x := images()), bn(conv(x)).relu(), equal_nan=True)


NUMBERS = {"NumPy": lambda number: np.array(number)[()], "tensor": torch.tensor}
# Each takes the model, its input and a small whole number in one of those forms.
OPTIONS = {
    "dilation": lambda m, x, n: functional.conv2d(x, m.conv.weight, None, 1, (n, n), (n, n)),
    "stride": lambda m, x, n: m.bn(functional.conv2d(x, m.conv.weight, stride=(n, 1))),
    "transposed stride": lambda m, x, n: functional.conv_transpose2d(x, m.conv.weight, stride=(n, n)),
    "pad widths": lambda m, x, n: m.conv(functional.pad(x, (n, 3 - n))),
}
SHARES = {
    "slope": lambda m, x, share: functional.leaky_relu(m.bn(m.conv(x)), share),
    "pad value": lambda m, x, share: m.conv(functional.pad(x, (1, 1), value=share)),
    "momentum": lambda m, x, share: functional.batch_norm(
        x, m.bn.running_mean, m.bn.running_var, None, None, True, share
    ),
}


@pytest.mark.parametrize("form", NUMBERS)
@pytest.mark.parametrize("option", OPTIONS | SHARES)
def test_an_option_is_read_on_each_call(option, form):
    model, x = Program(None), images()
    twin, function = copy.deepcopy(model), (OPTIONS | SHARES)[option]
    compiled = torch.compile(function, backend="convgrad")
    for number in map(NUMBERS[form], (1, 2, 3) if option in OPTIONS else (0.0, 0.25, 0.5)):
        found = step(model, lambda x, number=number: compiled(model, x, number), x)
        assert_close(found, step(twin, lambda x, number=number: function(twin, x, number), x))


def test_blocks_whose_dilations_come_from_numpy():
    layers = [nn.Conv2d(4, 4, 3, padding=cells, dilation=cells).double() for cells in 2 ** np.arange(3)]
    compiled = [torch.compile(nn.Sequential(layer, nn.Tanh()), backend="convgrad") for layer in layers]
    with ct.report() as report:
        assert_close(nn.Sequential(*compiled)(x := images()), layers[2](layers[1](layers[0](x).tanh()).tanh()).tanh())
    assert sum(entry.calls for entry in report.entries if entry.reason is None) == 3


def test_a_default_device():
    with torch.device("cpu"):
        assert assert_as_eager(Program(block)) == BLOCK


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program(decomposed):
    model, x = Program(lambda m, x: m.gn(block(m, x)).relu()).eval(), images()
    program = torch.export.export(model, (x,))
    module = (program.run_decompositions() if decomposed else program).module()
    with ct.report() as report:
        assert_close(torch.compile(module, backend="convgrad")(x), model(x))
    assert forward_operators(report) == BLOCK | {norm("group_norm", "relu")}


class Counted(torch.Tensor):
    """Like MONAI's, it has a method that the compiler cannot follow."""

    seen = ()

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        Counted.seen += (function.__name__,)
        return super().__torch_function__(function, types, args, kwargs)


def test_a_subclass_sees_its_calls_and_convgrad_runs_them_only_where_it_was_compiled():
    model, x = Program(lambda m, x: m.bn(m.conv(x.sin())).relu()), images().as_subclass(Counted)
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend="convgrad")
    for _ in range(2):
        with ct.report() as report:
            found, Counted.seen = step(model, compiled, x), ()
            compiled(x)
        assert [Counted.seen.count(name) for name in ("conv2d", "batch_norm")] == [1, 1]
        with ct.report() as outside:
            assert_close(found[:2], step(twin, twin, x)[:2])
        assert type(found[0]) is Counted
        assert not outside.entries
    assert forward_operators(report) == {"conv", norm("batch_norm")}


def test_a_subclass_that_the_compiler_follows_is_fused():
    class Tagged(torch.Tensor):
        pass

    with ct.report() as report:
        fused = assert_as_eager(Program(block), images().as_subclass(Tagged))
    if torch.__version__ >= "2.13" or fused:
        assert "resnet_unit (conv, batch_norm)" in fused
    else:  # its graphs run with the subclass's handling switched on
        assert {entry.reason for entry in report.entries} == {"an operand is of the subclass Tagged"}
