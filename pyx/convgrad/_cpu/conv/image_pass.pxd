from convgrad._cpu.conv.job cimport Job
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.runtime.team cimport Team


cdef void plan_image_pass(Plan* plan, const Job* job, Team* team) noexcept nogil
cdef void pack_filter(const Plan* plan, Team* team) noexcept nogil
cdef void run_image_pass(const Plan* plan, Team* team, Moments* moments) noexcept nogil
