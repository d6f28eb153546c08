"""What the fused unit keeps for its gradient."""

import numpy as np

from convgrad.ops._arrays import is_on_gpu
from convgrad.ops._memory import Order, inverse
from convgrad.ops._norm_options import NormOptions
from convgrad.ops._options import Window
from convgrad.ops._types import Array

NO_MASK = 'saved has no mask; expected a call with act="relu", "relu6" or "leaky_relu"'


class Branch:
    """A convolution and its batch norm, with the fields of convgrad_branch."""

    bias: Array | None = None
    running_mean: Array | None = None
    running_var: Array | None = None
    conv: Array | None = None
    mean: Array | None = None
    invstd: Array | None = None
    dx: Array | None = None
    dw: Array | None = None
    dscale: Array | None = None
    dbias: Array | None = None
    added: Array | None = None

    def __init__(self, window: Window, groups: int, x: Array, w: Array, scale: Array) -> None:
        self.window = window
        self.groups = groups
        self.x = x
        self.w = w
        self.scale = scale


class SavedBranch:
    """The part of a branch that the gradient reads."""

    def __init__(self, branch: Branch, conv: Array, mean: Array, invstd: Array, order: tuple[int, ...]) -> None:
        self.window, self.groups = branch.window, branch.groups
        self.x, self.w, self.scale = branch.x, branch.w, branch.scale
        self.mean, self.invstd = mean, invstd
        self.bias, self.added = branch.bias, branch.added
        # The mask follows this memory order. Held C-contiguous, it survives copying and pickling.
        self.conv_in_memory = conv.transpose(order)
        self.axes = inverse(order)

    @property
    def conv(self) -> Array:
        return self.conv_in_memory.transpose(self.axes)


class Saved:
    """What `resnet_unit` keeps for `resnet_unit_grad`. It can be used more than once.

    It refers to the operands, which must stay unchanged until the gradient is taken, but not to the output.
    """

    def __init__(
        self, branches: list[SavedBranch], mask: Array | None, adds_z: bool, order: Order, options: NormOptions
    ) -> None:
        self._branches = branches
        self._mask = mask
        self._adds_z = adds_z
        self._order = order
        self._options = options

    @property
    def conv(self) -> Array:
        """The convolution of ``x``, before normalisation."""
        return self._branches[0].conv

    @property
    def mean(self) -> Array:
        """The mean that each channel was normalised with."""
        return self._branches[0].mean

    @property
    def invstd(self) -> Array:
        """``1 / sqrt(variance + eps)`` of each channel."""
        return self._branches[0].invstd

    @property
    def conv_z(self) -> Array | None:
        """The shortcut's `conv`, or None without one."""
        return self._branches[1].conv if len(self._branches) > 1 else None

    @property
    def mean_z(self) -> Array | None:
        """The shortcut's `mean`, or None without one."""
        return self._branches[1].mean if len(self._branches) > 1 else None

    @property
    def invstd_z(self) -> Array | None:
        """The shortcut's `invstd`, or None without one."""
        return self._branches[1].invstd if len(self._branches) > 1 else None

    @property
    def mask(self) -> Array | None:
        """One bit per output, in a private order; None without a ReLU of some kind."""
        return self._mask

    def unpack_mask(self) -> Array:
        """Where the activation's derivative is 1, which for ReLU is ``y > 0``, as a new bool array."""
        if self._mask is None:
            raise ValueError(NO_MASK)
        main = self._branches[0]
        conv = main.conv_in_memory
        return unpack_rows(self._mask, 1, conv.size).reshape(conv.shape).transpose(main.axes)


def unpack_rows(mask: Array, rows: int, count: int) -> Array:
    """``[rows, count]`` bools, of a mask in which each row starts a new byte."""
    if is_on_gpu(mask):
        return mask._unpacked(rows, count)  # type: ignore[attr-defined, no-any-return]
    return np.unpackbits(mask.reshape(rows, mask.size // rows), axis=1, count=count, bitorder="little").view(np.bool_)
