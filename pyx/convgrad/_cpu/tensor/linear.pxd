from libc.stdint cimport int64_t

from convgrad._core.problem cimport MAX_RANK, View
from convgrad._cpu.tensor.strided cimport Direction, Field
from convgrad._cpu.kernels.leaves cimport Leaves, Mode


# A strided operand of any rank, read as one sequence of elements. Axes go from the outermost in.
cdef struct Flat:
    Field field  # for its data and type
    int rank
    int64_t shape[MAX_RANK]
    int64_t step[MAX_RANK]

cdef void begin_flat(Flat* flat, const Field* field) noexcept nogil
cdef void add_axis(Flat* flat, int64_t count, int64_t step) noexcept nogil
cdef void move_range(const Leaves* leaves, const Flat* flat, int64_t first, int64_t count, char* packed,
                     Direction direction, Mode mode) noexcept nogil
cdef const char* read_range(const Leaves* leaves, const Flat* flat, int64_t first, int64_t count,
                            char* spare) noexcept nogil
cdef void order_axes(const View* view, int* order) noexcept nogil
cdef Field view_field(const View* view) noexcept nogil
cdef void flatten_view(Flat* flat, const View* view, const int* order) noexcept nogil


cdef inline bint is_dense(const Flat* flat) noexcept nogil:
    return flat.rank == 0 or (flat.rank == 1 and flat.step[0] == flat.field.itemsize)
