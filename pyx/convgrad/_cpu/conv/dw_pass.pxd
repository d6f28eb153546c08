from convgrad._cpu.conv.job cimport Job
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.runtime.team cimport Team


cdef void plan_dw_pass(Plan* plan, Plan* fused_dx, const Job* job, Team* team) noexcept nogil
cdef bint run_dw_pass(const Plan* plan, Team* team) noexcept nogil
