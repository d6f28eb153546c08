from libc.stdint cimport int32_t, int64_t, uintptr_t

from convgrad.capi cimport convgrad_dtype, convgrad_tensor
from convgrad._core.problem cimport Kind, View
from convgrad._core.status cimport Verdict


# A tensor argument. One that is missing or was refused has rank 0 and no `view.present`.
cdef struct Operand:
    const char* name
    bint written
    convgrad_dtype dtype
    int64_t elements
    uintptr_t low  # its bytes lie in low..high, high excluded; both are 0 if it has none
    uintptr_t high
    View view

# In order: each relies on the one before.
cdef void read_shape(Verdict* verdict, const convgrad_tensor* tensor, Operand* operand) noexcept nogil
cdef void read_steps(Verdict* verdict, const convgrad_tensor* tensor, Operand* operand) noexcept nogil
cdef void read_data(Verdict* verdict, const convgrad_tensor* tensor, int32_t device, bint takes_any_address,
                    Operand* operand) noexcept nogil

cdef int64_t count_elements(
    Verdict* verdict, const char* name, int rank, const int64_t* shape, int64_t itemsize
) noexcept nogil

# These pass an operand that is not present.
cdef void expect_float(Verdict* verdict, const Operand* operand) noexcept nogil
cdef void expect_type_of(Verdict* verdict, const Operand* operand, const Operand* model) noexcept nogil
cdef void expect_sum_type_of(Verdict* verdict, const Operand* operand, const Operand* model) noexcept nogil
cdef void expect_kind(Verdict* verdict, const Operand* operand, Kind kind) noexcept nogil
cdef void expect_shape(
    Verdict* verdict, const Operand* operand, int rank, const int64_t* shape, const char* reason
) noexcept nogil

cdef bint has_shape(const View* view, int rank, const int64_t* shape) noexcept nogil
