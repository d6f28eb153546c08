from convgrad.capi cimport convgrad_shape, convgrad_tensor
from convgrad._core.status cimport Verdict
from convgrad._core.tensor cimport Operand


cdef enum:
    MAX_OPERANDS = 32  # the fused unit's gradient, with a shortcut, has up to 29
    NO_DEVICE = 0  # for planning: data pointers are ignored

# How a call uses a tensor. OPTIONAL, added to another, lets it be NULL. A PARAMETER is read, and on the CPU need not be
# aligned: weights that are mapped from a safetensors file often are not.
cdef enum:
    SHAPE_ONLY = 0
    READ = 1
    WRITE = 2
    OPTIONAL = 4
    ANY_ADDRESS = 8
    PARAMETER = READ | ANY_ADDRESS

cdef struct OperandList:
    Verdict* verdict
    int count
    Operand operand[MAX_OPERANDS]

cdef void begin_operands(OperandList* call, Verdict* verdict) noexcept nogil

# Never NULL, even after a refusal.
cdef Operand* take(OperandList* call, const char* name, const convgrad_tensor* tensor, int use) noexcept nogil

cdef void allow_in_place(const Operand* result, Operand* source) noexcept nogil
cdef void expect_no_overlap(OperandList* call) noexcept nogil

# Ends a shape query, for a result of `model`'s type.
cdef void answer_shape(
    Verdict* verdict, convgrad_shape shape, const Operand* model, convgrad_shape* answer
) noexcept nogil
