from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry
from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.strided cimport Box


# Adds the buffers below to a plan whose algorithm has laid out `plan.sums`.
cdef void plan_sums(Plan* plan) noexcept nogil

# In a task: at its start, after each `blocks_per_flush` blocks and after its last, and at its end.
cdef void begin_sums(Worker* worker) noexcept nogil
cdef void flush_sums(Worker* worker, const Box* box) noexcept nogil
cdef void store_sums(Worker* worker, const Box* box, int64_t split) noexcept nogil

# The first comes before a task's first block, and the others after all tasks.
cdef void clear_partial_bias(const Worker* worker, const Box* box, int64_t split) noexcept nogil
cdef void merge_bias(const Plan* plan, Team* team) noexcept nogil
cdef void merge_dw(const Plan* plan, Team* team) noexcept nogil


cdef inline double* partial_bias(const Plan* plan, char* shared, int64_t split) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    return <double*>(shared + plan.partials_at) + split * shape.groups * shape.out_channels
