"""`normalize` against PyTorch's separate operators, and what `enable` adds to a tiny convolution."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch.nn import functional

import convgrad
from benchmarks.measure.checks import relative_norm
from benchmarks.measure.machine import core_count
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall, our
from benchmarks.workloads.layers import Shape
from benchmarks.workloads.operands import Array, normal_noise
from benchmarks.workloads.problems import MASK_TOLERANCE, TOLERANCES


@dataclass(frozen=True)
class Norm:
    x: Shape
    act: str
    groups: int | None = None  # None for a batch norm


NORMS = (
    Norm((16, 64, 56, 56), "relu"),
    Norm((16, 144, 56, 56), "relu6"),
    Norm((16, 256, 14, 14), "relu"),
    Norm((16, 960, 7, 7), "hardswish"),
    Norm((1, 32, 64, 64, 64), "leaky_relu", groups=32),
    Norm((4, 128, 64, 64), "silu", groups=32),
    Norm((8, 256, 16, 16), "silu", groups=32),
    Norm((8, 192, 28, 28), "gelu", groups=8),
)
TINY_CHANNELS = {"taken by convgrad": 8, "handed back": 2}


def _x_and_dy(norm: Norm, channels: str) -> list[Array]:
    if channels == "first":
        return [normal_noise(name, norm.x) for name in ("x", "dy")]
    return [np.moveaxis(normal_noise(name, (norm.x[0], *norm.x[2:], norm.x[1])), -1, 1) for name in ("x", "dy")]


def _prepare_convgrad(norm: Norm, channels: str) -> TimedCall:
    (x, dy), bn = _x_and_dy(norm, channels), convgrad.BatchNorm.identity(norm.x[1])
    parameters = convgrad.GroupNorm(bn.scale, bn.bias, norm.groups) if norm.groups else bn
    return TimedCall(lambda: convgrad.normalize_grad(convgrad.normalize(x, parameters, act=norm.act)[1], dy))


def _prepare_torch(norm: Norm, channels: str) -> TimedCall:
    torch.set_num_threads(core_count())
    x, dy = map(torch.from_numpy, _x_and_dy(norm, channels))
    scale, bias, mean, var = (torch.full(norm.x[1:2], value) for value in (1.0, 0.0, 0.0, 1.0))
    inputs = [tensor.requires_grad_() for tensor in (x, scale, bias)]
    activate = torch.relu_ if norm.act == "relu" else getattr(functional, norm.act)

    def both_passes() -> object:
        if norm.groups:
            y = functional.group_norm(x, norm.groups, scale, bias)
        else:
            y = functional.batch_norm(x, mean, var, scale, bias, training=True)
        return torch.autograd.grad(activate(y), inputs, dy)

    return TimedCall(both_passes, lambda gradients: [gradient.numpy() for gradient in gradients])


def _prepare_tiny(channels: int, enabled: bool) -> TimedCall:
    torch.set_num_threads(core_count())
    if enabled:
        import convgrad.torch

        convgrad.torch.enable()
    x, w = normal_noise("x", (1, channels, 5, 5)), normal_noise("w", (channels, channels, 3, 3))
    return TimedCall(partial(functional.conv2d, torch.from_numpy(x), torch.from_numpy(w)), lambda y: [y.numpy()])


def cases(options: Options) -> Iterator[Case]:
    for norm, channels in product(NORMS, ("first", "last")):
        peer = Contender("torch", partial(_prepare_torch, norm, channels), "peer")
        check = Check([peer], relative_norm, MASK_TOLERANCE, sketched=True)
        name = f"{list(norm.x)} {f'{norm.groups} groups' if norm.groups else 'batch'} {norm.act} {channels}"
        yield Case("normalize, both passes", name, [peer, our(partial(_prepare_convgrad, norm, channels))], check)
    for name, channel_count in TINY_CHANNELS.items():
        stock = Contender("stock", partial(_prepare_tiny, channel_count, enabled=False), "baseline")
        enable = Contender("enable", partial(_prepare_tiny, channel_count, enabled=True), rivals=("stock",))
        yield Case("a tiny convolution", name, [stock, enable], Check([stock], relative_norm, TOLERANCES["float32"]))
