from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.runtime.team cimport TaskFunction, Team
from convgrad._cpu.tensor.strided cimport Box


# Packs one of the parts of a filter into the plan's shared scratch.
ctypedef void (*FilterPacker)(const Plan* plan, int64_t part, char* shared, char* local) noexcept nogil

cdef Worker* begin_worker(const Plan* plan, Team* team, int thread, char* local) noexcept nogil
cdef void enter_block(Worker* worker, int64_t task, int64_t block, Box* box) noexcept nogil
cdef char* untransformed_sums(Worker* worker) noexcept nogil
cdef void run_plan(const Plan* plan, Team* team, TaskFunction run, const void* args) noexcept nogil
# For an algorithm's `prepare`.
cdef void pack_filter(const Plan* plan, Team* team, FilterPacker pack, int64_t parts) noexcept nogil
