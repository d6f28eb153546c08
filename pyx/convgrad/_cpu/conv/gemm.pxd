from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.conv.roofline cimport panel_vectors
from convgrad._cpu.kernels.simd cimport WRITE, Gemm, Microkernel, Term
from convgrad._cpu.runtime.integers cimport add_buffer, balanced_size, ceil_div
from convgrad._cpu.tensor.pack cimport Pack, Phase
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum:
    SHORT_SUM_TERMS = 31  # up to which several tiles go in one call; a longer sum has time to prefetch its tile of C
    INNER_RUN_BYTES = 4096  # of a row of A, in one call of multiply_inner: MR such rows stay in L1

# The part of a plan that an algorithm built on the microkernel keeps.
cdef struct GemmPlan:
    const Microkernel* microkernel
    int64_t pack_ins  # the input channels that are packed, and summed over, at a time
    int64_t terms_per_run  # the terms after which the microkernel starts its accumulators again; 0 for never
    int64_t a_rows_at  # an int64_t for each row: its offset in A
    int64_t c_rows_at  # and in C
    int64_t taps_at  # a Term for each tap, from which the next table is made
    int64_t terms_at  # a Term for each term of the sum: its offsets in A and in B

cdef void multiply(Worker* worker, const Microkernel* microkernel, const Gemm* whole, int64_t rows,
                   int64_t vectors) noexcept nogil
cdef void multiply_inner(Worker* worker, const Gemm* whole, int64_t rows, int64_t columns) noexcept nogil
cdef int64_t list_pixels(int64_t* offsets, int64_t spacing, const Strided* array, const int64_t* count) noexcept nogil
cdef int64_t list_pixel_terms(Term* terms, const Strided* a, const Strided* b, const int64_t* count) noexcept nogil
cdef Strided output_array(const Pack* pack) noexcept nogil
cdef int64_t list_taps(Term* taps, const Pack* pack, const Box* box, const Phase* phase,
                       const Strided* filter) noexcept nogil
cdef void list_terms(Term* terms, int64_t first, int64_t count, const Term* taps, int64_t tap_count,
                     Term channel_step) noexcept nogil
cdef void list_dw_rows(const Worker* worker, int64_t* a_rows, int64_t* c_rows) noexcept nogil


cdef inline void add_row_tables(Plan* plan, GemmPlan* gemm, int64_t rows) noexcept nogil:
    gemm.a_rows_at = add_buffer(&plan.local_bytes, rows * sizeof(int64_t))
    gemm.c_rows_at = add_buffer(&plan.local_bytes, rows * sizeof(int64_t))


cdef inline int64_t panel_size(const GemmPlan* gemm, int64_t outs, int64_t outs_per_vector) noexcept nogil:
    # Divides the output channels evenly into the fewest panels that the microkernel is wide enough for.
    return balanced_size(outs, panel_vectors(gemm.microkernel, ceil_div(outs, outs_per_vector)) * outs_per_vector,
                         outs_per_vector)


cdef inline Gemm gemm_of(const Worker* worker, const GemmPlan* plan) noexcept nogil:
    # With the worker's tables, and no operands yet.
    cdef Gemm gemm
    memset(&gemm, 0, sizeof(gemm))
    gemm.a_rows, gemm.c_rows = <int64_t*>(worker.local + plan.a_rows_at), <int64_t*>(worker.local + plan.c_rows_at)
    gemm.terms, gemm.terms_per_run, gemm.mode = <Term*>(worker.local + plan.terms_at), plan.terms_per_run, WRITE
    return gemm
