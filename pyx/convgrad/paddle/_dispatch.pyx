"""Registers the kernels with Paddle, and takes each of their calls to an operation, or else to Paddle's own kernel.

    a graph's context  --+                             +-- done
                         +--> Call --> the operation --+
    eager arguments    --+                             +-- declined --> Paddle's kernel, or an error if it has none

No call runs Python or takes the GIL. Paddle cannot unregister a kernel, so while convgrad is off it declines all.
C++ exceptions pass through these functions, which `noexcept` does not prevent: it speaks only of Python's.
"""

from libc.stdint cimport int32_t, uint8_t, uintptr_t
from libc.stdio cimport snprintf
from libc.string cimport memset, strcpy, strlen

from convgrad.capi cimport (
    CONVGRAD_ALGORITHM_DIRECT, CONVGRAD_MEMORY_ERROR, CONVGRAD_MESSAGE_BYTES, convgrad_api, convgrad_default_context,
    convgrad_import,
)
from convgrad.paddle._batch_norm cimport run_batch_norm, run_batch_norm_grad
from convgrad.paddle._bias cimport run_bias, run_bias_grad
from convgrad.paddle._call cimport Argument, Call, Name, Operation, argument, is_given, read_shape
from convgrad.paddle._capi cimport (
    PADDLE_SYMBOL_COUNT, PADDLE_SYMBOLS, PD_ALL_LAYOUT, PD_ARG_TYPE_BOOL, PD_ARG_TYPE_FLOAT32, PD_ARG_TYPE_INT32,
    PD_ARG_TYPE_INT_ARRAY, PD_ARG_TYPE_LIST_INT32, PD_ARG_TYPE_OPTIONAL_TENSOR, PD_ARG_TYPE_STRING, PD_ARG_TYPE_TENSOR,
    PD_EXCEPTION_BYTES, PD_FLOAT32, PD_FLOAT64, PD_INVALID_ARGUMENT, PD_NOT_FOUND, PD_RESOURCE_EXHAUSTED, PaddleApi,
    PD_DeviceContext, PD_ErrorSummary, PD_KernelContext, PD_Tensor,
)
from convgrad.paddle._conv cimport run_conv, run_conv_grad, run_conv_transpose, run_conv_transpose_grad
from convgrad.paddle._prelu cimport run_prelu, run_prelu_grad
from convgrad.paddle._tally cimport SHOWN_TENSORS, Key, count_call, is_counting, seconds_now
from convgrad.paddle._threads cimport Region, end_region, offer_threads
from convgrad.paddle._unit cimport run_unit, run_unit_grad

from convgrad._algorithms import ALGORITHMS
from convgrad.paddle import _call


cdef extern from "entry_points.h" nogil:
    enum:
        MOST_KERNELS, MOST_FORWARDED_WORDS, MOST_FLOATS

    ctypedef struct Entries:
        void* graph
        void* eager

    const Entries ENTRIES[]
    void (*on_graph_call)(int kernel, void* context) noexcept nogil
    void (*on_eager_call)(int kernel, void* device, const float* floats, void* words) noexcept nogil
    uintptr_t next_word(void* words)
    void call_eager_entry(void* entry, void* device, const float* floats, const uintptr_t* words)

cdef enum:
    MOST_PARAMETERS = 40
    LONGEST_NAME = 63  # of a kernel
    OFF = -1  # in place of an algorithm
    UNUSED = -1  # in place of a Name

cdef dict OPERATIONS = {
    "conv": <uintptr_t>run_conv, "conv_grad": <uintptr_t>run_conv_grad,
    "conv_transpose": <uintptr_t>run_conv_transpose, "conv_transpose_grad": <uintptr_t>run_conv_transpose_grad,
    "bias": <uintptr_t>run_bias, "bias_grad": <uintptr_t>run_bias_grad,
    "prelu": <uintptr_t>run_prelu, "prelu_grad": <uintptr_t>run_prelu_grad,
    "batch_norm": <uintptr_t>run_batch_norm, "batch_norm_grad": <uintptr_t>run_batch_norm_grad,
    "unit": <uintptr_t>run_unit, "unit_grad": <uintptr_t>run_unit_grad,
}
cdef dict PARAMETER_TYPES = {
    "input": PD_ARG_TYPE_TENSOR, "optional input": PD_ARG_TYPE_OPTIONAL_TENSOR, "output": PD_ARG_TYPE_TENSOR,
    "bool": PD_ARG_TYPE_BOOL, "int": PD_ARG_TYPE_INT32, "float": PD_ARG_TYPE_FLOAT32, "string": PD_ARG_TYPE_STRING,
    "ints": PD_ARG_TYPE_LIST_INT32, "IntArray": PD_ARG_TYPE_INT_ARRAY,
}
cdef dict DTYPES = {"float32": PD_FLOAT32, "float64": PD_FLOAT64}

# One kernel in one type.
cdef struct Registration:
    char name[LONGEST_NAME + 1]
    int dtype
    Operation operation
    Entries stock  # NULL where Paddle has no kernel
    bint runs_while_off
    # The parameters are the inputs, then the attributes, then the outputs.
    int input_count, attribute_count, parameter_count
    int types[MOST_PARAMETERS]
    int names[MOST_PARAMETERS]

# A call as it came from Paddle, to be handed on unchanged.
cdef struct Original:
    PD_KernelContext* context  # of a graph's call; the other fields are of an eager one
    void* device
    const float* floats
    uintptr_t words[MOST_PARAMETERS]

cdef const convgrad_api* api = convgrad_import()
cdef PaddleApi paddle
cdef Registration registrations[MOST_KERNELS]
cdef int registration_count = 0
cdef int algorithm = OFF


# ---- Reading the arguments

cdef void read_from_graph(const Registration* kernel, PD_KernelContext* context, Call* call) noexcept nogil:
    cdef int first_output = kernel.input_count + kernel.attribute_count
    cdef int index, attribute, kind
    cdef Argument* target
    call.device = paddle.PD_KernelContextGetDeviceContext(context)
    for index in range(kernel.parameter_count):
        if kernel.names[index] == UNUSED:  # as every IntArray is, which a graph may hold as a tensor that would throw
            continue
        target, kind = argument(call, <Name>kernel.names[index]), kernel.types[index]
        attribute = index - kernel.input_count
        if index < kernel.input_count:
            target.tensor = paddle.PD_KernelContextInputAt(context, index)
        elif index >= first_output:
            target.tensor = paddle.PD_KernelContextOutputAt(context, index - first_output)
        elif kind == PD_ARG_TYPE_BOOL:
            target.integer = paddle.PD_KernelContextBoolAttrAt(context, attribute)
        elif kind == PD_ARG_TYPE_INT32:
            target.integer = paddle.PD_KernelContextInt32AttrAt(context, attribute)
        elif kind == PD_ARG_TYPE_FLOAT32:
            target.real = paddle.PD_KernelContextFloatAttrAt(context, attribute)
        elif kind == PD_ARG_TYPE_STRING:
            target.text = paddle.PD_KernelContextStringAttrAt(context, attribute)
        else:
            target.ints = paddle.PD_KernelContextListInt32AttrAt(context, attribute)


cdef void read_eager(const Registration* kernel, const Original* original, Call* call) noexcept nogil:
    # Numbers come by value, and all else by address.
    cdef int floats_read = 0, words_read = 0
    cdef int index, kind
    cdef uintptr_t word = 0
    cdef Argument* target
    call.device = <PD_DeviceContext*>original.device
    for index in range(kernel.parameter_count):
        kind = kernel.types[index]
        if kind == PD_ARG_TYPE_FLOAT32:
            floats_read += 1
        else:
            word, words_read = original.words[words_read], words_read + 1
        if kernel.names[index] == UNUSED:
            continue
        target = argument(call, <Name>kernel.names[index])
        if kind == PD_ARG_TYPE_TENSOR:
            target.tensor = <PD_Tensor*>word
        elif kind == PD_ARG_TYPE_OPTIONAL_TENSOR:
            target.tensor = paddle.PD_OptionalTensorGetPointer(<PD_Tensor*>word)
        elif kind == PD_ARG_TYPE_BOOL:
            target.integer = <uint8_t>word
        elif kind == PD_ARG_TYPE_INT32:
            target.integer = <int32_t>word
        elif kind == PD_ARG_TYPE_FLOAT32:
            target.real = original.floats[floats_read - 1]
        elif kind == PD_ARG_TYPE_STRING:
            target.text = paddle.PD_StringAttr(<void*>word)
        else:
            target.ints = paddle.PD_ListInt32Attr(<void*>word)


# ---- A call

cdef void fail(const Registration* kernel, int code, const char* reason) noexcept nogil:
    # Throws Paddle's exception, and so does not return.
    cdef char message[CONVGRAD_MESSAGE_BYTES + LONGEST_NAME + 2]
    snprintf(message, sizeof(message), "%s: %s", kernel.name, reason)
    cdef PD_ErrorSummary summary = PD_ErrorSummary(code, &message[0], strlen(message), sizeof(message) - 1)
    cdef void* exception = paddle.allocate_exception(PD_EXCEPTION_BYTES)
    paddle.construct_exception(exception, &summary, "convgrad.paddle", 0)
    paddle.throw_exception(exception, paddle.exception_type, paddle.destroy_exception)


cdef void run_stock(const Registration* kernel, const Original* original) noexcept nogil:
    if original.context:
        (<void (*)(PD_KernelContext*) noexcept nogil>kernel.stock.graph)(original.context)
    else:
        call_eager_entry(kernel.stock.eager, original.device, original.floats, original.words)


cdef void add_to_report(const Registration* kernel, Call* call, double seconds) noexcept nogil:
    cdef Key key
    cdef Name name
    cdef int index
    memset(&key, 0, sizeof(key))
    key.kernel = kernel.name
    for index in range(kernel.input_count):
        name = <Name>kernel.names[index]
        if kernel.names[index] != UNUSED and is_given(call, name) and key.tensor_count < SHOWN_TENSORS:
            key.ranks[key.tensor_count] = read_shape(call, name, key.shapes[key.tensor_count])
            key.tensor_count += 1
    if call.status:
        strcpy(key.reason, call.context.message)
    count_call(&key, seconds)


cdef void run(const Registration* kernel, const Original* original) noexcept nogil:
    cdef int chosen = algorithm  # read once, since another thread may switch it
    if chosen == OFF and kernel.stock.graph:
        run_stock(kernel, original)
        return
    if chosen == OFF and not kernel.runs_while_off:
        fail(kernel, PD_NOT_FOUND, "Paddle has no such kernel for the CPU, and convgrad.paddle is not enabled")

    cdef bint is_reported = is_counting()
    cdef double start = seconds_now() if is_reported else 0
    cdef Call call
    cdef Region region
    memset(&call, 0, sizeof(call))
    call.paddle, call.api, call.dtype, call.context = &paddle, api, kernel.dtype, convgrad_default_context()
    call.algorithm = CONVGRAD_ALGORITHM_DIRECT if chosen == OFF else chosen
    if original.context:
        read_from_graph(kernel, original.context, &call)
    else:
        read_eager(kernel, original, &call)
    offer_threads(&region, &call.context, api)
    kernel.operation(&call)
    end_region(&region)
    if call.status and kernel.stock.graph:
        run_stock(kernel, original)
    elif call.status:
        fail(kernel, PD_RESOURCE_EXHAUSTED if call.status == CONVGRAD_MEMORY_ERROR else PD_INVALID_ARGUMENT,
             call.context.message)
    if is_reported and not call.is_ignored:
        add_to_report(kernel, &call, seconds_now() - start)


cdef void run_in_graph(int number, void* context) noexcept nogil:
    cdef Original original
    original.context = <PD_KernelContext*>context
    run(&registrations[number], &original)


cdef void run_eagerly(int number, void* device, const float* floats, void* words) noexcept nogil:
    cdef const Registration* kernel = &registrations[number]
    cdef Original original
    cdef int index, count = 0
    memset(&original, 0, sizeof(original))
    original.device, original.floats = device, floats
    for index in range(kernel.parameter_count):
        if kernel.types[index] != PD_ARG_TYPE_FLOAT32:
            original.words[count] = next_word(words)
            count += 1
    run(kernel, &original)


# ---- Registering

on_graph_call, on_eager_call = run_in_graph, run_eagerly
SYMBOLS = tuple([PADDLE_SYMBOLS[symbol].name.decode() for symbol in range(PADDLE_SYMBOL_COUNT)])


def bind(addresses):
    """Takes the address of each of SYMBOLS."""
    for index, name in enumerate(SYMBOLS):
        (<uintptr_t*>(<char*>&paddle + PADDLE_SYMBOLS[<int>index].offset))[0] = addresses[name]


cdef void keep_default_arguments(const void* key, void* kernel) noexcept nogil:
    # Paddle offers each new kernel to a function that may change the types and layouts of its tensors.
    pass


def register(kernel, dtype, stock_entries):
    """Puts a `Kernel` in the place of Paddle's own, whose entries for graphs and eager mode have these addresses."""
    global registration_count
    parameters = kernel.parameters
    floats = sum([parameter.type == "float" for parameter in parameters])
    if (registration_count == MOST_KERNELS or len(kernel.name) > LONGEST_NAME or len(parameters) > MOST_PARAMETERS
            or floats > MOST_FLOATS or (stock_entries and len(parameters) - floats > MOST_FORWARDED_WORDS)):
        raise AssertionError(f"there is no room for {kernel.name}; expected it to fit the limits of entry_points.h")
    cdef Registration* entry = &registrations[registration_count]
    strcpy(entry.name, kernel.name.encode())
    entry.dtype, entry.operation = DTYPES[dtype], <Operation><uintptr_t>OPERATIONS[kernel.operation]
    graph, eager = stock_entries or (0, 0)
    entry.stock, entry.runs_while_off = Entries(<void*><uintptr_t>graph, <void*><uintptr_t>eager), kernel.runs_while_off
    entry.input_count, entry.attribute_count = len(kernel.inputs.split()), len(kernel.attributes.split())
    entry.parameter_count = len(parameters)
    for index, parameter in enumerate(parameters):
        entry.types[<int>index] = PARAMETER_TYPES[parameter.type]
        entry.names[<int>index] = _call.Name[parameter.name.upper()] if parameter.is_used else UNUSED
    cdef int first_output = entry.input_count + entry.attribute_count
    paddle.PD_RegisterPhiKernel(
        entry.name, "CPU", entry.dtype, PD_ALL_LAYOUT, entry.input_count, entry.types, entry.attribute_count,
        &entry.types[entry.input_count], entry.parameter_count - first_output, &entry.types[first_output],
        <void*>keep_default_arguments, ENTRIES[registration_count].graph, ENTRIES[registration_count].eager)
    registration_count += 1


def set_algorithm(name):
    """None switches the kernels off."""
    global algorithm
    algorithm = OFF if name is None else ALGORITHMS[name]
