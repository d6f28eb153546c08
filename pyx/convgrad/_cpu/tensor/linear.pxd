from libc.stdint cimport int64_t

from convgrad._core.problem cimport MAX_RANK, View
from convgrad._cpu.kernels.simd cimport Mode, Simd
from convgrad._cpu.tensor.strided cimport Direction, Strided


# A strided operand of any rank, read as one sequence of elements, like NumPy's `flat`. Its axes go from the outermost
# in. Those of length 1 are dropped, and those that continue each other in memory are merged.
cdef struct Linear:
    Strided array  # for its data and type; its steps are not used
    int rank
    int64_t shape[MAX_RANK]  # in elements
    int64_t step[MAX_RANK]  # in bytes

cdef void begin_linear(Linear* linear, const Strided* array) noexcept nogil
cdef void add_axis(Linear* linear, int64_t count, int64_t step) noexcept nogil
cdef void move_range(const Simd* simd, const Linear* linear, int64_t first, int64_t count, char* packed,
                     Direction direction, Mode mode) noexcept nogil
cdef const char* read_range(const Simd* simd, const Linear* linear, int64_t first, int64_t count,
                            char* buffer) noexcept nogil
cdef void order_axes(const View* view, int* order) noexcept nogil
cdef Strided view_array(const View* view) noexcept nogil
cdef void linearize_view(Linear* linear, const View* view, const int* order) noexcept nogil


cdef inline bint is_dense(const Linear* linear) noexcept nogil:
    # Whether the elements are adjacent in memory, in their order.
    return linear.rank == 0 or (linear.rank == 1 and linear.step[0] == linear.array.itemsize)
