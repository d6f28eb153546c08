from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.kernels.simd cimport MIN_VECTOR_RUN
from convgrad._cpu.runtime.integers cimport ceil_div, clamp
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef void place_x(Plan* plan) noexcept nogil
# In both, `tile` has pixels of y and channels of x.
cdef void gather_windows(Worker* worker, const Box* tile) noexcept nogil
cdef void add_windows(Worker* worker, const Box* tile, const Box* box, const Strided* block) noexcept nogil


cdef inline int64_t first_tap_from(const Axis* conv, int64_t output, int64_t cell) noexcept nogil:
    # The first tap of an output's window that reads this cell or a later one; the kernel's size if none does.
    return clamp(ceil_div(cell - output * conv.stride + conv.before, conv.dilation), 0, conv.kernel)


cdef inline bint pays_to_transpose(const Plan* plan, int64_t channels, int64_t taps) noexcept nogil:
    # Whether so many adjacent channels, under so many taps of a row, fill enough of a square.
    return channels >= plan.simd.lanes and taps >= MIN_VECTOR_RUN
