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
    EstimateCache estimate_caches[2]

    bint has_image  # y or dx has a pass of its own
    Plan image
    int64_t max_image_splits  # among the plans that operands with any values would get

    bint has_dw  # there is a pass for dw or the bias gradient; if that makes dx too, `image` may be its `fused_dx`
    Plan dw
    Job fallback_job  # dw alone, for when that pass gives up
    Plan fallback

    bint is_trimmed  # the job lacks the taps that read only padding
    Strided whole_dw  # as the caller gave it, with those taps
    int64_t whole_kernel[3]

# A driver describes `schedule.job` with the first four, and sets any other steps of its output's epilogue. It then
# plans, opens its team and runs.
cdef void begin_job(Job* job, const Geometry* geometry, const Image* x, const Image* w, const Image* y, bint backward,
                    int algorithm) noexcept nogil
cdef void want_image(Job* job, const Image* result, bint accumulate) noexcept nogil
cdef void add_image(Job* job, const Image* added) noexcept nogil  # to y or dx, if it is present
cdef void want_dw(Job* job, const Image* dw) noexcept nogil
cdef void plan_job(Schedule* schedule, Team* team) noexcept nogil
cdef void run_job(const Schedule* schedule, Team* team, Moments* moments) noexcept nogil
