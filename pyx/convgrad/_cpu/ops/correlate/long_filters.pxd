from convgrad._cpu.ops.correlate.arguments cimport Correlation
from convgrad._cpu.runtime.team cimport Team


cdef bint plan_long_filter(Correlation* task, const Team* team) noexcept nogil
cdef size_t long_filter_bytes(const Correlation* task) noexcept nogil
cdef void filter_by_fourier(const Correlation* task, Team* team, char* own, int thread) noexcept nogil
cdef double fourier_slack(const Correlation* task, const char* tile, double share) noexcept nogil
