"""Cuts an image into blocks that fit a cache."""

from libc.stdint cimport int64_t

from convgrad._cpu.tensor.strided cimport AXES, BATCH, DEPTH, WIDTH, Box, pixels_of
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, share_start

cdef inline int64_t units_along(const Grid* grid, int axis) noexcept nogil:
    return ceil_div(grid.size[axis], grid.quantum[axis])


cdef void set_parts(Grid* grid, int axis, int64_t parts) noexcept nogil:
    grid.parts[axis] = parts
    grid.extent[axis] = min(ceil_div(units_along(grid, axis), parts) * grid.quantum[axis], grid.size[axis])
    grid.blocks = pixels_of(grid.parts)


cdef void whole_grid(Grid* grid, int64_t batch, const int64_t* size, const int64_t* quantum) noexcept nogil:
    # One block. `size` and `quantum` have the three spatial axes, and nothing is empty.
    cdef int axis
    for axis in range(AXES):
        grid.size[axis] = size[axis - DEPTH] if axis >= DEPTH else batch if axis == BATCH else 1
        grid.quantum[axis] = quantum[axis - DEPTH] if axis >= DEPTH else 1
        grid.parts[axis], grid.extent[axis] = 1, grid.size[axis]
    grid.blocks = 1


cdef inline double cells_along(const Footprint* footprint, int axis, double extent) noexcept nogil:
    return min(extent * footprint.density[axis] + footprint.halo[axis], 2 * extent * footprint.taps[axis])


cdef double block_bytes(const Grid* grid, const Footprint* footprint) noexcept nogil:
    cdef double outputs = footprint.per_output
    cdef double sources = footprint.per_source
    cdef int axis
    for axis in range(3):
        outputs *= grid.extent[DEPTH + axis]
        sources *= cells_along(footprint, axis, grid.extent[DEPTH + axis])
    return grid.extent[BATCH] * (outputs + sources)


cdef int cheapest_cut(const Grid* grid, const Footprint* footprint) noexcept nogil:
    # The axis along which one more cut rereads the least, or -1.
    cdef double cost, extent
    cdef double least = 0
    cdef int axis
    cdef int best = -1
    if grid.extent[BATCH] > 1:
        return BATCH
    for axis in range(DEPTH, AXES):
        if grid.extent[axis] > grid.quantum[axis]:
            extent = grid.extent[axis]
            cost = 2 * cells_along(footprint, axis - DEPTH, extent / 2) / cells_along(footprint, axis - DEPTH, extent)
            cost += footprint.row_cost / extent if axis == WIDTH else 1e-9 * axis
            if best < 0 or cost < least:
                best, least = axis, cost
    return best


cdef bint cut_grid(Grid* grid, const Footprint* footprint, double factor) noexcept nogil:
    # Makes more blocks, by at most about `factor`. Returns False if they cannot be smaller.
    cdef int axis = cheapest_cut(grid, footprint)
    if axis < 0:
        return False
    cdef int64_t units = units_along(grid, axis)
    cdef double parts = min(grid.parts[axis] * (factor if axis == BATCH else min(factor, 2.0)), <double>units)
    set_parts(grid, axis, clamp(<int64_t>(parts + 0.999), grid.parts[axis] + 1, units))
    return True


cdef void fit_grid(Grid* grid, const Footprint* footprint, double budget) noexcept nogil:
    # A kernel whose reach alone fills the budget gets more, or its blocks would shrink to one pixel.
    cdef Grid smallest = grid[0]
    cdef int axis
    for axis in range(AXES):
        smallest.extent[axis] = 1
    budget = footprint.cache_share * max(budget, 2 * block_bytes(&smallest, footprint))
    cdef double needed = block_bytes(grid, footprint)
    while needed > budget and cut_grid(grid, footprint, max(needed / budget, 1.02)):
        needed = block_bytes(grid, footprint)


cdef void place_block(const Grid* grid, int64_t block, Box* box) noexcept nogil:
    # Sets the box's batch and pixels. Blocks follow each other in depth first, where they share the most.
    cdef int64_t part, units, parts
    cdef int place, axis
    for place in range(4):
        axis = BATCH if place == 3 else DEPTH + place
        parts = grid.parts[axis]
        box.start[axis], box.count[axis] = 0, grid.size[axis]
        if parts > 1:
            part, block, units = block % parts, block // parts, units_along(grid, axis)
            box.start[axis] = share_start(units, parts, part) * grid.quantum[axis]
            box.count[axis] = min(share_start(units, parts, part + 1) * grid.quantum[axis],
                                  grid.size[axis]) - box.start[axis]
