from convgrad._core.problem cimport Image, UnitProblem
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.elementwise.sweep cimport Sweep
from convgrad._cpu.kernels.leaves cimport RELU, Activation, Mode
from convgrad._cpu.runtime.processor cimport leaves_for
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.linear cimport Linear


cdef struct Normalize:
    const UnitProblem* problem
    Moments* moments[2]  # of each branch's channels; NULL to use the running statistics
    char* coefficients[2][3]  # mean, gain, bias
    Sweep sweep
    Linear conv[2]
    Linear z, y
    Mode mode

cdef void plan_unit_sweep(Sweep* sweep, const UnitProblem* problem) noexcept nogil
cdef void linearize_like_conv(Linear* linear, const Image* image, const UnitProblem* problem) noexcept nogil
cdef void set_coefficients(Normalize* norm, int index) noexcept nogil
cdef void plan_normalize(Normalize* norm, Team* team) noexcept nogil
cdef void run_normalize(const Normalize* norm, Team* team) noexcept nogil


cdef inline const Activation* activation_of(const UnitProblem* problem) noexcept nogil:
    return &leaves_for(problem.y.kind).activations[RELU] if problem.relu else <const Activation*>NULL
