from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry, Image
from convgrad._cpu.conv.job cimport EstimateCache, Job
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.strided cimport Strided


# A job with the plans of all its passes. It points into itself, so it is never copied.
cdef struct Schedule:
    Job job
    Job plain_job  # dw alone, for when `filter` gives up
    Strided whole_dw  # as the caller gave it; the job's lacks the taps that read only padding
    int64_t whole_kernel[3]
    bint is_trimmed, has_image, has_dw
    int64_t max_image_splits  # among the plans that any values would get
    EstimateCache estimate_caches[2]
    Plan image, filter, plain

cdef void begin_job(Job* job, const Geometry* geometry, const Image* x, const Image* w, const Image* y, bint backward,
                    bint direct_only) noexcept nogil
cdef void want_image(Job* job, const Image* result, bint accumulate) noexcept nogil
cdef void want_dw(Job* job, const Image* dw) noexcept nogil
cdef void plan_job(Schedule* schedule, Team* team) noexcept nogil
cdef void run_job(const Schedule* schedule, Team* team, Moments* moments) noexcept nogil
