"""The tensors and options of the fused unit and of its gradient.

A name that ends in ``_z`` is the shortcut's, and None without one. With a shortcut `z` is its input, and otherwise is
added as it is.
"""

from typing import NamedTuple

from torch import Tensor

from convgrad.torch._ops.conv import ConvOptions
from convgrad.torch._ops.norm_steps import NormOptions
from convgrad.torch._ops.schema import Names


class UnitInputs(NamedTuple):
    x: Tensor
    w: Tensor
    scale: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    conv_bias: Tensor | None = None  # the main convolution's own; it must be finite
    z: Tensor | None = None
    w_z: Tensor | None = None
    scale_z: Tensor | None = None
    bias_z: Tensor | None = None
    running_mean_z: Tensor | None = None
    running_var_z: Tensor | None = None
    alpha: Tensor | None = None  # the slopes of a "prelu", one per channel; on the CPU only


class UnitOptions(NamedTuple):
    norm: NormOptions
    # Both convolutions pad with zeros, and run the main one's algorithm. All results have the order of its y.
    main: ConvOptions
    shortcut: ConvOptions  # unused without one


class UnitResults(NamedTuple):
    y: Tensor
    mask: Tensor | None = None
    conv: Tensor | None = None  # the convolution's result, without its bias
    mean: Tensor | None = None
    invstd: Tensor | None = None
    conv_z: Tensor | None = None
    mean_z: Tensor | None = None
    invstd_z: Tensor | None = None


class UnitGradInputs(NamedTuple):
    dy: Tensor
    x: Tensor
    w: Tensor
    scale: Tensor
    conv: Tensor
    mean: Tensor
    invstd: Tensor
    mask: Tensor | None
    w_z: Tensor | None
    scale_z: Tensor | None
    conv_z: Tensor | None
    mean_z: Tensor | None
    invstd_z: Tensor | None
    # Only for an activation whose gradient needs its input; but `z` also for a shortcut.
    z: Tensor | None
    bias: Tensor | None
    bias_z: Tensor | None
    # On the CPU only.
    alpha: Tensor | None
    added_to_dx: Tensor | None


class UnitGradOptions(NamedTuple):
    wanted: Names  # of the fields of UnitInputs
    forward: UnitOptions


class UnitGradients(NamedTuple):
    dx: Tensor | None
    dw: Tensor | None
    dscale: Tensor | None
    dbias: Tensor | None
    dz: Tensor | None
    dw_z: Tensor | None
    dscale_z: Tensor | None
    dbias_z: Tensor | None
    dalpha: Tensor | None
