from convgrad._core.problem cimport UnitProblem
from convgrad._cpu.elementwise.sweep cimport Sweep
from convgrad._cpu.kernels.leaves cimport Mode
from convgrad._cpu.runtime.team cimport Team
from convgrad._cpu.tensor.linear cimport Linear
from convgrad._cpu.tensor.prologue cimport NormGrad


cdef struct NormalizeGrad:
    const UnitProblem* problem
    NormGrad norms[2]  # which turn dy into each branch's dconv, once the pass has run
    bint needs_sums[2]
    Sweep sweep
    Linear conv[2]
    Linear dy, z, dz, dx
    Mode mode
    bint adds_to_parameters

cdef void plan_normalize_grad(NormalizeGrad* task, const UnitProblem* problem, Team* team) noexcept nogil
cdef void run_normalize_grad(NormalizeGrad* task, Team* team) noexcept nogil
# Then, for a branch with no convolution: writes dconv as its dx.
cdef void write_dx(NormalizeGrad* task, Team* team) noexcept nogil
