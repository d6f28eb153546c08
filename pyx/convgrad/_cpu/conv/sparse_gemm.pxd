from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.kernels.simd cimport Factor, Gemm


cdef enum:
    LATENCY_VECTORS = 8  # of sums in a line, from which its FMAs no longer wait for each other
    TURN_LINES = 256  # at most, so that their carried sums take little of L2

# A GEMM, with the factor whose zeros are skipped.
cdef struct Product:
    Factor sparse
    Factor other
    bint is_transposed  # the sparse factor is B

# Adds the scratch of the loops to a plan whose `skipping` has its sizes.
cdef void plan_sparse_gemm(Plan* plan) noexcept nogil
# How the other factor's lines are divided into panels, and the terms into stretches.
cdef int64_t panel_count(const Plan* plan, const Product* product) noexcept nogil
cdef int64_t stretch_terms(const Plan* plan, const Product* product) noexcept nogil
# Marks the sparse factor's values that are not 0, and returns their number.
cdef int64_t mark_factor(const Worker* worker, const Product* product) noexcept nogil
# After that, computes the GEMM into its C.
cdef void multiply_marked(Worker* worker, const Product* product, const Gemm* gemm) noexcept nogil
