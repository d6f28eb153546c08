from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.tensor.strided cimport Strided


cdef bint needs_totals(const Geometry* geometry, double terms_per_position) noexcept nogil
cdef Strided totals_like(const Strided* reals) noexcept nogil
cdef void add_to_totals(const Strided* terms, const Strided* totals, const int64_t* count) noexcept nogil
cdef void add_from_totals(const Simd* simd, const Strided* totals, const Strided* sums,
                          const int64_t* count) noexcept nogil
