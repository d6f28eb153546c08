from convgrad._core.problem cimport Geometry
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef bint may_skip_pixels(const Geometry* geometry) noexcept nogil
cdef void clear_unread(const Simd* simd, const Geometry* geometry, const Box* box, const Strided* block) noexcept nogil
