"""convgrad.h in ctypes, for calling the C table from tests. test_layout.py checks it against the header."""

import ctypes as c

import numpy as np

import convgrad
from support.arrays import BFLOAT16

OK, VALUE_ERROR, TYPE_ERROR, INDEX_ERROR, MEMORY_ERROR, CANCELLED = range(6)
CPU, CUDA, CUDA_HOST = 1, 2, 3
TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
BFLOAT = 4
ALGORITHM_FAST = 2
ACT_NONE, ACT_RELU, ACT_RELU6, ACT_LEAKY_RELU, ACT_SILU, ACT_HARDSWISH, ACT_GELU, ACT_PRELU = range(8)

Ints = c.POINTER(c.c_int64)
Poll = c.CFUNCTYPE(c.c_int, c.c_void_p)
Task = c.CFUNCTYPE(None, c.c_void_p)
Lend = c.CFUNCTYPE(c.c_int, c.c_void_p, Task, c.c_void_p)
STRUCTS = {}


def struct(name, **fields):
    STRUCTS[name] = type(name, (c.Structure,), {"_fields_": list(fields.items())})
    return STRUCTS[name]


def each(kind, names):
    return dict.fromkeys(names.split(), kind)


Context = struct(
    "convgrad_context",
    size=c.c_size_t,
    threads=c.c_int32,
    dry_run=c.c_int32,
    scratch=c.c_void_p,
    scratch_bytes=c.c_size_t,
    scratch_needed=c.c_size_t,
    poll=Poll,
    poll_argument=c.c_void_p,
    message=c.c_char * 512,
    lend=Lend,
    lend_argument=c.c_void_p,
)
Device = struct("convgrad_device", device_type=c.c_int32, device_id=c.c_int32)
DType = struct("convgrad_dtype", code=c.c_uint8, bits=c.c_uint8, lanes=c.c_uint16)
Tensor = struct(
    "convgrad_tensor",
    data=c.c_void_p,
    device=Device,
    ndim=c.c_int32,
    dtype=DType,
    shape=Ints,
    strides=Ints,
    byte_offset=c.c_uint64,
)
TensorPointer = c.POINTER(Tensor)
Buffer = struct("convgrad_buffer", tensor=Tensor, **each(c.c_int64 * 64, "shape strides"))
Shape = struct("convgrad_shape", ndim=c.c_int32, shape=c.c_int64 * 8)
Window = struct("convgrad_window", **each(c.c_int64 * 3, "stride dilation before after"), same=c.c_int32)
ConvOptions = struct(
    "convgrad_conv_options",
    size=c.c_size_t,
    window=Window,
    groups=c.c_int64,
    **each(c.c_int32, "layout algorithm accumulate"),
    **each(c.c_int64, "padding_mode activation"),
    slope=c.c_double,
    **each(TensorPointer, "alpha added"),
)
ColumnsOptions = struct(
    "convgrad_columns_options",
    size=c.c_size_t,
    window=Window,
    **each(c.c_int32, "axes layout accumulate"),
    padding_mode=c.c_int64,
)
SliceOptions = struct("convgrad_slice_options", size=c.c_size_t, start=Ints, step=Ints, accumulate=c.c_int32)
PreluOptions = struct("convgrad_prelu_options", size=c.c_size_t, **each(c.c_int32, "mode layout accumulate"))
Branch = struct(
    "convgrad_branch",
    size=c.c_size_t,
    window=Window,
    groups=c.c_int64,
    **each(TensorPointer, "x w scale bias running_mean running_var conv mean invstd dx dw dscale dbias"),
    **each(TensorPointer, "added added_to_dx"),
)
Norm = struct(
    "convgrad_norm",
    size=c.c_size_t,
    groups=c.c_int64,
    **each(TensorPointer, "x scale bias running_mean running_var mean invstd dx dscale dbias"),
)
UnitOptions = struct(
    "convgrad_unit_options",
    size=c.c_size_t,
    **each(c.c_double, "momentum eps"),
    **each(c.c_int64, "mode layout algorithm accumulate activation"),
    slope=c.c_double,
    **each(TensorPointer, "alpha dalpha"),
)


def function(*arguments):
    """ctypes releases the GIL around a call of this kind."""
    return c.CFUNCTYPE(c.c_int, *(c.POINTER(kind) for kind in (Context, *arguments)))


Api = struct(
    "convgrad_api",
    version=c.c_uint32,
    conv=function(*[Tensor] * 4, ConvOptions),
    conv_transpose=function(Tensor, Tensor, c.c_int64, Tensor, Tensor, ConvOptions),
    conv_grad=function(*[Tensor] * 6, ConvOptions),
    vol2col=function(Tensor, c.c_int64, Tensor, ColumnsOptions),
    col2vol=function(Tensor, c.c_int64, Tensor, ColumnsOptions),
    slice_grad=function(Tensor, Tensor, SliceOptions),
    prelu=function(*[Tensor] * 3, PreluOptions),
    prelu_grad=function(*[Tensor] * 5, PreluOptions),
    resnet_unit=function(Branch, Branch, *[Tensor] * 3, UnitOptions),
    resnet_unit_grad=function(Branch, Branch, *[Tensor] * 3, UnitOptions),
    conv_shape=function(Tensor, Tensor, ConvOptions, Shape),
    conv_transpose_shape=function(Tensor, Tensor, c.c_int64, ConvOptions, Shape),
    vol2col_shape=function(Tensor, c.c_int64, ColumnsOptions, Shape),
    col2vol_shape=function(Tensor, c.c_int64, ColumnsOptions, Shape),
    describe_buffer=c.CFUNCTYPE(c.c_int, c.POINTER(Context), c.c_void_p, c.c_int, c.POINTER(Buffer)),
    normalize=function(Norm, *[Tensor] * 3, UnitOptions),
    normalize_grad=function(Norm, *[Tensor] * 4, UnitOptions),
    get_num_threads=c.CFUNCTYPE(c.c_int32),
)

capsule_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))
API = Api.from_address(capsule_pointer(convgrad._C_API, b"convgrad._C_API"))


def ints(*values):
    return (c.c_int64 * len(values))(*values)


def sized(kind, **fields):
    return kind(size=c.sizeof(kind), **fields)


def window(stride=1, padding=0, dilation=1):
    return Window(*(ints(*[value] * 3) for value in (stride, dilation, padding, padding)))


def tensor(array):
    """It keeps the array alive."""
    dtype = DType(BFLOAT if array.dtype == BFLOAT16 else TYPE_CODES[array.dtype.kind], 8 * array.itemsize, 1)
    strides = ints(*np.floor_divide(array.strides, array.itemsize).astype(int))
    described = Tensor(array.ctypes.data, Device(CPU, 0), array.ndim, dtype, ints(*array.shape), strides)
    described.array = array
    return described
