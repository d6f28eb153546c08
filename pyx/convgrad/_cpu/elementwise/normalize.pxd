from libc.stdint cimport int64_t

from convgrad._core.problem cimport Image, NormProblem, Vector
from convgrad._cpu.elementwise.moments cimport Moments
from convgrad._cpu.elementwise.sweep cimport Sweep
from convgrad._cpu.kernels.simd cimport FORWARD_COEFFICIENTS, Activation, Mode
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.linear cimport Linear
from convgrad._cpu.tensor.strided cimport read_value


# Rough costs of the steps between passes, for sharing them among threads.
cdef enum:
    CHANNEL_CYCLES = 50  # to make one channel's coefficients, or to update its statistics
    MERGE_CYCLES = 12  # to add one split's part to a channel's

# The forward pass of a norm. Arrays of two have an entry for each of the problem's inputs.
cdef struct Normalize:
    # The caller sets these.
    const NormProblem* problem
    Moments* moments[2]  # [split][group of channels]; NULL to use the running statistics
    char* coefficients[2][FORWARD_COEFFICIENTS]  # room for a real per channel, which set_coefficients fills

    # plan_normalize sets these.
    Sweep sweep
    Linear x[2]
    Linear z  # the added image, if there is one
    Linear y
    Mode mode  # in which y is stored

cdef bint walks_by_planes(const NormProblem* problem) noexcept nogil
cdef void plan_norm_sweep(Sweep* sweep, const NormProblem* problem) noexcept nogil
cdef void linearize_operand(Linear* linear, const Image* image, const NormProblem* problem) noexcept nogil
cdef void set_coefficients(const Normalize* norm, int index, int64_t splits, Team* team) noexcept nogil
cdef void plan_normalize(Normalize* norm, Team* team) noexcept nogil
cdef void normalize_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil
cdef void run_normalize(const Normalize* norm, Team* team) noexcept nogil


cdef inline Activation activation_of(const NormProblem* problem) noexcept nogil:
    return Activation(problem.activation, problem.slope)


cdef inline double value_or(const Vector* vector, int64_t index, double default) noexcept nogil:
    return read_value(vector, index) if vector.present else default
