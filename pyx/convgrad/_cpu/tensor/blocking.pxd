from libc.stdint cimport int64_t

from convgrad._cpu.tensor.strided cimport AXES, Box


# An image's batch and pixels cut into blocks of nearly equal size. The channel axes are not used.
cdef struct Blocking:
    int64_t size[AXES]
    int64_t alignment[AXES]  # blocks start at multiples of this
    int64_t parts[AXES]
    int64_t extent[AXES]  # of the largest block
    int64_t count

# The cache that a block needs: `per_output` bytes for each of its pixels, and `per_source` for each
# of the extent * density + halo cells, along each axis, that it reads.
cdef struct Footprint:
    double per_output, per_source
    double cache_share  # scales the budget
    double row_cost  # of starting a row, in pixels: short rows are slow to copy and to prefetch
    double density[3]
    double halo[3]
    double taps[3]  # the cells read are never counted above twice this many per output

cdef void whole_block(Blocking* blocks, int64_t batch, const int64_t* size, const int64_t* alignment) noexcept nogil
cdef double block_bytes(const Blocking* blocks, const Footprint* footprint) noexcept nogil
cdef void fit_blocks(Blocking* blocks, const Footprint* footprint, double budget) noexcept nogil
cdef bint divide_blocks(Blocking* blocks, const Footprint* footprint, double factor) noexcept nogil
cdef void place_block(const Blocking* blocks, int64_t block, Box* box) noexcept nogil
cdef void place_part(const Blocking* blocks, int axis, int64_t part, Box* box) noexcept nogil
cdef void set_parts(Blocking* blocks, int axis, int64_t parts) noexcept nogil
