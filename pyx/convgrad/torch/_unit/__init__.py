"""The fused ResNet unit as a module."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Optional, Self

import torch
from torch import Tensor, nn

from convgrad._activations import ACTIVATIONS
from convgrad._adapter.switch import expect_algorithm
from convgrad.torch._accelerate import has_own_forward
from convgrad.torch._accelerate.patches import BATCH_NORMS, CONVOLUTIONS
from convgrad.torch._ops.activations import activate
from convgrad.torch._tensors import expect_tensors
from convgrad.torch._unit.fusion import Branch, find_unit_obstacle, run_fused, run_unfused


class ResnetUnit(nn.Module):  # type: ignore[misc]
    """``act(bn(conv(x)) + r)`` in one fused call, with PyTorch's conventions for modes and momentum.

    ``unit(x)`` adds nothing. ``unit(x, z)`` adds `z`, or ``bn_z(conv_z(z))`` if the unit has a shortcut.

    Parameters
    ----------
    in_channels, out_channels, stride, padding, dilation, groups, device, dtype
        As for ``torch.nn.Conv2d``.
    kernel_size : int or sequence of ints
        An int means two spatial axes.
    shortcut : pair of modules, optional
        The convolution and batch norm that `z` goes through, such as a ResNet block's ``downsample``.
    act : {"relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", None}
    slope : float
        That of ``"leaky_relu"`` below zero.
    algorithm : {"auto", "direct", "fast"}
        As for `convgrad.conv`, in both passes.
    eps, momentum
        As for ``torch.nn.BatchNorm2d``: `momentum` is the weight of the new batch.

    Attributes
    ----------
    conv, bn, conv_z, bn_z : Module
        Ordinary PyTorch layers, which hold the parameters. The last two are None without a shortcut.
    """

    __module__ = "convgrad.torch"  # pickles must outlive a move of this file
    algorithm, slope = "auto", 0.01  # for pickles that have none
    act: str | None
    conv: nn.Module
    bn: nn.Module
    conv_z: nn.Module | None
    bn_z: nn.Module | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        shortcut: Sequence[nn.Module] | None = None,
        act: str | None = "relu",
        slope: float = 0.01,
        algorithm: str = "auto",
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        axes = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if not 1 <= axes <= 3:
            raise ValueError(f"kernel_size is {kernel_size}; expected an int, or 1, 2 or 3 of them")
        geometry, place = (kernel_size, stride, padding, dilation, groups), {"device": device, "dtype": dtype}
        conv = CONVOLUTIONS[axes - 1](in_channels, out_channels, *geometry, bias=False, **place)
        self._adopt(conv, BATCH_NORMS[axes - 1](out_channels, eps, momentum, **place), shortcut, act, slope, algorithm)

    @classmethod
    def from_modules(
        cls,
        conv: nn.Module,
        bn: nn.Module,
        *,
        shortcut: Sequence[nn.Module] | None = None,
        act: str | None = "relu",
        slope: float = 0.01,
        algorithm: str = "auto",
    ) -> Self:
        """Make a unit of an existing convolution and batch norm. It shares their parameters, buffers and mode."""
        unit = cls.__new__(cls)
        nn.Module.__init__(unit)
        unit._adopt(conv, bn, shortcut, act, slope, algorithm)
        unit.training = bn.training
        return unit

    def _adopt(
        self,
        conv: nn.Module,
        bn: nn.Module,
        shortcut: Sequence[nn.Module] | None,
        act: str | None,
        slope: float,
        algorithm: str,
    ) -> None:
        _expect_options(act, algorithm)
        if not (isinstance(slope, Real) and math.isfinite(slope)):
            error = ValueError if isinstance(slope, Real) else TypeError
            raise error(f"slope is {slope!r}; expected a finite number")
        _expect_pair("", conv, bn)
        if shortcut is not None:
            if not isinstance(shortcut, Sequence | nn.Sequential | nn.ModuleList) or len(shortcut) != 2:
                raise TypeError(f"shortcut is {shortcut!r}; expected a convolution and a batch norm")
            _expect_pair("the shortcut's ", *shortcut)
        self.act, self.slope, self.algorithm = act, float(slope), algorithm
        self.conv, self.bn = conv, bn
        self.conv_z, self.bn_z = (None, None) if shortcut is None else shortcut

    # PyTorch 2.9 cannot pickle an fx graph that has `|` in an annotation.
    def forward(self, x: Tensor, z: Optional[Tensor] = None) -> Tensor:  # noqa: UP045
        """Return ``act(bn(conv(x)) + r)``."""
        return _resnet_unit(
            x,
            z,
            conv=self.conv,
            bn=self.bn,
            conv_z=self.conv_z,
            bn_z=self.bn_z,
            act=self.act,
            slope=self.slope,
            algorithm=self.algorithm,
        )

    def extra_repr(self) -> str:
        slope = f", slope={self.slope}" if self.act == "leaky_relu" else ""
        return f"act={self.act!r}{slope}" + ("" if self.algorithm == "auto" else f", algorithm={self.algorithm!r}")


@torch.fx.wrap  # type: ignore[untyped-decorator]
def _resnet_unit(
    x: Tensor,
    z: Tensor | None,
    *,
    conv: Any,
    bn: Any,
    conv_z: Any,
    bn_z: Any,
    act: str | None,
    slope: float,
    algorithm: str,
) -> Tensor:
    """``torch.fx`` records this as one call, so its graph follows later changes of mode, as it does for a layer."""
    _expect_options(act, algorithm)
    expect_tensors(x=x)
    if z is not None:
        expect_tensors(z=z)
    branches = [Branch(conv=conv, bn=bn, x=x)]
    if conv_z is not None:
        if z is None:
            raise ValueError("z is None; expected the input of the shortcut")
        branches.append(Branch(conv=conv_z, bn=bn_z, x=z))
        z = None
    obstacle = find_unit_obstacle(branches, z)
    if obstacle is None:
        return run_fused(branches, z, act, slope, algorithm)
    y, *shortcut = [run_unfused(branch, algorithm, obstacle) for branch in branches]
    residual = shortcut[0] if shortcut else z
    if residual is not None:
        if residual.shape != y.shape:
            raise ValueError(f"the residual has shape {tuple(residual.shape)}; expected {tuple(y.shape)}")
        y = y + residual.to(y.dtype)
    return activate(y, act, slope)


def _expect_options(act: str | None, algorithm: str) -> None:
    if act not in tuple(ACTIVATIONS):
        raise ValueError(f"act is {act!r}; expected one of {', '.join(map(repr, ACTIVATIONS))}")
    expect_algorithm(algorithm)


def _expect_pair(owner: str, conv: Any, bn: Any) -> None:
    for name, layer, classes in ("conv", conv, CONVOLUTIONS), ("bn", bn, BATCH_NORMS):
        pytorch_class = next((each for each in classes if isinstance(layer, each)), None)
        if pytorch_class is None or has_own_forward(layer, pytorch_class):
            raise TypeError(
                f"{owner}{name} is of type {type(layer).__name__}; "
                f"expected a {classes[0].__name__}, 2d or 3d with no forward of its own"
            )
    axes = len(conv.kernel_size)
    if not isinstance(bn, BATCH_NORMS[axes - 1]) or bn.num_features != conv.out_channels:
        raise ValueError(f"{owner}bn is {bn}; expected a BatchNorm{axes}d of {conv.out_channels} features")
