from libc.stdint cimport int64_t

from convgrad._core.problem cimport Image, NormProblem, Vector
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.elementwise.sweep cimport Sweep
from convgrad._cpu.kernels.simd cimport Activation, Mode
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.linear cimport Linear
from convgrad._cpu.tensor.strided cimport read_value


cdef struct Normalize:
    const NormProblem* problem
    Moments* moments[2]  # of each branch's channels or groups; NULL to use the running statistics
    char* coefficients[2][3]  # mean, gain, bias
    Sweep sweep
    Linear conv[2]
    Linear z, y
    Mode mode

cdef bint has_planes(const NormProblem* problem) noexcept nogil
cdef void plan_unit_sweep(Sweep* sweep, const NormProblem* problem) noexcept nogil
cdef void linearize_like_conv(Linear* linear, const Image* image, const NormProblem* problem) noexcept nogil
cdef void set_coefficients(Normalize* norm, int index) noexcept nogil
cdef void plan_normalize(Normalize* norm, Team* team) noexcept nogil
cdef void run_normalize(const Normalize* norm, Team* team) noexcept nogil


cdef inline Activation activation_of(const NormProblem* problem) noexcept nogil:
    return Activation(problem.activation, problem.slope)


cdef inline double value_or(const Vector* vector, int64_t index, double default) noexcept nogil:
    return read_value(vector, index) if vector.present else default
