from libc.stdint cimport int64_t

from convgrad._cpu.elementwise.normalize cimport Normalize
from convgrad._cpu.runtime.team cimport Team


cdef void plan_measure(const Normalize* norm, Team* team) noexcept nogil
# A task is a split of the norm's Sweep. It leaves its Moments in the team's shared scratch, which is [split][group].
cdef void measure_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil
