from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Places, Plan, Worker
from convgrad._cpu.kernels.simd cimport WRITE, Gemm, Microkernel, Term
from convgrad._cpu.tensor.pack cimport Pack, PackState, Phase
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef int64_t panel_size(const Plan* plan, int64_t outs, int64_t per_vector) noexcept nogil
cdef void multiply_with(Worker* worker, const Microkernel* microkernel, const Gemm* whole, int64_t rows,
                        int64_t vectors) noexcept nogil
cdef bint needs_tables(Worker* worker, const int64_t* count) noexcept nogil
cdef int64_t list_pixels(int64_t* offsets, int64_t spacing, const Strided* array, const int64_t* count) noexcept nogil
cdef Strided output_array(const Pack* pack) noexcept nogil
cdef int64_t list_taps(Term* taps, const Pack* pack, const Box* box, const Phase* phase,
                       const Strided* filter) noexcept nogil
cdef void list_terms(Term* terms, int64_t first, int64_t count, const Term* taps, int64_t tap_count, Term channel_step,
                     bint swapped) noexcept nogil
cdef void list_filter_rows(const Worker* worker, int64_t* a_rows, int64_t* c_rows) noexcept nogil
cdef bint is_pointwise(const Plan* plan) noexcept nogil
cdef bint can_read_in_place(const Plan* plan, const Source* source) noexcept nogil
cdef void view_source_as_pack(Pack* pack, const Source* source) noexcept nogil
cdef const char* pack_in_place(const Pack* pack, const Source* source, const Box* box) noexcept nogil
cdef Box partner_of(const Box* box, int axis, int64_t total) noexcept nogil
cdef void pack_pairs(const Plan* plan, const Pack* pack, const Source* source, const Box* box, const Box* partner,
                     char* buffer, char* spare, PackState* filled) noexcept nogil


cdef inline Gemm gemm_of(const Worker* worker) noexcept nogil:
    # With the worker's tables, and no operands yet.
    cdef const Places* at = &worker.plan.at
    return Gemm(NULL, <int64_t*>(worker.local + at.a_rows), NULL, NULL, <int64_t*>(worker.local + at.c_rows),
                <Term*>(worker.local + at.terms), 0, WRITE, NULL, NULL, 0)


cdef inline void multiply(Worker* worker, const Gemm* gemm, int64_t rows, int64_t vectors) noexcept nogil:
    multiply_with(worker, worker.plan.microkernel, gemm, rows, vectors)
