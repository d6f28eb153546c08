from convgrad._cpu.ops.correlate.arguments cimport Correlation
from convgrad._cpu.runtime.team cimport Team


cdef bint plan_long_filter(Correlation* args, const Team* team) noexcept nogil
cdef size_t long_filter_bytes(const Correlation* args) noexcept nogil
cdef void filter_by_fourier(const Correlation* args, Team* team, char* local, int thread) noexcept nogil
cdef double fourier_snap_tolerance(const Correlation* args, const char* tile, double relative) noexcept nogil
