"""Calls convgrad's C table on PyTorch's CPU tensors, which DLPack's exchange table describes with no capsule.

Nothing here is built against PyTorch. Between the layers of a network the caches are cold, and there the facade's
Python would take as long as a small convolution.
"""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t, uint32_t, uintptr_t
from libc.string cimport memcpy, memset

from convgrad._pages cimport prefer_huge_pages
from convgrad.capi cimport (
    CONVGRAD_ACT_GELU, CONVGRAD_ACT_HARDSWISH, CONVGRAD_ACT_LEAKY_RELU, CONVGRAD_ACT_NONE, CONVGRAD_ACT_RELU,
    CONVGRAD_ACT_RELU6, CONVGRAD_ACT_SILU, CONVGRAD_ALGORITHM_AUTO, CONVGRAD_ALGORITHM_DIRECT, CONVGRAD_BFLOAT,
    CONVGRAD_BOOL, CONVGRAD_COMPLEX, CONVGRAD_DEVICE_CPU, CONVGRAD_DEVICE_CUDA, CONVGRAD_FLOAT, CONVGRAD_INT,
    CONVGRAD_MEMORY_ERROR, CONVGRAD_TYPE_ERROR, CONVGRAD_UINT, CONVGRAD_UNIT_FROZEN, CONVGRAD_UNIT_INFER,
    CONVGRAD_UNIT_TRAIN, convgrad_api, convgrad_branch, convgrad_columns_options, convgrad_context,
    convgrad_conv_options, convgrad_default_branch, convgrad_default_columns_options, convgrad_default_context,
    convgrad_default_conv_options, convgrad_default_norm, convgrad_default_unit_options, convgrad_import, convgrad_norm,
    convgrad_status, convgrad_tensor, convgrad_unit_options, convgrad_window,
)

import torch

from convgrad._borders import MODES as PADDING_MODES
from convgrad.torch._private import address_of, is_copy_on_write


cdef enum:
    MOST_TENSORS = 15
    MOST_AXES = 8
    LONGEST_SIGNATURE = 512

cdef enum Operation:
    CONV
    CONV_TRANSPOSE
    CONV_GRAD
    VOL2COL
    COL2VOL
    NORMALIZE
    NORMALIZE_GRAD
    UNIT
    UNIT_GRAD

# Version 1 of DLPackExchangeAPI.
cdef struct Exchange:
    uint32_t major, minor
    void* older
    void* allocate
    void* export_managed
    void* import_managed
    int (*describe)(void* tensor, convgrad_tensor* description) except -1

# A tensor's own shape and strides could change once the GIL is released.
cdef struct Described:
    convgrad_tensor tensor
    int64_t shape[MOST_AXES]
    int64_t strides[MOST_AXES]

cdef struct Signature:
    int64_t length
    int64_t words[LONGEST_SIGNATURE]

# The tensors that each call takes: those that it reads or updates, and then new ones that it fills.
OPERATIONS = {
    "conv": (CONV, "x w bias", "y"),
    "conv_transpose": (CONV_TRANSPOSE, "y w bias", "x"),
    "conv_grad": (CONV_GRAD, "x w dy", "dx dw dbias"),
    "vol2col": (VOL2COL, "vol", "col"),
    "col2vol": (COL2VOL, "col", "vol"),
    "normalize": (NORMALIZE, "x scale bias z running_mean running_var", "y mask mean invstd"),
    "normalize_grad": (NORMALIZE_GRAD, "x scale bias z mask mean invstd dy", "dx dscale dbias dz"),
    "resnet_unit": (UNIT, "x scale bias z running_mean running_var w", "y mask mean invstd conv"),
    "resnet_unit_grad": (UNIT_GRAD, "x scale bias z mask mean invstd dy w conv", "dx dscale dbias dz dw"),
}
cdef dict ALGORITHMS = {"auto": CONVGRAD_ALGORITHM_AUTO, "direct": CONVGRAD_ALGORITHM_DIRECT}
cdef dict MODES = {"train": CONVGRAD_UNIT_TRAIN, "frozen": CONVGRAD_UNIT_FROZEN, "infer": CONVGRAD_UNIT_INFER}
cdef dict ACTIVATIONS = {
    None: CONVGRAD_ACT_NONE, "relu": CONVGRAD_ACT_RELU, "relu6": CONVGRAD_ACT_RELU6,
    "leaky_relu": CONVGRAD_ACT_LEAKY_RELU, "silu": CONVGRAD_ACT_SILU, "hardswish": CONVGRAD_ACT_HARDSWISH,
    "gelu": CONVGRAD_ACT_GELU,
}
cdef dict EXCEPTIONS = {CONVGRAD_TYPE_ERROR: TypeError, CONVGRAD_MEMORY_ERROR: MemoryError}

cdef object Tensor = torch.Tensor
cdef object get_num_threads = torch.get_num_threads
cdef const convgrad_api* api = convgrad_import()
cdef const Exchange* exchange = find_exchange()
cdef dict DEVICES = {"cpu": CONVGRAD_DEVICE_CPU, "cuda": CONVGRAD_DEVICE_CUDA}
cdef dict CODES = {
    torch.bool: CONVGRAD_BOOL, torch.uint8: CONVGRAD_UINT, torch.bfloat16: CONVGRAD_BFLOAT,
    **dict.fromkeys([torch.int8, torch.int16, torch.int32, torch.int64], CONVGRAD_INT),
    **dict.fromkeys([torch.float16, torch.float32, torch.float64], CONVGRAD_FLOAT),
    **dict.fromkeys([torch.complex64, torch.complex128], CONVGRAD_COMPLEX),
}


cdef const Exchange* find_exchange() except? NULL:
    if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
        return NULL
    cdef const Exchange* table = <const Exchange*>PyCapsule_GetPointer(
        Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api")
    return table if table.major == 1 and table.describe else NULL  # DLPack lets a library leave that entry out


cdef int expect_few_axes(int axes) except -1:
    if axes > MOST_AXES:
        raise ValueError(f"a tensor has {axes} axes; expected at most {MOST_AXES}")
    return 0


cdef const convgrad_tensor* describe_by_attributes(object tensor, Described* slot) except NULL:
    # For a PyTorch without the table, whose capsules would change the strides of axes of length 1; and for a tensor
    # that is copied on write, which either would copy.
    cdef convgrad_tensor* described = &slot.tensor
    cdef int axis
    if tensor.layout is not torch.strided or tensor.dtype not in CODES or tensor.device.type not in DEVICES:
        raise BufferError(f"a tensor is of {tensor.dtype}, with layout {tensor.layout}, on {tensor.device}")
    shape, strides = tensor.shape, tensor.stride()
    expect_few_axes(len(shape))
    memset(described, 0, sizeof(convgrad_tensor))
    described.data, described.device.device_type = <void*><uintptr_t>address_of(tensor), DEVICES[tensor.device.type]
    described.dtype.code, described.dtype.bits, described.dtype.lanes = CODES[tensor.dtype], 8 * tensor.itemsize, 1
    described.ndim, described.shape, described.strides = len(shape), slot.shape, slot.strides
    for axis in range(described.ndim):
        slot.shape[axis], slot.strides[axis] = shape[axis], strides[axis]
    return described


cdef const convgrad_tensor* describe(object tensor, Described* slot) except? NULL:
    cdef convgrad_tensor* described = &slot.tensor
    if tensor is None:
        return NULL
    if not exchange or is_copy_on_write(tensor):
        return describe_by_attributes(tensor, slot)
    exchange.describe(<void*>tensor, described)
    expect_few_axes(described.ndim)
    described.shape = <int64_t*>memcpy(slot.shape, described.shape, described.ndim * sizeof(int64_t))
    described.strides = <int64_t*>memcpy(slot.strides, described.strides, described.ndim * sizeof(int64_t))
    return described


cdef inline bint is_misaligned(const convgrad_tensor* tensor) noexcept:
    return tensor and (<uintptr_t>tensor.data + tensor.byte_offset) % max(tensor.dtype.bits // 8, 1) != 0


cdef void prepare_result(const convgrad_tensor* result) noexcept nogil:
    cdef size_t size = result.dtype.bits // 8
    cdef int axis
    for axis in range(result.ndim):
        size *= result.shape[axis]
    prefer_huge_pages(<char*>result.data + result.byte_offset, size)


cdef int read_ints(object values, int64_t* slot) except -1:
    if len(values) > 3:
        raise ValueError(f"{len(values)} axes are named; expected at most 3")
    for index, value in enumerate(values):
        slot[<int>index] = value
    return 0


cdef class Call:
    """One operation of OPERATIONS with its options. `padding` is flat pairs, and `lengths` a kernel or a size."""

    cdef Operation operation
    cdef int operands, count
    cdef tuple updated  # the places of the operands that it writes to
    cdef convgrad_conv_options conv
    cdef convgrad_columns_options columns
    cdef convgrad_unit_options unit
    cdef int64_t lengths[3]

    def __init__(self, name, *, stride=(), padding=(), dilation=(), groups=1, algorithm="auto", lengths=(),
                 mode="train", momentum=0.0, eps=0.0, act=None, slope=0.0, padding_mode="zeros"):
        cdef convgrad_window* window = &self.conv.window
        self.operation, operands, results = OPERATIONS[name]
        self.operands = len(operands.split())
        self.count = self.operands + len(results.split())
        self.updated = tuple([place for place, operand in enumerate(operands.split())
                              if operand.startswith("running") and mode == "train"])
        self.conv, self.unit = convgrad_default_conv_options(), convgrad_default_unit_options()
        self.columns = convgrad_default_columns_options(len(lengths))
        read_ints(stride, window.stride)
        read_ints(dilation, window.dilation)
        read_ints(padding[::2], window.before)
        read_ints(padding[1::2], window.after)
        read_ints(lengths, self.lengths)
        self.columns.window, self.conv.groups = window[0], groups
        self.conv.padding_mode = PADDING_MODES.index(padding_mode)
        self.conv.algorithm = self.unit.algorithm = ALGORITHMS[algorithm]
        self.unit.mode, self.unit.momentum, self.unit.eps = MODES[mode], momentum, eps
        self.unit.activation, self.unit.slope = ACTIVATIONS[act], slope

    def __call__(self, *tensors):
        # The tensors are dense ones with their values at their addresses, or None. A refused call writes nothing.
        cdef Described slots[MOST_TENSORS]
        cdef const convgrad_tensor* described[MOST_TENSORS]
        cdef convgrad_context context = convgrad_default_context()
        cdef convgrad_status status
        cdef int index
        if len(tensors) != self.count:
            raise AssertionError(f"{len(tensors)} tensors are given; expected {self.count}")
        for index in self.updated:
            if tensors[index] is not None:
                tensors[index].data_ptr()  # gives one that is copied on write its own memory
        copies = {}
        for index in range(self.count):
            described[index] = describe(tensors[index], &slots[index])
            if is_misaligned(described[index]):  # as weights are that lie in a mapped safetensors file
                copies[index] = tensors[index].detach().clone()
                described[index] = describe(copies[index], &slots[index])
        context.threads = get_num_threads()
        with nogil:
            for index in range(self.operands, self.count):
                if described[index]:
                    prepare_result(described[index])
            status = self.run(&context, described)
        if status:
            raise EXCEPTIONS.get(status, ValueError)(context.message.decode("utf-8", "replace"))
        for index in self.updated:
            if index in copies:
                tensors[index].data.copy_(copies[index])

    cdef convgrad_status run(self, convgrad_context* context, const convgrad_tensor** t) noexcept nogil:
        if self.operation == CONV:
            return api.conv(context, t[0], t[1], t[2], t[3], &self.conv)
        if self.operation == CONV_TRANSPOSE:
            return api.conv_transpose(context, t[0], t[1], NULL, t[2], t[3], &self.conv)
        if self.operation == CONV_GRAD:
            return api.conv_grad(context, t[0], t[1], t[2], t[3], t[4], t[5], &self.conv)
        if self.operation == VOL2COL:
            return api.vol2col(context, t[0], self.lengths, t[1], &self.columns)
        if self.operation == COL2VOL:
            return api.col2vol(context, t[0], self.lengths, t[1], &self.columns)
        return self.run_norm(context, t) if self.operation < UNIT else self.run_unit(context, t)

    cdef convgrad_status run_norm(self, convgrad_context* context, const convgrad_tensor** t) noexcept nogil:
        cdef convgrad_norm norm = convgrad_default_norm()
        norm.groups, norm.x, norm.scale, norm.bias = self.conv.groups, t[0], t[1], t[2]
        if self.operation == NORMALIZE:
            norm.running_mean, norm.running_var, norm.mean, norm.invstd = t[4], t[5], t[8], t[9]
            return api.normalize(context, &norm, t[3], t[6], t[7], &self.unit)
        norm.mean, norm.invstd, norm.dx, norm.dscale, norm.dbias = t[5], t[6], t[8], t[9], t[10]
        return api.normalize_grad(context, &norm, t[3], t[4], t[7], t[11], &self.unit)

    cdef convgrad_status run_unit(self, convgrad_context* context, const convgrad_tensor** t) noexcept nogil:
        cdef convgrad_branch main = convgrad_default_branch()
        main.window, main.groups, main.x, main.scale, main.bias = self.conv.window, self.conv.groups, t[0], t[1], t[2]
        if self.operation == UNIT:
            main.running_mean, main.running_var, main.w = t[4], t[5], t[6]
            main.mean, main.invstd, main.conv = t[9], t[10], t[11]
            return api.resnet_unit(context, &main, NULL, t[3], t[7], t[8], &self.unit)
        main.added, main.mean, main.invstd, main.w, main.conv = t[3], t[5], t[6], t[8], t[9]
        main.dx, main.dscale, main.dbias, main.dw = t[10], t[11], t[12], t[14]
        return api.resnet_unit_grad(context, &main, NULL, t[4], t[7], t[13], &self.unit)


cdef inline int append(Signature* signature, const void* words, int64_t count) except -1:
    if signature.length + count > LONGEST_SIGNATURE:
        raise ValueError("the call has too many axes")
    if count:
        memcpy(&signature.words[signature.length], words, count * sizeof(int64_t))
    signature.length += count
    return 0


cdef int sign(Signature* signature, object value) except -1:
    # Each value starts with a word for its kind, so that no two lists of arguments give the same words.
    cdef int64_t head[2]
    cdef Described slot
    cdef const convgrad_tensor* tensor
    cdef double number
    head[:] = [0, 0]
    if type(value) is int or type(value) is bool:
        head[:] = [1 + (type(value) is bool), value]
    elif type(value) is float:
        head[0], number = 3, value
        memcpy(&head[1], &number, sizeof(number))
    elif isinstance(value, (list, tuple)):
        head[:] = [4, len(value)]
        append(signature, head, 2)
        for entry in value:
            sign(signature, entry)
        return 0
    elif type(value) is str:
        head[:] = [-1, len(value)]
        append(signature, head, 2)
        for letter in value:
            sign(signature, ord(letter))
        return 0
    elif isinstance(value, Tensor):
        tensor = describe(value, &slot)
        head[:] = [5 + tensor.ndim, (tensor.device.device_type << 16) + (tensor.dtype.code << 8) + tensor.dtype.bits]
        append(signature, head, 2)
        append(signature, tensor.shape, tensor.ndim)
        return append(signature, tensor.strides, tensor.ndim)
    elif value is not None:
        raise TypeError(f"an argument is of type {type(value).__name__}")
    return append(signature, head, 2)


def signature_of(*values):
    """Bytes that tell apart any two calls but for their tensors' values. It raises an error for what it cannot read."""
    cdef Signature signature
    signature.length = 0
    sign(&signature, values)
    return (<char*>signature.words)[:signature.length * sizeof(int64_t)]


def unwatched(function, is_watched):
    """`torch.compiler.disable`, but that imports the compiler only once it watches for Python frames. This has none."""
    def run(*arguments):
        return (torch.compiler.disable(function) if is_watched() else function)(*arguments)
    return run
