from libc.stdint cimport int64_t

from convgrad._cpu.tensor.strided cimport AXES, Box


# An image's batch and pixels, cut along each axis into parts of nearly equal size. A block is one part of each axis.
# The entries for the channel axes are 1. With size 22, alignment 4 and 3 parts, the extent is 8:
#
#     |0 . . . 4 . . .|8 . . . 12. . .|16. . . 20.|
cdef struct Blocking:
    int64_t size[AXES]  # of the whole, in elements
    int64_t alignment[AXES]  # blocks start at multiples of this
    int64_t parts[AXES]
    int64_t extent[AXES]  # of the largest block, in elements
    int64_t count  # of blocks

# A model of the cache that a block needs. For each image of the block,
#
#     bytes = per_output * product(extent) + per_source * product(min(extent * density + halo, 2 * extent * taps))
#
# where the products are over the three spatial axes.
cdef struct Footprint:
    double per_output  # bytes for each pixel of the block
    double per_source  # bytes for each cell of the source that it reads
    double cache_share  # scales the budget of fit_blocks
    double row_cost  # of starting a row, in pixels: short rows are slow to copy and to prefetch
    double density[3]  # cells read for each further output
    double halo[3]  # cells read besides those
    double taps[3]  # bounds the cells where taps lie far apart, and a pack gives each a segment of its own

cdef void whole_block(Blocking* blocks, int64_t batch, const int64_t* size, const int64_t* alignment) noexcept nogil
cdef double block_bytes(const Blocking* blocks, const Footprint* footprint) noexcept nogil
cdef void fit_blocks(Blocking* blocks, const Footprint* footprint, double budget) noexcept nogil
cdef bint divide_blocks(Blocking* blocks, const Footprint* footprint, double factor) noexcept nogil
cdef void place_block(const Blocking* blocks, int64_t block, Box* box) noexcept nogil
cdef void place_part(const Blocking* blocks, int axis, int64_t part, Box* box) noexcept nogil
cdef void set_parts(Blocking* blocks, int axis, int64_t parts) noexcept nogil


cdef inline void forget_halo(Footprint* footprint) noexcept nogil:
    # For a source that is read in place. Nothing is copied, so a block brings only its own cells into the cache.
    cdef int axis
    for axis in range(3):
        footprint.halo[axis], footprint.density[axis] = 0, min(footprint.density[axis], footprint.taps[axis])
