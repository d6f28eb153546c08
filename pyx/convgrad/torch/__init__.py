"""convgrad's kernels on PyTorch tensors, with autograd. It needs the ``torch`` extra.

`enable` puts convgrad behind PyTorch's own operators, and ``torch.compile(model, backend="convgrad")`` also fuses
them. `accelerate` switches the layers of one model. `report` shows what ran where.

The functions take the arguments of their namesakes in `convgrad`, without ``out`` and ``accumulate``. They copy no
operand, obey autocast and ``torch.set_num_threads``, and run convgrad's GPU kernels on CUDA tensors.
"""

from convgrad._adapter.versions import expect_known_version

expect_known_version("torch")

from convgrad.torch._accelerate import _new_accelerated, accelerate, restore  # noqa: F401  # pickles name the first
from convgrad.torch._enable import disable, enable, is_enabled
from convgrad.torch._functions import col2vol, conv, conv_transpose, prelu, vol2col
from convgrad.torch._report import report
from convgrad.torch._unit import ResnetUnit

__all__ = [
    "ResnetUnit",
    "accelerate",
    "col2vol",
    "conv",
    "conv_transpose",
    "disable",
    "enable",
    "is_enabled",
    "prelu",
    "report",
    "restore",
    "vol2col",
]
