"""Calls convgrad's C table on PyTorch's CPU tensors, which DLPack's exchange table describes with no capsule.

Nothing here is built against PyTorch. Between the layers of a network the caches are cold, and there the facade's
Python would take as long as a small convolution.
"""

from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy, memset

from convgrad._dlpack cimport DLPACK_MAJOR_VERSION, DLPackExchangeAPI
from convgrad._pages cimport prefer_huge_pages
from convgrad.capi cimport (
    CONVGRAD_BFLOAT, CONVGRAD_BOOL, CONVGRAD_CHANNELS_FIRST, CONVGRAD_CHANNELS_LAST, CONVGRAD_COMPLEX,
    CONVGRAD_DEVICE_CPU, CONVGRAD_DEVICE_CUDA, CONVGRAD_FLOAT, CONVGRAD_INT, CONVGRAD_MEMORY_ERROR, CONVGRAD_TYPE_ERROR,
    CONVGRAD_UINT, CONVGRAD_UNIT_FROZEN, CONVGRAD_UNIT_INFER, CONVGRAD_UNIT_TRAIN, convgrad_api, convgrad_branch,
    convgrad_columns_options, convgrad_context, convgrad_conv_options, convgrad_default_branch,
    convgrad_default_columns_options, convgrad_default_context, convgrad_default_conv_options, convgrad_default_norm,
    convgrad_default_unit_options, convgrad_import, convgrad_norm, convgrad_status, convgrad_tensor,
    convgrad_unit_options, convgrad_window,
)

from numbers import Integral

import torch

from convgrad import channel_axis
from convgrad._activations import C_ACTIVATIONS
from convgrad._algorithms import ALGORITHMS
from convgrad._borders import MODES as PADDING_MODES
from convgrad.torch._private import address_of, is_compiler_watching, is_copy_on_write


cdef enum:
    MOST_TENSORS = 32  # in the two records of a call
    MOST_AXES = 8  # which the columns of a batch of volumes have
    MOST_SPATIAL_AXES = 3
    LONGEST_SIGNATURE = 512  # words

cdef dict MODES = {"train": CONVGRAD_UNIT_TRAIN, "frozen": CONVGRAD_UNIT_FROZEN, "infer": CONVGRAD_UNIT_INFER}
cdef dict LAYOUTS = {1: CONVGRAD_CHANNELS_FIRST, -1: CONVGRAD_CHANNELS_LAST}  # by the channel axis
cdef dict EXCEPTIONS = {CONVGRAD_TYPE_ERROR: TypeError, CONVGRAD_MEMORY_ERROR: MemoryError}
cdef dict DEVICES = {"cpu": CONVGRAD_DEVICE_CPU, "cuda": CONVGRAD_DEVICE_CUDA}
cdef dict TYPE_CODES = {
    torch.bool: CONVGRAD_BOOL, torch.uint8: CONVGRAD_UINT, torch.bfloat16: CONVGRAD_BFLOAT,
    **dict.fromkeys([torch.int8, torch.int16, torch.int32, torch.int64], CONVGRAD_INT),
    **dict.fromkeys([torch.float16, torch.float32, torch.float64], CONVGRAD_FLOAT),
    **dict.fromkeys([torch.complex64, torch.complex128], CONVGRAD_COMPLEX),
}

cdef object Tensor = torch.Tensor
cdef object get_num_threads = torch.get_num_threads
cdef const convgrad_api* api = convgrad_import()
cdef const DLPackExchangeAPI* exchange = find_exchange()


# ---- Describing a tensor

# A description with its own copy of the shape and strides. The tensor's could change once the GIL is released.
cdef struct TensorSnapshot:
    convgrad_tensor tensor
    int64_t shape[MOST_AXES]
    int64_t strides[MOST_AXES]


cdef const DLPackExchangeAPI* find_exchange() except? NULL:
    if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
        return NULL
    cdef const DLPackExchangeAPI* table = <const DLPackExchangeAPI*>PyCapsule_GetPointer(
        Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api")
    return table if table.version.major == DLPACK_MAJOR_VERSION and table.dltensor_from_py_object_no_sync else NULL


cdef int expect_few_axes(int axes) except -1:
    if axes > MOST_AXES:
        raise ValueError(f"a tensor has {axes} axes; expected at most {MOST_AXES}")
    return 0


cdef const convgrad_tensor* describe_by_attributes(object tensor, TensorSnapshot* snapshot) except NULL:
    # For a PyTorch without the table, whose capsules would change the strides of axes of length 1; and for a tensor
    # that is copied on write, which either would copy.
    cdef convgrad_tensor* described = &snapshot.tensor
    cdef int axis
    device, dtype = tensor.device, tensor.dtype
    if tensor.layout is not torch.strided or dtype not in TYPE_CODES or device.type not in DEVICES:
        raise BufferError(f"a tensor is of {dtype}, with layout {tensor.layout}, on {device}")
    shape, strides = tensor.shape, tensor.stride()
    expect_few_axes(len(shape))
    memset(described, 0, sizeof(convgrad_tensor))
    described.data = <void*><uintptr_t>address_of(tensor)
    described.device.device_type, described.device.device_id = DEVICES[device.type], device.index or 0
    described.dtype.code, described.dtype.bits, described.dtype.lanes = TYPE_CODES[dtype], 8 * tensor.itemsize, 1
    described.ndim, described.shape, described.strides = len(shape), snapshot.shape, snapshot.strides
    for axis in range(described.ndim):
        snapshot.shape[axis], snapshot.strides[axis] = shape[axis], strides[axis]
    return described


cdef const convgrad_tensor* describe(object tensor, TensorSnapshot* snapshot) except? NULL:
    cdef convgrad_tensor* described = &snapshot.tensor
    if tensor is None:
        return NULL
    if not exchange or is_copy_on_write(tensor):
        return describe_by_attributes(tensor, snapshot)
    exchange.dltensor_from_py_object_no_sync(<void*>tensor, described)
    expect_few_axes(described.ndim)
    described.shape = <int64_t*>memcpy(snapshot.shape, described.shape, described.ndim * sizeof(int64_t))
    described.strides = <int64_t*>memcpy(snapshot.strides, described.strides, described.ndim * sizeof(int64_t))
    return described


cdef inline bint is_misaligned(const convgrad_tensor* tensor) noexcept:
    return tensor and (<uintptr_t>tensor.data + tensor.byte_offset) % max(tensor.dtype.bits // 8, 1) != 0


cdef void ask_for_huge_pages_under(const convgrad_tensor* result) noexcept nogil:
    cdef size_t size = result.dtype.bits // 8
    cdef int axis
    for axis in range(result.ndim):
        size *= result.shape[axis]
    prefer_huge_pages(<char*>result.data + result.byte_offset, size)


# ---- From the name of a tensor to its place in a call

ctypedef const convgrad_tensor* TensorPointer

# All that the table's functions take, under the names of convgrad.h. Each function reads a part of it.
cdef struct Arguments:
    TensorPointer x, w, bias, y, z, mask, vol, col
    TensorPointer dy, dx, dw, dbias, dz
    convgrad_norm norm
    convgrad_branch main, shortcut
    bint has_shortcut
    int64_t kernel[MOST_SPATIAL_AXES]
    int64_t size[MOST_SPATIAL_AXES]
    convgrad_conv_options conv_options
    convgrad_columns_options columns_options
    convgrad_unit_options unit_options

cdef Arguments template  # only the addresses of its fields are used


cdef size_t at(TensorPointer* field) noexcept:
    """The offset in bytes of a field of `template`, and so of any Arguments."""
    return <char*>field - <char*>&template


cdef dict branch_offsets(convgrad_branch* branch, str suffix):
    offsets = dict(
        w=at(&branch.w), scale=at(&branch.scale), bias=at(&branch.bias),
        running_mean=at(&branch.running_mean), running_var=at(&branch.running_var),
        conv=at(&branch.conv), mean=at(&branch.mean), invstd=at(&branch.invstd),
        dw=at(&branch.dw), dscale=at(&branch.dscale), dbias=at(&branch.dbias),
    )
    return {name + suffix: offset for name, offset in offsets.items()}


cdef dict CONV_OFFSETS = dict(
    x=at(&template.x), w=at(&template.w), bias=at(&template.bias), y=at(&template.y),
    dx=at(&template.dx), dw=at(&template.dw), dbias=at(&template.dbias), dy=at(&template.dy),
    z=at(&template.conv_options.added), added_to_dx=at(&template.conv_options.added),
    alpha=at(&template.conv_options.alpha),
)
cdef dict COLUMNS_OFFSETS = dict(vol=at(&template.vol), col=at(&template.col))
cdef dict AFTER_NORM_OFFSETS = dict(
    z=at(&template.z), y=at(&template.y), mask=at(&template.mask), dz=at(&template.dz), dy=at(&template.dy),
    alpha=at(&template.unit_options.alpha), dalpha=at(&template.unit_options.dalpha),
)
cdef dict NORM_OFFSETS = AFTER_NORM_OFFSETS | dict(
    x=at(&template.norm.x), scale=at(&template.norm.scale), bias=at(&template.norm.bias),
    running_mean=at(&template.norm.running_mean), running_var=at(&template.norm.running_var),
    mean=at(&template.norm.mean), invstd=at(&template.norm.invstd),
    dx=at(&template.norm.dx), dscale=at(&template.norm.dscale), dbias=at(&template.norm.dbias),
)
cdef dict UNIT_OFFSETS = (
    AFTER_NORM_OFFSETS
    | dict(x=at(&template.main.x), dx=at(&template.main.dx), added_to_dx=at(&template.main.added_to_dx))
    | branch_offsets(&template.main, "") | branch_offsets(&template.shortcut, "_z")
)
# The inputs that the table reads at any address, unless it updates them.
cdef set PARAMETERS = {"alpha"} | {
    name + suffix for name in ("w", "scale", "bias", "running_mean", "running_var") for suffix in ("", "_z")}
cdef dict SHORTCUT_INPUT_OFFSETS = dict(z=at(&template.shortcut.x), dz=at(&template.shortcut.dx))


# ---- The operations

ctypedef convgrad_status (*Operation)(convgrad_context* context, Arguments* a) noexcept nogil


cdef convgrad_status run_conv(convgrad_context* context, Arguments* a) noexcept nogil:
    return api.conv(context, a.x, a.w, a.bias, a.y, &a.conv_options)


cdef convgrad_status run_conv_transpose(convgrad_context* context, Arguments* a) noexcept nogil:
    return api.conv_transpose(context, a.y, a.w, NULL, a.bias, a.x, &a.conv_options)


cdef convgrad_status run_conv_grad(convgrad_context* context, Arguments* a) noexcept nogil:
    return api.conv_grad(context, a.x, a.w, a.dy, a.dx, a.dw, a.dbias, &a.conv_options)


cdef convgrad_status run_vol2col(convgrad_context* context, Arguments* a) noexcept nogil:
    return api.vol2col(context, a.vol, a.kernel, a.col, &a.columns_options)


cdef convgrad_status run_col2vol(convgrad_context* context, Arguments* a) noexcept nogil:
    return api.col2vol(context, a.col, a.size, a.vol, &a.columns_options)


cdef convgrad_status run_normalize(convgrad_context* context, Arguments* a) noexcept nogil:
    return api.normalize(context, &a.norm, a.z, a.y, a.mask, &a.unit_options)


cdef convgrad_status run_normalize_grad(convgrad_context* context, Arguments* a) noexcept nogil:
    return api.normalize_grad(context, &a.norm, a.z, a.mask, a.dy, a.dz, &a.unit_options)


cdef convgrad_status run_resnet_unit(convgrad_context* context, Arguments* a) noexcept nogil:
    return api.resnet_unit(context, &a.main, &a.shortcut if a.has_shortcut else NULL, a.z, a.y, a.mask, &a.unit_options)


cdef convgrad_status run_resnet_unit_grad(convgrad_context* context, Arguments* a) noexcept nogil:
    a.main.added = a.z
    return api.resnet_unit_grad(
        context, &a.main, &a.shortcut if a.has_shortcut else NULL, a.mask, a.dy, a.dz, &a.unit_options)


# Each one's function, and the offsets of the tensors that it knows.
cdef dict OPERATIONS = {
    "conv": (<uintptr_t>run_conv, CONV_OFFSETS),
    "conv_transpose": (<uintptr_t>run_conv_transpose, CONV_OFFSETS),
    "conv_grad": (<uintptr_t>run_conv_grad, CONV_OFFSETS),
    "vol2col": (<uintptr_t>run_vol2col, COLUMNS_OFFSETS),
    "col2vol": (<uintptr_t>run_col2vol, COLUMNS_OFFSETS),
    "normalize": (<uintptr_t>run_normalize, NORM_OFFSETS),
    "normalize_grad": (<uintptr_t>run_normalize_grad, NORM_OFFSETS),
    "resnet_unit": (<uintptr_t>run_resnet_unit, UNIT_OFFSETS),
    "resnet_unit_grad": (<uintptr_t>run_resnet_unit_grad, UNIT_OFFSETS),
}


cdef int read_per_axis(object values, int64_t* target) except -1:
    if len(values) > MOST_SPATIAL_AXES:
        raise ValueError(f"{len(values)} axes are named; expected at most {MOST_SPATIAL_AXES}")
    for axis, value in enumerate(values):
        target[<int>axis] = value
    return 0


cdef int read_window(object options, convgrad_window* window) except -1:
    read_per_axis(options.stride, window.stride)
    read_per_axis(options.dilation, window.dilation)
    read_per_axis(options.padding[::2], window.before)
    return read_per_axis(options.padding[1::2], window.after)


cdef int read_conv_options(object conv, Arguments* a) except -1:
    read_window(conv, &a.conv_options.window)
    a.conv_options.groups, a.conv_options.padding_mode = conv.groups, PADDING_MODES.index(conv.padding_mode)
    a.conv_options.algorithm = a.unit_options.algorithm = ALGORITHMS[conv.algorithm]
    a.conv_options.activation, a.conv_options.slope = C_ACTIVATIONS[conv.act].code, conv.slope
    a.main.window, a.main.groups = a.conv_options.window, conv.groups
    return 0


cdef int read_columns_options(object columns, Arguments* a) except -1:
    a.columns_options = convgrad_default_columns_options(len(columns.kernel))
    read_window(columns, &a.columns_options.window)
    a.columns_options.layout = LAYOUTS[channel_axis(columns.layout)]
    a.columns_options.padding_mode = PADDING_MODES.index(columns.padding_mode)
    read_per_axis(columns.kernel, a.kernel)
    return read_per_axis(columns.size, a.size)


cdef int read_norm_options(object norm, Arguments* a) except -1:
    a.unit_options.mode, a.unit_options.eps = MODES[norm.mode], norm.eps
    a.unit_options.momentum = 1 - norm.momentum  # convgrad's is the weight of the old value
    a.unit_options.activation, a.unit_options.slope = C_ACTIVATIONS[norm.act].code, norm.slope
    return 0


# One field of a record of tensors, resolved.
cdef struct Operand:
    int index  # in its record
    size_t offset  # in bytes, of its pointer in Arguments
    bint is_result
    bint is_updated  # an input that the call writes to
    bint is_parameter


cdef class Kernel:
    """One operation of the C table with its options, as a function of a record of inputs and one of results to fill.

    The two types of record are named tuples. The name of each field is looked up here, once: one that the operation
    does not know is an error, unless it is among those `ignored`. The options are the records of `_ops`.
    """

    cdef Operation operation
    cdef Arguments arguments  # with the options set, and no tensors
    cdef Operand operands[MOST_TENSORS]
    cdef int operand_count
    cdef object input_type, result_type

    def __init__(self, name, input_type, result_type, *, conv=None, shortcut=None, columns=None, norm=None,
                 norm_groups=0, ignored=()):
        cdef Arguments* a = &self.arguments
        function, offsets = OPERATIONS[name]
        self.operation, self.input_type, self.result_type = <Operation><uintptr_t>function, input_type, result_type
        a.norm, a.main, a.shortcut = convgrad_default_norm(), convgrad_default_branch(), convgrad_default_branch()
        a.conv_options, a.unit_options = convgrad_default_conv_options(), convgrad_default_unit_options()
        a.norm.groups = norm_groups
        if conv is not None:
            read_conv_options(conv, a)
        if columns is not None:
            read_columns_options(columns, a)
        if norm is not None:
            read_norm_options(norm, a)
        if shortcut is not None:
            read_window(shortcut, &a.shortcut.window)
            a.has_shortcut, a.shortcut.groups, offsets = True, shortcut.groups, offsets | SHORTCUT_INPUT_OFFSETS

        fields = [*input_type._fields, *result_type._fields]
        if not len(set(fields)) == len(fields) <= MOST_TENSORS:
            raise AssertionError(f"{name} is given the tensors {fields}; expected up to {MOST_TENSORS}, each once")
        is_training = norm is not None and norm.mode == "train"
        for record_type in input_type, result_type:
            for index, field in enumerate(record_type._fields):
                if field in ignored:
                    continue
                if field not in offsets:
                    raise AssertionError(f"{name} has no tensor {field!r}; expected one of {list(offsets)}")
                self.operands[self.operand_count] = Operand(
                    index=index, offset=offsets[field], is_result=record_type is result_type,
                    is_updated=is_training and field.startswith("running_"), is_parameter=field in PARAMETERS)
                self.operand_count += 1

    def __call__(self, inputs, results):
        # The tensors are dense ones with their values at their addresses, or None. A refused call writes nothing.
        cdef Arguments arguments = self.arguments  # a copy, since any number of threads may be here
        cdef TensorSnapshot snapshots[MOST_TENSORS]
        cdef TensorPointer described[MOST_TENSORS]
        cdef convgrad_context context = convgrad_default_context()
        cdef convgrad_status status
        cdef const Operand* operand
        cdef int number
        if type(inputs) is not self.input_type or type(results) is not self.result_type:
            raise AssertionError(f"the records are {type(inputs)} and {type(results)}; "
                                 f"expected {self.input_type} and {self.result_type}")
        aligned_copies = []
        for number in range(self.operand_count):
            operand = &self.operands[number]
            tensor = (<tuple>(results if operand.is_result else inputs))[operand.index]
            if operand.is_updated and tensor is not None:
                tensor.data_ptr()  # gives one that is copied on write its own memory
            described[number] = describe(tensor, &snapshots[number])
            if is_misaligned(described[number]) and (operand.is_updated or not operand.is_parameter):
                copy = tensor.detach().clone()
                aligned_copies.append((tensor, copy, operand.is_updated))
                described[number] = describe(copy, &snapshots[number])
            (<TensorPointer*>(<char*>&arguments + operand.offset))[0] = described[number]
        context.threads = get_num_threads()
        with nogil:
            for number in range(self.operand_count):
                if self.operands[number].is_result and described[number]:
                    ask_for_huge_pages_under(described[number])
            status = self.operation(&context, &arguments)
        if status:
            raise EXCEPTIONS.get(status, ValueError)(context.message.decode("utf-8", "replace"))
        for tensor, copy, is_updated in aligned_copies:
            if is_updated:
                tensor.data.copy_(copy)


# ---- The key of a plan

cdef struct Signature:
    int64_t length  # in words
    int64_t words[LONGEST_SIGNATURE]

# Each value starts with a word for its kind, so that no two lists of arguments give the same words.
cdef enum Kind:
    NONE
    BOOL
    INT
    FLOAT
    STRING
    SEQUENCE
    TENSOR


cdef inline int append_bytes(Signature* signature, const void* start, size_t size) except -1:
    """It fills the last word up with zeros."""
    cdef int64_t count = (size + sizeof(int64_t) - 1) // sizeof(int64_t)
    if signature.length + count > LONGEST_SIGNATURE:
        raise ValueError("the call has too many axes")
    if count:
        signature.words[signature.length + count - 1] = 0
        memcpy(&signature.words[signature.length], start, size)
    signature.length += count
    return 0


cdef inline int append_head(Signature* signature, Kind kind, int64_t number) except -1:
    cdef int64_t[2] head = [kind, number]
    return append_bytes(signature, head, sizeof(head))


cdef int append_value(Signature* signature, object value) except -1:
    cdef TensorSnapshot snapshot
    cdef TensorPointer tensor
    cdef double number
    cdef Py_ssize_t size
    cdef const char* text
    if value is None:
        return append_head(signature, NONE, 0)
    if type(value) is int or type(value) is bool:
        return append_head(signature, INT if type(value) is int else BOOL, value)
    if isinstance(value, float):
        number = value
        append_head(signature, FLOAT, 0)
        return append_bytes(signature, &number, sizeof(number))
    if type(value) is str:
        text = PyUnicode_AsUTF8AndSize(value, &size)
        append_head(signature, STRING, size)
        return append_bytes(signature, text, size)
    if isinstance(value, (list, tuple)):
        append_head(signature, SEQUENCE, len(value))
        for entry in value:
            append_value(signature, entry)
        return 0
    if not PyObject_TypeCheck(value, <PyTypeObject*>Tensor):  # isinstance would ask its metaclass
        if isinstance(value, Integral):  # a layer keeps NumPy's integers as it was given them
            return append_head(signature, INT, int(value))
        raise TypeError(f"an argument is of type {type(value).__name__}")
    tensor = describe(value, &snapshot)
    append_head(signature, TENSOR, tensor.ndim)
    append_bytes(signature, &tensor.device, sizeof(tensor.device))
    append_bytes(signature, &tensor.dtype, sizeof(tensor.dtype))
    append_bytes(signature, tensor.shape, tensor.ndim * sizeof(int64_t))
    return append_bytes(signature, tensor.strides, tensor.ndim * sizeof(int64_t))


def signature_of(*values):
    """Bytes that tell apart any two calls but for their tensors' values; or None, if it cannot read them all."""
    cdef Signature signature
    signature.length = 0
    try:
        append_value(&signature, values)
    except (RuntimeError, BufferError, ValueError, TypeError, OverflowError):
        return None
    return (<char*>signature.words)[:signature.length * sizeof(int64_t)]


def hidden_from_compiler(function):
    """`torch.compiler.disable`, but that imports the compiler only once it watches for Python frames. This has none."""
    def run(*arguments):
        return (torch.compiler.disable(function) if is_compiler_watching() else function)(*arguments)
    return run
