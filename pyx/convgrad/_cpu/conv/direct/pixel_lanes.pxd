from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Worker
from convgrad._cpu.kernels.simd cimport Gemm, Term
from convgrad._cpu.tensor.pack cimport Phase
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef int64_t list_pixel_rows(Worker* worker, const Strided* result, const Phase* phase, Term* taps,
                             int64_t tap_count) noexcept nogil
cdef void multiply_pixels(Worker* worker, const Gemm* gemm, const Strided* result, const Phase* phase) noexcept nogil
cdef Strided weave_phases(Worker* worker, const Box* box) noexcept nogil
