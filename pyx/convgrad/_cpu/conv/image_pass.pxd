from convgrad._cpu.conv.job cimport Job
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.runtime.team cimport Team


# The output is not empty.
cdef void plan_image_pass(Plan* plan, const Job* job, Team* team) noexcept nogil
# If the epilogue measures, `moments` receives [split][channel]. Otherwise it is NULL.
cdef void run_image_pass(const Plan* plan, Team* team, Moments* moments) noexcept nogil
