from libc.stdint cimport int64_t

from convgrad._cpu.ops.correlate.arguments cimport Correlation


cdef void order_axes(Correlation* args) noexcept nogil
cdef void interleave_colours(Correlation* args) noexcept nogil
cdef void divide_tiles(Correlation* args, double max_cells, int64_t min_tiles) noexcept nogil
cdef void find_corner(const Correlation* args, int64_t tile, int64_t* corner) noexcept nogil
cdef void gather(const Correlation* args, const int64_t* corner, int level, const char* source,
                 char* tile) noexcept nogil
cdef void scatter(const Correlation* args, const int64_t* corner, int level, char* result,
                  const char* sums) noexcept nogil
