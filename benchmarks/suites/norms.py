"""`normalize` against PyTorch's separate operators, and what `enable` adds to a tiny convolution."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch.nn import functional

import convgrad
from benchmarks.contenders import with_convgrad
from benchmarks.measure.checks import relative_norm
from benchmarks.measure.machine import core_count
from benchmarks.measure.suite import Case, Check, Contender, Options, TimedCall, our
from benchmarks.workloads.layers import NORMS, Norm
from benchmarks.workloads.operands import norm_operands, normal_noise
from benchmarks.workloads.problems import LAYOUTS, MASK_TOLERANCE, TOLERANCES

TINY_CHANNELS = {"taken by convgrad": 8, "handed back": 2}


def _prepare_convgrad(norm: Norm, layout: str) -> TimedCall:
    forward, dy = with_convgrad.norm_and_dy(norm, layout)
    return TimedCall(lambda: convgrad.normalize_grad(forward()[1], dy))


def _prepare_torch(norm: Norm, layout: str) -> TimedCall:
    torch.set_num_threads(core_count())
    x, dy = map(torch.from_numpy, norm_operands(norm, layout))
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
    for norm, layout in product(NORMS, LAYOUTS):
        peer = Contender("torch", partial(_prepare_torch, norm, layout), "peer")
        check = Check([peer], relative_norm, MASK_TOLERANCE, sketched=True)
        contenders = [peer, our(partial(_prepare_convgrad, norm, layout))]
        yield Case("normalize, both passes", norm.name_in(layout), contenders, check)
    for name, channel_count in TINY_CHANNELS.items():
        stock = Contender("stock", partial(_prepare_tiny, channel_count, enabled=False), "baseline")
        enable = Contender("enable", partial(_prepare_tiny, channel_count, enabled=True), rivals=("stock",))
        yield Case("a tiny convolution", name, [stock, enable], Check([stock], relative_norm, TOLERANCES["float32"]))
