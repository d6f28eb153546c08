from convgrad._core.problem cimport NormProblem, UnitConv
from convgrad._cpu.elementwise.sweep cimport Sweep
from convgrad._cpu.kernels.simd cimport Mode
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.linear cimport Linear
from convgrad._cpu.tensor.prologue cimport NormGrad


cdef struct NormalizeGrad:
    const NormProblem* problem
    NormGrad norms[2]  # which turn dy into each branch's dconv, once the pass has run
    bint needs_sums[2]
    Sweep sweep
    Linear conv[2]
    Linear dy, z, dx
    Linear passed  # where the sums' pass leaves g, unless its data is NULL: dz, or dx for the time being
    Mode mode, passed_mode
    bint rereads  # dx is made from `passed`
    bint adds_to_parameters

# `convs` are the convolutions that will read the inputs' gradients, or NULL.
cdef void plan_normalize_grad(NormalizeGrad* args, const NormProblem* problem, const UnitConv* convs,
                              Team* team) noexcept nogil
cdef void run_normalize_grad(NormalizeGrad* args, Team* team) noexcept nogil
# For a branch with no convolution, whose dx is dconv. These follow the two above, each its own.
cdef void plan_dx(NormalizeGrad* args, Mode mode) noexcept nogil
cdef void write_dx(NormalizeGrad* args, Team* team) noexcept nogil
