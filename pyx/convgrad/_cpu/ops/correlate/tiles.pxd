from libc.stdint cimport int64_t

from convgrad._cpu.ops.correlate.arguments cimport Correlation


cdef void order_axes(Correlation* task) noexcept nogil
cdef void interleave_colours(Correlation* task) noexcept nogil
cdef void cut_tiles(Correlation* task, double most_cells, int64_t fewest_tiles) noexcept nogil
cdef void find_corner(const Correlation* task, int64_t tile, int64_t* corner) noexcept nogil
cdef void gather(const Correlation* task, const int64_t* corner, int level, const char* source,
                 char* tile) noexcept nogil
cdef void scatter(const Correlation* task, const int64_t* corner, int level, char* result,
                  const char* sums) noexcept nogil
