"""Cuts an image into blocks that fit a cache: starts with one block, and divides whichever axis costs least."""

from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, range_start
from convgrad._cpu.tensor.strided cimport BATCH, DEPTH, WIDTH, pixels_of

cdef double TIE_BREAK = 1e-9  # a cost too small to matter, which makes depth win a tie with height
cdef double MAX_SPATIAL_FACTOR = 2  # by which one step divides a spatial axis; then another may be cheaper
cdef double MIN_FACTOR = 1.02  # so that fitting takes few steps, even when the blocks are only just too large
cdef double ALMOST_ONE = 0.999  # rounds up, but not a whole number that came out slightly too large


cdef inline int64_t units_along(const Blocking* blocks, int axis) noexcept nogil:
    # A unit is `alignment` elements, the least that a part can have.
    return ceil_div(blocks.size[axis], blocks.alignment[axis])


cdef void set_parts(Blocking* blocks, int axis, int64_t parts) noexcept nogil:
    # Cuts an axis into this many parts, and brings the extent and the count up to date.
    require(0 <= axis < AXES and parts > 0)
    blocks.parts[axis] = parts
    blocks.extent[axis] = min(ceil_div(units_along(blocks, axis), parts) * blocks.alignment[axis], blocks.size[axis])
    blocks.count = pixels_of(blocks.parts)


cdef void whole_block(Blocking* blocks, int64_t batch, const int64_t* size, const int64_t* alignment) noexcept nogil:
    # Starts a blocking as one block. `size` and `alignment` have the three spatial axes.
    require(batch > 0 and size[0] > 0 and size[1] > 0 and size[2] > 0)
    cdef int axis
    for axis in range(AXES):
        blocks.size[axis] = size[axis - DEPTH] if axis >= DEPTH else batch if axis == BATCH else 1
        blocks.alignment[axis] = alignment[axis - DEPTH] if axis >= DEPTH else 1
        blocks.parts[axis], blocks.extent[axis] = 1, blocks.size[axis]
    blocks.count = 1


cdef inline double cells_along(const Footprint* footprint, int axis, double extent) noexcept nogil:
    return min(extent * footprint.density[axis] + footprint.halo[axis], 2 * extent * footprint.taps[axis])


cdef double block_bytes(const Blocking* blocks, const Footprint* footprint) noexcept nogil:
    cdef double outputs = footprint.per_output
    cdef double sources = footprint.per_source
    cdef int axis
    for axis in range(3):
        outputs *= blocks.extent[DEPTH + axis]
        sources *= cells_along(footprint, axis, blocks.extent[DEPTH + axis])
    return blocks.extent[BATCH] * (outputs + sources)


cdef int cheapest_axis(const Blocking* blocks, const Footprint* footprint) noexcept nogil:
    # The axis to divide next, or -1 if none can be. Images share no cells, so the batch goes first. A spatial axis
    # costs the cells that two halves read, over those that the whole does; the width also makes rows shorter.
    cdef double cost, extent
    cdef double best_cost = 0
    cdef int axis
    cdef int best = -1
    if blocks.extent[BATCH] > 1:
        return BATCH
    for axis in range(DEPTH, AXES):
        if blocks.extent[axis] > blocks.alignment[axis]:
            extent = blocks.extent[axis]
            cost = 2 * cells_along(footprint, axis - DEPTH, extent / 2) / cells_along(footprint, axis - DEPTH, extent)
            cost += footprint.row_cost / extent if axis == WIDTH else TIE_BREAK * axis
            if best < 0 or cost < best_cost:
                best, best_cost = axis, cost
    return best


cdef bint divide_blocks(Blocking* blocks, const Footprint* footprint, double factor) noexcept nogil:
    # Makes more blocks along one axis, at most about `factor` times as many. Returns False if they cannot be smaller.
    cdef int axis = cheapest_axis(blocks, footprint)
    if axis < 0:
        return False
    cdef int64_t units = units_along(blocks, axis)
    if axis != BATCH:
        factor = min(factor, MAX_SPATIAL_FACTOR)
    cdef double parts = min(blocks.parts[axis] * factor, <double>units)
    set_parts(blocks, axis, clamp(<int64_t>(parts + ALMOST_ONE), blocks.parts[axis] + 1, units))
    return True


cdef void fit_blocks(Blocking* blocks, const Footprint* footprint, double budget) noexcept nogil:
    # Divides the blocks until one needs at most `budget` bytes. The budget is at least twice what a single pixel needs,
    # or a filter whose window alone fills it would shrink the blocks to that pixel.
    cdef Blocking smallest = blocks[0]
    cdef int axis
    for axis in range(AXES):
        smallest.extent[axis] = 1
    budget = footprint.cache_share * max(budget, 2 * block_bytes(&smallest, footprint))
    cdef double needed = block_bytes(blocks, footprint)
    while needed > budget and divide_blocks(blocks, footprint, max(needed / budget, MIN_FACTOR)):
        needed = block_bytes(blocks, footprint)


cdef void place_part(const Blocking* blocks, int axis, int64_t part, Box* box) noexcept nogil:
    # Sets the box along one axis.
    require(0 <= part < blocks.parts[axis])
    cdef int64_t parts = blocks.parts[axis]
    cdef int64_t units
    box.start[axis], box.count[axis] = 0, blocks.size[axis]
    if parts > 1:
        units = units_along(blocks, axis)
        box.start[axis] = range_start(units, parts, part) * blocks.alignment[axis]
        box.count[axis] = min(range_start(units, parts, part + 1) * blocks.alignment[axis],
                              blocks.size[axis]) - box.start[axis]


cdef void place_block(const Blocking* blocks, int64_t block, Box* box) noexcept nogil:
    # Sets the box's batch and pixels. The block's number has a digit for each of depth, height, width and batch, from
    # the lowest. So consecutive blocks are neighbours in depth, where they share the most cells.
    require(block >= 0)
    cdef int64_t part
    cdef int digit, axis
    for digit in range(4):
        axis, part = BATCH if digit == 3 else DEPTH + digit, 0
        if blocks.parts[axis] > 1:
            part, block = block % blocks.parts[axis], block // blocks.parts[axis]
        place_part(blocks, axis, part, box)
