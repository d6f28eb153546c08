"""Models that an earlier release wrote with stored/write.py still open, and compute the same."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from convgrad.torch import ResnetUnit, restore
from stored.write import stock_layers, unit_layers
from support.tensors import assert_same_layers, leaves
from support.torch_units import Separate

STORED = Path(__file__).parents[2] / "stored"

every_release = pytest.mark.parametrize("release", ["7b03849", "a8f2c33"])


def load(release, name):
    return torch.load(STORED / release / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", list(stock_layers()))
@pytest.mark.parametrize(
    ("release", "file", "algorithm"),
    [
        ("7b03849", "accelerated", "auto"),
        ("a8f2c33", "accelerated", "auto"),
        ("a8f2c33", "accelerated_direct", "direct"),
    ],
)
def test_an_accelerated_layer(calls, release, file, algorithm, name):
    layer, stock = load(release, file)[name], stock_layers()[name]
    assert_same_layers(layer, stock, *leaves((2, 2, *[3] * (stock.weight.ndim - 2))))
    assert {call.options.get("algorithm") for call in calls} == {None if name == "PReLU" else algorithm}
    assert type(restore(layer)) is type(stock)


@every_release
def test_a_lazy_layer(calls, release):
    layer, x = load(release, "accelerated")["LazyConv2d"], torch.randn(1, 2, 3, 3)
    assert_close(layer(x), nn.functional.conv2d(x, layer.weight, layer.bias))
    assert calls.names == ["conv"]


def assert_runs_as(unit, expected, inputs, calls, algorithm="auto"):
    separate = Separate(expected)
    assert_same_layers(unit, separate, *inputs)
    assert_same_layers(unit.eval(), separate.eval(), *inputs)
    assert calls.names == ["resnet_unit", "resnet_unit_grad"] * 2
    assert unit.slope == 0.01  # which those releases did not store
    assert unit.algorithm == calls[0].options["algorithm"] == algorithm


def with_shortcut():
    conv, bn, *shortcut = unit_layers()
    return ResnetUnit.from_modules(conv, bn, shortcut=shortcut)


@every_release
def test_a_unit_with_a_shortcut(calls, release):
    unit, _ = load(release, "units")
    assert_runs_as(unit, with_shortcut(), leaves((2, 2, 5, 5), (2, 2, 5, 5)), calls)


def test_a_unit_keeps_its_algorithm(calls):
    inputs = leaves((2, 2, 5, 5), (2, 2, 5, 5))
    assert_runs_as(load("a8f2c33", "unit_direct"), with_shortcut(), inputs, calls, "direct")


@every_release
def test_a_unit_without_a_relu(calls, release):
    _, unit = load(release, "units")
    z = -100 * torch.ones(2, 3, 3, 3, dtype=torch.float64)
    assert_runs_as(unit, ResnetUnit.from_modules(*unit_layers()[:2], act=None), [*leaves((2, 2, 5, 5)), z], calls)


@every_release
def test_a_unit_that_was_stored_without_a_slope_can_use_one(release):
    _, unit = load(release, "units")
    assert "slope" not in vars(unit)
    unit.act, z = "leaky_relu", -100 * torch.ones(2, 3, 3, 3, dtype=torch.float64)
    expected = ResnetUnit.from_modules(*unit_layers()[:2], act="leaky_relu")
    assert_same_layers(unit, Separate(expected), *leaves((2, 2, 5, 5)), z)


@every_release
def test_the_state_dict_of_a_unit(calls, release):
    shortcut = nn.Conv2d(2, 3, 1, 2), nn.BatchNorm2d(3)
    unit = ResnetUnit(2, 3, 3, 2, 1, shortcut=shortcut, momentum=0.25).double()
    unit.load_state_dict(torch.load(STORED / release / "unit_state_dict.pt"))
    assert_runs_as(unit, with_shortcut(), leaves((2, 2, 5, 5), (2, 2, 5, 5)), calls)
