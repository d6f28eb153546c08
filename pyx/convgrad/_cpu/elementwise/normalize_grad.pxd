from libc.stdint cimport int64_t

from convgrad._core.problem cimport NormProblem, UnitConv
from convgrad._cpu.elementwise.sweep cimport Sweep
from convgrad._cpu.kernels.simd cimport Mode
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.linear cimport Linear
from convgrad._cpu.tensor.prologue cimport NormGrad


# The backward pass of a norm. Arrays of two have an entry for each of the problem's inputs.
cdef struct NormalizeGrad:
    const NormProblem* problem
    NormGrad norms[2]  # what turns dy into the input's dx, once run_normalize_grad has run
    bint needs_sums[2]  # for dx, or for a parameter's gradient
    int sum_count  # for each channel
    bint adds_to_parameters  # their gradients are added to, not written
    Sweep sweep
    Linear x[2]
    Linear z  # the added image, if the activation's derivative needs it
    Linear dy
    Linear saved_g  # where the first pass leaves g: in dz, or in dx for the time being; else its data is NULL
    Mode g_mode  # in which it does so

    # For dx_task.
    Linear dx
    Mode dx_mode
    bint dx_reads_saved_g  # and does not compute g again

# `convs` are the convolutions that will read the inputs' gradients, or NULL.
cdef void plan_normalize_grad(NormalizeGrad* grad, const NormProblem* problem, const UnitConv* convs,
                              Team* team) noexcept nogil
cdef void run_normalize_grad(NormalizeGrad* grad, Team* team) noexcept nogil

# The steps of run_normalize_grad. The pass between the other two has a sum_task for each of summing_tasks.
cdef void begin_normalize_grad(NormalizeGrad* grad, Team* team) noexcept nogil
cdef void sum_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil
cdef void use_sums(const NormalizeGrad* grad, Team* team) noexcept nogil

# A norm on its own also stores dx. It calls plan_dx after plan_normalize_grad, and after use_sums it has a pass with a
# dx_task for each of the sweep's `writing_tasks`.
cdef void plan_dx(NormalizeGrad* grad, Mode mode, int64_t threads) noexcept nogil
cdef void dx_task(const void* args, Team* team, int64_t task, char* local, int thread) noexcept nogil


cdef inline int64_t summing_tasks(const NormalizeGrad* grad) noexcept nogil:
    return grad.sweep.tasks if grad.problem.dz.present or grad.needs_sums[0] or grad.needs_sums[1] else 0
