"""Convolution-network training kernels for NumPy arrays, with no framework behind them.

These rules hold for every function.

Arrays
    NumPy arrays, anything with ``__dlpack__``, the buffer protocol or ``__array__``, and nested lists. Any strides
    work without a copy. An image result has the memory order of the first image operand. Arrays on a CUDA device
    are worked on there, and give device arrays: see `convgrad.cuda`. A masked element is refused.
Types
    float32, float64, float16 and bfloat16. The 16-bit types accumulate in float32 and round once. Mixed operands are
    promoted by ``np.result_type``, and integers alone to float64. ``bias``, ``alpha`` and batch-norm arrays take no
    part in that. On the CPU the three convolution functions also take complex64 and complex128.
layout
    ``"channels_first"`` or ``"channels_last"``, or a name such as ``"NCHW"`` or ``"NHWC"``. It names the axes of
    images; speed follows their order in memory. Filters are always ``[C_out, C_in / groups, *kernel]``.
stride, dilation
    An int, or one per spatial axis.
padding
    An int; one int per axis; one ``(before, after)`` pair per axis, nested or flat; ``"valid"``; or ``"same"``,
    which gives ``ceil(size / stride)`` outputs and puts an odd cell after.
padding_mode
    What the padding holds, with the meanings of ``numpy.pad``: ``"zeros"`` or ``"constant"``, ``"reflect"``,
    ``"symmetric"``, ``"edge"`` or ``"replicate"``, and ``"wrap"`` or ``"circular"``.
algorithm
    ``"direct"`` is a plain sum of products. ``"auto"`` may trade a little accuracy for speed. ``"fast"`` may also
    round the factors of its products, to about the precision of TF32.
wrt
    The gradients wanted. A tuple of names returns a tuple in that order, and one name returns one array.
out, accumulate
    ``out`` receives the result and is returned; for several results it is a tuple, whose ``None`` entries are
    allocated. It has the result's exact shape and type and overlaps no other argument. The ``w``, ``bias`` and
    ``alpha`` gradients of 16-bit data may also go into float32. ``accumulate=True`` adds to ``out``. An ``out``
    that would not see the write, such as a Dask array, is refused.
Errors
    Bad input raises ``ValueError``, ``TypeError``, ``IndexError`` or ``MemoryError`` before anything is written.

`convgrad.ndimage` filters bare arrays, as SciPy does.
`convgrad.torch`, `convgrad.jax`, `convgrad.paddle` and `convgrad.dask` bring these functions to those libraries, and
are imported by name. ``python -m convgrad SCRIPT`` and ``%load_ext convgrad`` switch the first three on with no edit.
"""

from convgrad import _affinity, _bind, cuda, ndimage, phi  # noqa: F401  # _affinity must load before _bind
from convgrad._version import __version__ as __version__
from convgrad.ops._arrays import asarray
from convgrad.ops.columns import col2vol, vol2col
from convgrad.ops.config import get_include, show_config
from convgrad.ops.conv import conv, conv_grad, conv_transpose
from convgrad.ops.explain import explain
from convgrad.ops.normalize import normalize, normalize_grad
from convgrad.ops.prelu import prelu, prelu_grad
from convgrad.ops.shapes import Window, channel_axis
from convgrad.ops.slices import slice_array_grad, slice_grad
from convgrad.ops.threads import get_num_threads, set_num_threads, threads
from convgrad.ops.unit import resnet_unit, resnet_unit_grad, resnet_unit_saved
from convgrad.ops.unit_parts import BatchNorm, GroupNorm, Shortcut

_C_API = _bind.capsule  # convgrad.h looks for it under this name

__all__ = [
    "BatchNorm",
    "GroupNorm",
    "Shortcut",
    "Window",
    "asarray",
    "channel_axis",
    "col2vol",
    "conv",
    "conv_grad",
    "conv_transpose",
    "cuda",
    "explain",
    "get_include",
    "get_num_threads",
    "ndimage",
    "normalize",
    "normalize_grad",
    "phi",
    "prelu",
    "prelu_grad",
    "resnet_unit",
    "resnet_unit_grad",
    "resnet_unit_saved",
    "set_num_threads",
    "show_config",
    "slice_array_grad",
    "slice_grad",
    "threads",
    "vol2col",
]


def load_ipython_extension(shell: object) -> None:
    """``%load_ext convgrad`` calls this."""
    from convgrad._launcher import notebook

    notebook.load()


def unload_ipython_extension(shell: object) -> None:
    """``%unload_ext convgrad`` calls this."""
    from convgrad._launcher import notebook

    notebook.unload()
