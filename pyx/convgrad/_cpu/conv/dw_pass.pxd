from convgrad._cpu.conv.job cimport Job
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.runtime.team cimport Team


# The batch is not empty. `fused_dx` is room for the plan of dx, in case this pass is to make it too. Without that room
# the plan is the fallback: dw alone, by a sum that can be trusted on any values.
cdef void plan_dw_pass(Plan* plan, Plan* fused_dx, const Job* job, Team* team) noexcept nogil
# Returns False if dw is still to be made, by the fallback. Any dx and bias gradient are done either way.
cdef bint run_dw_pass(const Plan* plan, Team* team) noexcept nogil
