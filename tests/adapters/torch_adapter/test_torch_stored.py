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

FOLDER = Path(__file__).parents[2] / "stored" / "7b03849"


@pytest.mark.parametrize("name", list(stock_layers()))
def test_an_accelerated_layer(calls, name):
    layer, stock = torch.load(FOLDER / "accelerated.pt", weights_only=False)[name], stock_layers()[name]
    assert_same_layers(layer, stock, *leaves((2, 2, *[3] * (stock.weight.ndim - 2))))
    assert {call.options.get("algorithm") for call in calls} == {None if name == "PReLU" else "auto"}
    assert type(restore(layer)) is type(stock)


def test_a_lazy_layer(calls):
    layer, x = torch.load(FOLDER / "accelerated.pt", weights_only=False)["LazyConv2d"], torch.randn(1, 2, 3, 3)
    assert_close(layer(x), nn.functional.conv2d(x, layer.weight, layer.bias))
    assert calls.names == ["conv"]


def assert_runs_as(unit, expected, inputs, calls):
    separate = Separate(expected)
    assert_same_layers(unit, separate, *inputs)
    assert_same_layers(unit.eval(), separate.eval(), *inputs)
    assert calls.names == ["resnet_unit", "resnet_unit_grad"] * 2
    assert unit.algorithm == calls[0].options["algorithm"] == "auto"


def with_shortcut():
    conv, bn, *shortcut = unit_layers()
    return ResnetUnit.from_modules(conv, bn, shortcut=shortcut)


def test_a_unit_with_a_shortcut(calls):
    unit, _ = torch.load(FOLDER / "units.pt", weights_only=False)
    assert_runs_as(unit, with_shortcut(), leaves((2, 2, 5, 5), (2, 2, 5, 5)), calls)


def test_a_unit_without_a_relu(calls):
    _, unit = torch.load(FOLDER / "units.pt", weights_only=False)
    z = -100 * torch.ones(2, 3, 3, 3, dtype=torch.float64)
    assert_runs_as(unit, ResnetUnit.from_modules(*unit_layers()[:2], act=None), [*leaves((2, 2, 5, 5)), z], calls)


def test_the_state_dict_of_a_unit(calls):
    shortcut = nn.Conv2d(2, 3, 1, 2), nn.BatchNorm2d(3)
    unit = ResnetUnit(2, 3, 3, 2, 1, shortcut=shortcut, momentum=0.25).double()
    unit.load_state_dict(torch.load(FOLDER / "unit_state_dict.pt"))
    assert_runs_as(unit, with_shortcut(), leaves((2, 2, 5, 5), (2, 2, 5, 5)), calls)
