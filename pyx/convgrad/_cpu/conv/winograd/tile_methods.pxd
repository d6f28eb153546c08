from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.conv.winograd.tiles cimport TileChoice
from convgrad._cpu.tensor.strided cimport AXES, Box


# What was chosen for the tiles of one block.
cdef struct TileCounts:
    int64_t tiles[AXES]  # along each axis
    int64_t multiplied  # the whole and the subdivided ones, which are the rows of the GEMMs
    int64_t subdivided  # of those
    int64_t zeros_at  # in bytes: where in each slot the results lie that tiles of zeros share; -1 if there are none
    bint needs_plain_sums  # some were skipped, and are left to non_finite.pyx

cdef void plan_tile_methods(Plan* plan, const int64_t* pixels) noexcept nogil
cdef TileCounts choose_tile_methods(Worker* worker, const Box* box) noexcept nogil
cdef void list_rows(Worker* worker, const TileCounts* counts) noexcept nogil
cdef const TileChoice* choose_sources(Worker* worker, const Box* box, const TileCounts* counts) noexcept nogil
