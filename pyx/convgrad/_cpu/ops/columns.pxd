from libc.stdint cimport int64_t

from convgrad._core.problem cimport ColumnsProblem, Kind
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.tensor.blocking cimport Blocking, Footprint
from convgrad._cpu.tensor.strided cimport Box, Strided


# How vol2col or col2vol is cut up. A task is one chunk of channels, one class along each axis, and one block.
cdef struct Columns:
    const Simd* simd
    Strided vol, col  # the latter without its taps
    int64_t channels, chunk, chunks, tasks
    int64_t classes[3]
    Blocking blocks

cdef void begin_columns(Columns* work, const ColumnsProblem* problem, Kind kind, const int64_t* size) noexcept nogil
cdef void cut_columns(Columns* work, Footprint* footprint, double chunk_share, int64_t threads) noexcept nogil
cdef void place_task(const Columns* work, int64_t task, Box* box, int64_t* classes) noexcept nogil
