from libc.stdint cimport int64_t

from convgrad._core.problem cimport ColumnsProblem, Kind
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.tensor.blocking cimport Blocking, Footprint
from convgrad._cpu.tensor.strided cimport Box, Strided


# Where the axes of col start in `col_step`: [batch, channel, three of taps, three of outputs].
cdef enum:
    COL_BATCH = 0
    COL_CHANNEL = 1
    COL_TAPS = 2
    COL_OUTPUTS = 5

# The index of the innermost spatial axis, in arrays that have just the three.
cdef enum:
    ROW_AXIS = 2

# Rough costs, for choosing the number of threads and for knowing a long task.
cdef enum:
    BYTES_PER_CYCLE = 8  # that one thread copies
    MOVE_CYCLES = 200  # to start one call of `move`

# The operands of vol2col or col2vol, and its tasks. A task is one chunk of channels, one class along each axis, and one
# block. For vol2col a class is some of the taps, and for col2vol it is some residues of the stride.
cdef struct Columns:
    const Simd* simd
    Strided vol
    Strided col  # at its first tap, with the outputs as its pixels
    int64_t channels
    int64_t chunk  # channels in a task, at most
    int64_t chunks
    int64_t tasks
    double cycles  # roughly, for all of them
    int64_t classes[3]  # how many there are along each spatial axis
    Blocking blocks

cdef void begin_columns(Columns* work, const ColumnsProblem* problem, Kind kind, const int64_t* size) noexcept nogil
cdef void plan_tasks(Columns* work, Footprint* footprint, double chunk_share, int64_t threads) noexcept nogil
cdef void place_task(const Columns* work, int64_t task, Box* box, int64_t* classes) noexcept nogil


cdef inline int64_t tap_step(const ColumnsProblem* problem, int axis) noexcept nogil:
    # Bytes in col from one tap to the next along a spatial axis.
    return problem.col_step[COL_TAPS + axis]
