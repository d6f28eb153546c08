"""Writes the files that every later release has to open: `python write.py FOLDER`, with that release installed.

A folder is named for the commit that wrote it, and is never written again. So an older one lacks the later files.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import convgrad
import convgrad.torch


def filled(module):
    """With values that depend on no random generator."""
    for index, tensor in enumerate(module.double().state_dict().values()):
        tensor.copy_((torch.arange(tensor.numel()).reshape(tensor.shape) * 7 + index) % 11 / 8 + 1)
    return module


def stock_layers():
    """Every kind that `accelerate` switches. Each takes two channels."""
    layers = {"PReLU": nn.PReLU(2)}
    for axes in 1, 2, 3:
        layers[f"Conv{axes}d"] = getattr(nn, f"Conv{axes}d")(2, 4, 2, 2, 1, groups=2, padding_mode="reflect")
        layers[f"ConvTranspose{axes}d"] = getattr(nn, f"ConvTranspose{axes}d")(2, 1, 2, 2, output_padding=1)
    return filled(nn.ModuleDict(layers))


def unit_layers():
    """A unit's `conv`, `bn`, `conv_z` and `bn_z`."""
    main = nn.Conv2d(2, 3, 3, 2, 1, bias=False), nn.BatchNorm2d(3, momentum=0.25)
    return filled(nn.Sequential(*main, nn.Conv2d(2, 3, 1, 2), nn.BatchNorm2d(3)))


def write(folder):
    bn = convgrad.BatchNorm(*np.float32([[2, 3], [1, -1], [4, 0], [4, 0.25]]))
    shortcut = convgrad.Shortcut(np.float32([[[1, 2]], [[3, 4]]]), bn, stride=2, padding=(1, 0), dilation=3, groups=2)
    windows = [convgrad.Window((3, 2), stride=(2, 1), padding=each, dilation=(1, 3)) for each in ("same", (1, 0, 0, 2))]
    group_norms = [convgrad.GroupNorm(*np.float32([[2, 3, 1, 1], [1, -1, 0, 5]]), 2), convgrad.GroupNorm(None, None, 1)]
    for name, value in {"batch_norm": bn, "group_norms": group_norms, "shortcut": shortcut, "windows": windows}.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))

    layers = stock_layers()
    layers["LazyConv2d"] = nn.LazyConv2d(3, 2)
    torch.save(convgrad.torch.accelerate(layers), folder / "accelerated.pt")
    torch.save(convgrad.torch.accelerate(stock_layers(), algorithm="direct"), folder / "accelerated_direct.pt")
    conv, bn, *second = unit_layers()
    unit = convgrad.torch.ResnetUnit.from_modules(conv, bn, shortcut=second)
    torch.save([unit, convgrad.torch.ResnetUnit.from_modules(*unit_layers()[:2], act=None)], folder / "units.pt")
    torch.save(unit.state_dict(), folder / "unit_state_dict.pt")
    direct = convgrad.torch.ResnetUnit.from_modules(conv, bn, shortcut=second, algorithm="direct")
    torch.save(direct, folder / "unit_direct.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
