"""Describes the operands of a GEMM as two Factors, for sparse_gemm.pyx and integer_gemm.pyx, which pack them anew.

A factor's lines are the rows of A or the columns of B, and each has one value for each term.
"""

from convgrad._cpu.conv.plan cimport uses_integers
from convgrad._cpu.kernels.simd cimport Term
from convgrad._cpu.runtime.integers cimport add_buffer, round_up
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.tensor.blocking cimport Footprint

# The most that a block grows to.
cdef enum:
    MAX_SKIPPING_BLOCK_L2 = 2  # in sizes of L2
    MAX_INTEGER_BLOCK_BYTES = 3 << 20


cdef double room_for_pixels(const Plan* plan, double usual_bytes, double pixels) noexcept nogil:
    cdef const Footprint* footprint = &plan.footprint
    cdef double cells = footprint.density[0] * footprint.density[1] * footprint.density[2]  # for each pixel
    cdef double wanted = pixels * (footprint.per_output + footprint.per_source * cells)
    if uses_integers(plan):
        return max(usual_bytes, min(wanted, <double>MAX_INTEGER_BLOCK_BYTES))
    return max(usual_bytes, min(wanted, MAX_SKIPPING_BLOCK_L2 * cache_size(2)))


cdef void plan_factors(Plan* plan, GemmSize size, int64_t panel_bytes) noexcept nogil:
    plan.factors.panel_bytes = panel_bytes
    plan.factors.columns_at = add_buffer(&plan.local_bytes, round_up(size.columns, plan.simd.lanes) * sizeof(int64_t))
    plan.factors.terms_at = add_buffer(&plan.local_bytes, size.terms * sizeof(Term))


cdef const int64_t* list_columns(Worker* worker, int64_t columns) noexcept nogil:
    # The table serves for the whole task, and grows as it is needed.
    cdef const Plan* plan = worker.plan
    cdef int64_t* offsets = <int64_t*>(worker.local + plan.factors.columns_at)
    cdef int64_t size = plan.simd.real_bytes, panel_bytes = plan.factors.panel_bytes
    cdef int64_t panel = plan.panel if panel_bytes else columns
    cdef int64_t column
    for column in range(worker.listed_columns, columns):
        offsets[column] = column * size if column < panel else offsets[column - panel] + panel_bytes
    worker.listed_columns = max(worker.listed_columns, columns)
    return offsets


cdef void list_factor_terms(const Worker* worker, const Gemm* gemm, Factor* a, Factor* b) noexcept nogil:
    cdef int64_t* a_terms = <int64_t*>(worker.local + worker.plan.factors.terms_at)
    cdef int64_t* b_terms = a_terms + gemm.count
    cdef int64_t term
    for term in range(gemm.count):
        a_terms[term], b_terms[term] = gemm.terms[term].a, gemm.terms[term].b
    a.terms, b.terms = a_terms, b_terms
