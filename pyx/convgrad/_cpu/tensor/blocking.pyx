"""Cuts an image into blocks that fit a cache."""

from convgrad._cpu.runtime.integers cimport ceil_div, clamp, range_start
from convgrad._cpu.tensor.strided cimport BATCH, DEPTH, WIDTH, pixels_of


cdef inline int64_t units_along(const Blocking* blocks, int axis) noexcept nogil:
    return ceil_div(blocks.size[axis], blocks.alignment[axis])


cdef void set_parts(Blocking* blocks, int axis, int64_t parts) noexcept nogil:
    blocks.parts[axis] = parts
    blocks.extent[axis] = min(ceil_div(units_along(blocks, axis), parts) * blocks.alignment[axis], blocks.size[axis])
    blocks.count = pixels_of(blocks.parts)


cdef void whole_block(Blocking* blocks, int64_t batch, const int64_t* size, const int64_t* alignment) noexcept nogil:
    # One block. `size` and `alignment` have the three spatial axes, and nothing is empty.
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


cdef int cheapest_cut(const Blocking* blocks, const Footprint* footprint) noexcept nogil:
    # The axis along which one more cut rereads the least, or -1.
    cdef double cost, extent
    cdef double least = 0
    cdef int axis
    cdef int best = -1
    if blocks.extent[BATCH] > 1:
        return BATCH
    for axis in range(DEPTH, AXES):
        if blocks.extent[axis] > blocks.alignment[axis]:
            extent = blocks.extent[axis]
            cost = 2 * cells_along(footprint, axis - DEPTH, extent / 2) / cells_along(footprint, axis - DEPTH, extent)
            cost += footprint.row_cost / extent if axis == WIDTH else 1e-9 * axis
            if best < 0 or cost < least:
                best, least = axis, cost
    return best


cdef bint divide_blocks(Blocking* blocks, const Footprint* footprint, double factor) noexcept nogil:
    # Makes more blocks, by at most about `factor`. Returns False if they cannot be smaller.
    cdef int axis = cheapest_cut(blocks, footprint)
    if axis < 0:
        return False
    cdef int64_t units = units_along(blocks, axis)
    cdef double parts = min(blocks.parts[axis] * (factor if axis == BATCH else min(factor, 2.0)), <double>units)
    set_parts(blocks, axis, clamp(<int64_t>(parts + 0.999), blocks.parts[axis] + 1, units))
    return True


cdef void fit_blocks(Blocking* blocks, const Footprint* footprint, double budget) noexcept nogil:
    # A kernel whose reach alone fills the budget gets more, or its blocks would shrink to one pixel.
    cdef Blocking smallest = blocks[0]
    cdef int axis
    for axis in range(AXES):
        smallest.extent[axis] = 1
    budget = footprint.cache_share * max(budget, 2 * block_bytes(&smallest, footprint))
    cdef double needed = block_bytes(blocks, footprint)
    while needed > budget and divide_blocks(blocks, footprint, max(needed / budget, 1.02)):
        needed = block_bytes(blocks, footprint)


cdef void place_part(const Blocking* blocks, int axis, int64_t part, Box* box) noexcept nogil:
    cdef int64_t parts = blocks.parts[axis]
    cdef int64_t units
    box.start[axis], box.count[axis] = 0, blocks.size[axis]
    if parts > 1:
        units = units_along(blocks, axis)
        box.start[axis] = range_start(units, parts, part) * blocks.alignment[axis]
        box.count[axis] = min(range_start(units, parts, part + 1) * blocks.alignment[axis],
                              blocks.size[axis]) - box.start[axis]


cdef void place_block(const Blocking* blocks, int64_t block, Box* box) noexcept nogil:
    # Sets the box's batch and pixels. Blocks follow each other in depth first, where they share the most.
    cdef int64_t part
    cdef int place, axis
    for place in range(4):
        axis, part = BATCH if place == 3 else DEPTH + place, 0
        if blocks.parts[axis] > 1:
            part, block = block % blocks.parts[axis], block // blocks.parts[axis]
        place_part(blocks, axis, part, box)
