from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.runtime.integers cimport range_start
from convgrad._cpu.tensor.strided cimport Box


cdef enum:
    LARGE_TEAM = 64  # threads, for which there are enough tasks where the shape alone has to fix them
    TERMS_PER_SPLIT = 1024  # storing and merging a partial dw then costs about 1% of computing it
    CYCLES_BETWEEN_POLLS = 100000000  # for Ctrl-C

cdef void count_chunks(Plan* plan) noexcept nogil
cdef double largest_share(const Plan* plan) noexcept nogil
# A chunk shrinks in multiples of the units. These two leave `plan.tasks` set.
cdef void parallelize_image(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit) noexcept nogil
cdef void parallelize_dw(Plan* plan, int64_t threads, int64_t group_unit, int64_t out_unit,
                         int64_t row_unit) noexcept nogil
cdef void split_sum(Plan* plan, double cheap_splits, int64_t max_splits, int64_t finest_chunks) noexcept nogil
cdef void locate_block(const Plan* plan, int64_t task, int64_t block, Box* box, int64_t* first_row,
                       int64_t* rows) noexcept nogil


cdef inline int64_t first_block(const Plan* plan, int64_t split) noexcept nogil:
    return range_start(plan.blocks.count, plan.splits, split)
