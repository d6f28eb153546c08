"""Layers for a ResnetUnit, and what it has to equal."""

import copy

from torch import nn
from torch.nn import functional

from convgrad.torch import ResnetUnit
from support.tensors import leaves

ACTIVATIONS = [None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu"]


class Separate(nn.Module):
    def __init__(self, unit):
        super().__init__()
        self.unit = copy.deepcopy(unit)

    def forward(self, x, z=None):
        unit = self.unit
        y = unit.bn(unit.conv(x))
        if z is not None:
            y = y + (z if unit.conv_z is None else unit.bn_z(unit.conv_z(z)))
        if unit.act == "leaky_relu":
            return functional.leaky_relu(y, unit.slope)
        return getattr(functional, unit.act)(y) if unit.act else y


def pair(axes, kernel, conv_options=(), bn_options=()):
    conv = getattr(nn, f"Conv{axes}d")(4, 6, kernel, **{"stride": 2, "padding": kernel // 2} | dict(conv_options))
    bn = getattr(nn, f"BatchNorm{axes}d")(6, **dict(bn_options))
    for tensor in (*bn.parameters(), bn.running_mean, bn.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 1.5)
    return nn.Sequential(conv, bn).double()


def unit_and_inputs(residual, **options):
    """With the residual "none", "added" or "shortcut". Its values reach both ends of a ReLU6."""
    unit = ResnetUnit.from_modules(*pair(2, 3), shortcut=pair(2, 1) if residual == "shortcut" else None, **options)
    nn.init.uniform_(unit.bn.weight, 3, 5)
    x = (2, 4, 5, 5)
    return unit, leaves(*{"none": [x], "added": [x, (2, 6, 3, 3)], "shortcut": [x, x]}[residual])


def unit_with_shortcut(**options):
    """For an `x` and a `z` of four channels and one size."""
    shortcut = pair(2, 1, {"groups": 2, "bias": False}, {"momentum": None})
    return ResnetUnit.from_modules(*pair(2, 3), shortcut=shortcut, **options)
