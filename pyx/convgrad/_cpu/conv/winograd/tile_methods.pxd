from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan, Worker
from convgrad._cpu.conv.winograd.tiles cimport Route
from convgrad._cpu.tensor.strided cimport AXES, Box


# The tiles of one block.
cdef struct TileCounts:
    int64_t tiles[AXES]
    int64_t rows, split  # how many are multiplied, and how many of those are split
    int64_t zeros_at  # the results that tiles of zeros share; -1 if there are none
    bint unsummed  # some are left to mend_panel

cdef void plan_routes(Plan* plan, const int64_t* pixels) noexcept nogil
cdef TileCounts route_tiles(Worker* worker, const Box* box) noexcept nogil
cdef void list_rows(Worker* worker, const TileCounts* counts) noexcept nogil
cdef const Route* route_sources(Worker* worker, const Box* box, const TileCounts* counts) noexcept nogil
