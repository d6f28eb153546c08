from convgrad.capi cimport convgrad_context, convgrad_status
from convgrad._core.problem cimport Image, UnitProblem
from convgrad._cpu.elementwise.sweep cimport Sweep
from convgrad._cpu.tensor.linear cimport Linear


cdef void plan_unit_sweep(Sweep* sweep, const UnitProblem* problem) noexcept nogil
cdef void linearize_like_conv(Linear* linear, const Image* image, const UnitProblem* problem) noexcept nogil
cdef convgrad_status run_unit(convgrad_context* context, const UnitProblem* problem) noexcept nogil
