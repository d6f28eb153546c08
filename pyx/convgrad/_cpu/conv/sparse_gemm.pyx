"""A GEMM that skips the zeros of one factor, and gives the bits of the dense one. skipping.pyx chooses between them.

Either factor (factors.pyx) may be the sparse one. Where it is B, the product is made transposed.

    mark the sparse factor's values that are not 0
    for each turn of its lines:
        for each panel of the other factor's lines:
            for each stretch of terms:
                pack that part of the other factor, which then stays in L1
                for each line: add the products of its marked values to its sums

Each sum takes its terms in the dense one's order, and is carried from one stretch to the next as it stands. So all that
is missing are the steps `sum += 0 * b`, and those change nothing, except that:

  - they make a NaN if b is not finite. So nothing is skipped in a stretch whose panel has such a value;
  - they can change the sign of a sum that is 0. So both microkernels settle it; see sign_settling_zero in gemm.h.
"""

from libc.stdint cimport UINT64_MAX, uint64_t

from convgrad._cpu.conv.factors cimport some_lines, some_terms
from convgrad._cpu.conv.plan cimport Skipping
from convgrad._cpu.kernels.simd cimport MARK_BITS, Simd, SparseGemm, even_step
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, balanced_size, ceil_div, clamp, range_start
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.tensor.prefetch cimport current_prefetch
from convgrad._cpu.tensor.strided cimport vector_bytes

cdef enum:
    CALL_LINES = 32  # in one call of the microkernel; whole cache lines of C, if they are transposed into it


cdef void plan_sparse_gemm(Plan* plan) noexcept nogil:
    # A panel is as wide as a full word of marks allows. If that would be too narrow, the stretches are shorter.
    cdef Skipping* skipping = &plan.skipping
    cdef int64_t panel_bytes = <int64_t>(plan.tuning.sparse_panel_l1 * cache_size(1))
    cdef int64_t vector = vector_bytes(plan.simd)
    cdef int64_t row_bytes = clamp(panel_bytes // MARK_BITS // CACHE_LINE * CACHE_LINE, LATENCY_VECTORS * vector,
                                   plan.simd.sparse_nr * vector)
    skipping.max_panel_lines = row_bytes // plan.simd.real_bytes
    skipping.max_stretch_terms = min(panel_bytes // row_bytes, <int64_t>MARK_BITS)
    skipping.marks_at = add_buffer(&plan.local_bytes, ceil_div(skipping.max_terms, skipping.max_stretch_terms)
                                   * skipping.max_lines * sizeof(uint64_t))
    skipping.panel_at = add_buffer(&plan.local_bytes, skipping.max_stretch_terms * row_bytes)
    skipping.carried_at = add_buffer(&plan.local_bytes, min(skipping.max_lines, <int64_t>TURN_LINES) * row_bytes)


cdef int64_t panel_count(const Plan* plan, const Product* product) noexcept nogil:
    return ceil_div(product.other.line_count, plan.skipping.max_panel_lines)


cdef int64_t stretch_terms(const Plan* plan, const Product* product) noexcept nogil:
    cdef int64_t most = plan.skipping.max_stretch_terms
    return min(balanced_size(product.sparse.term_count, most, plan.simd.lanes), most)


cdef inline uint64_t* marks_of(const Worker* worker, const Product* product, int64_t stretch) noexcept nogil:
    return <uint64_t*>(worker.local + worker.plan.skipping.marks_at) + stretch * product.sparse.line_count


cdef int64_t mark_factor(const Worker* worker, const Product* product) noexcept nogil:
    cdef int64_t terms = stretch_terms(worker.plan, product)
    cdef int64_t nonzeros = 0
    cdef int64_t stretch
    cdef Factor part
    for stretch in range(ceil_div(product.sparse.term_count, terms)):
        part = some_terms(&product.sparse, stretch * terms, terms)
        nonzeros += worker.plan.simd.mark_nonzeros(marks_of(worker, product, stretch), &part)
    return nonzeros


cdef void multiply_stretch(Worker* worker, const SparseGemm* whole, int64_t other_lines,
                           bint is_transposed) noexcept nogil:
    # All lines of a turn by a packed panel, a few at a time.
    cdef const Simd* simd = worker.plan.simd
    cdef int64_t vectors = ceil_div(other_lines, simd.lanes)
    cdef bint stores_transposed = whole.c and is_transposed
    cdef bint carries = whole.resumes or not whole.c  # else all calls use the same room, which stays in L1
    cdef SparseGemm gemm = whole[0]
    cdef int64_t done = 0
    while done < whole.factor.line_count:
        gemm.factor.lines, gemm.marks = whole.factor.lines + done, whole.marks + done
        gemm.factor.line_count = min(whole.factor.line_count - done, <int64_t>CALL_LINES)
        gemm.carried = whole.carried + carries * done * vectors * vector_bytes(simd)
        gemm.next_block = current_prefetch(&worker.block_prefetch)
        if stores_transposed:
            gemm.c = NULL
            simd.sparse_gemm(&gemm, <int>vectors)
            gemm.c = whole.c + done * simd.real_bytes
            simd.store_carried_transposed(&gemm, other_lines)
        else:
            gemm.c_rows = whole.c_rows + done
            simd.sparse_gemm(&gemm, <int>vectors)
        done += CALL_LINES


cdef void multiply_panel(Worker* worker, const Product* product, const Gemm* dense, const Factor* turn,
                         const Factor* panel) noexcept nogil:
    # Some of the sparse factor's lines by some of the other's, over all terms.
    cdef const Plan* plan = worker.plan
    cdef char* packed = worker.local + plan.skipping.panel_at
    cdef int64_t first_line = turn.lines - product.sparse.lines, first_other = panel.lines - product.other.lines
    cdef int64_t terms = stretch_terms(plan, product)
    cdef int64_t stretches = ceil_div(turn.term_count, terms)
    cdef char* c = dense.c + (first_line if product.is_transposed else first_other) * plan.simd.real_bytes
    cdef int64_t stretch
    cdef Factor part
    cdef SparseGemm gemm
    gemm.panel, gemm.carried, gemm.mode = packed, worker.local + plan.skipping.carried_at, dense.mode
    gemm.c_rows = dense.c_rows + (first_other if product.is_transposed else first_line)
    for stretch in range(stretches):
        part = some_terms(panel, stretch * terms, terms)
        gemm.unskipped = 0 if plan.simd.pack_finite(packed, &part) else UINT64_MAX >> (MARK_BITS - part.term_count)
        gemm.factor = some_terms(turn, stretch * terms, terms)
        gemm.term_step = even_step(gemm.factor.terms, gemm.factor.term_count)
        gemm.marks = marks_of(worker, product, stretch) + first_line
        gemm.resumes, gemm.c = stretch > 0, c if stretch + 1 == stretches else NULL
        multiply_stretch(worker, &gemm, panel.line_count, product.is_transposed)


cdef void multiply_marked(Worker* worker, const Product* product, const Gemm* gemm) noexcept nogil:
    # The panels share the other factor's lines evenly, in whole cache lines, since a narrow one would be slow.
    cdef int64_t turn_lines = balanced_size(product.sparse.line_count, TURN_LINES, CALL_LINES)
    cdef int64_t unit = CACHE_LINE // worker.plan.simd.real_bytes
    cdef int64_t units = ceil_div(product.other.line_count, unit), panels = panel_count(worker.plan, product)
    cdef int64_t turn_index, index, first
    cdef Factor turn, panel
    for turn_index in range(ceil_div(product.sparse.line_count, turn_lines)):
        turn = some_lines(&product.sparse, turn_index * turn_lines, turn_lines)
        for index in range(panels):
            first = unit * range_start(units, panels, index)
            panel = some_lines(&product.other, first, unit * range_start(units, panels, index + 1) - first)
            multiply_panel(worker, product, gemm, &turn, &panel)
