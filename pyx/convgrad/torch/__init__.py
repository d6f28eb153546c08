"""convgrad's kernels on PyTorch tensors, with autograd. It needs the ``torch`` extra.

`accelerate` switches the layers of an existing model. The functions take the arguments of their namesakes in
`convgrad`, without ``out`` and ``accumulate``. They copy no operand, obey autocast and ``torch.set_num_threads``, and
run convgrad's GPU kernels on CUDA tensors.
"""

from convgrad.torch._columns import col2vol, vol2col
from convgrad.torch._conv import conv, conv_transpose
from convgrad.torch._prelu import prelu
from convgrad.torch._switch import _new_accelerated, accelerate, restore  # noqa: F401  # pickles name the first
from convgrad.torch._unit import ResnetUnit

__all__ = ["ResnetUnit", "accelerate", "col2vol", "conv", "conv_transpose", "prelu", "restore", "vol2col"]
