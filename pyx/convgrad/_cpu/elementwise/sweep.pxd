from libc.stdint cimport int64_t

from convgrad._cpu.kernels.simd cimport COEFFICIENTS, Mode, Row, RowKernel, Simd
from convgrad._cpu.runtime.team cimport TaskFunction, Team
from convgrad._cpu.tensor.linear cimport Linear


cdef enum:
    STRIP = 1024  # elements handled at a time
    SPARE_STRIPS = 5
    TASK_ELEMENTS = 32768

# An elementwise pass in which element i belongs to channel i // inner % channels.
cdef struct Sweep:
    const Simd* simd
    int64_t outer, channels, inner
    bint each  # coefficients and sums are kept per element, in tables that repeat the channels
    int64_t table  # the entries of such a table
    int64_t chunk, chunks, splits, tasks  # a task is a chunk of channels in one cut
    int64_t tally_bytes, spare_bytes

# One task's coefficients and sums, for the channels from `first_channel` on.
cdef struct Tally:
    const Sweep* sweep
    int64_t first_channel, channels, table
    int coefficient_count, sum_count
    const char* coefficients[COEFFICIENTS]
    char* sums[3]
    double* totals[3]
    int64_t unfolded

# The elements of a task: `runs` ranges of `length`, each `period` after the last.
cdef struct Span:
    int64_t first, length, period, runs

cdef void plan_sweep(Sweep* sweep, const Simd* simd, int64_t outer, int64_t channels, int64_t inner,
                     bint may_chunk) noexcept nogil
cdef void run_sweep(const Sweep* sweep, Team* team, TaskFunction run, const void* args) noexcept nogil
cdef Span span_of(const Sweep* sweep, int64_t task) noexcept nogil
cdef void begin_tally(Tally* tally, const Sweep* sweep, int64_t task, char* memory, int sum_count) noexcept nogil
cdef void add_coefficient(Tally* tally, char* memory, const char* per_channel) noexcept nogil
cdef void run_strip(Tally* tally, RowKernel kernel, const Row* strip, int64_t first) noexcept nogil
cdef void end_tally(Tally* tally) noexcept nogil
cdef void aim_strip(const Sweep* sweep, Row* strip, const Linear* result, int64_t first, Mode mode,
                    char* spare) noexcept nogil
cdef void land_strip(const Sweep* sweep, const Row* strip, const Linear* result, int64_t first, Mode mode,
                     char* spare) noexcept nogil


cdef inline char* spare_strip(const Sweep* sweep, char* local, int which) noexcept nogil:
    # A thread's scratch starts with the spare strips; its tallies follow.
    return local + which * (sweep.spare_bytes // SPARE_STRIPS)
