from libc.stdint cimport int64_t

from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.leaves cimport Stage
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum Way:
    WHOLE
    SPLIT  # as tiles of F(2, 3)
    SHARED  # takes the results of another, whole tile
    SKIPPED

# How a tile is transformed, and its offset in the transformed operand.
cdef struct Route:
    Way way
    int64_t at

cdef bint choose_tiling(Plan* plan, double direct_gain) noexcept nogil
cdef double tile_count(const Plan* plan) noexcept nogil
cdef void begin_tiled_blocks(Plan* plan) noexcept nogil
cdef Box whole_tiles(const Plan* plan, const Box* box) noexcept nogil
cdef void count_tiles(const Plan* plan, const int64_t* pixels, bint with_halo, int64_t* tiles) noexcept nogil
cdef void lay_out_tiles(Plan* plan, int64_t pack_channels, int64_t ins, int64_t outs) noexcept nogil
cdef bint transform_tiles(const Plan* plan, Stage stage, const Strided* pixels, const Strided* tiles,
                          int64_t position_step, const int64_t* count, const Route* routes) noexcept nogil
cdef void transform_taps(const Plan* plan, Stage stage, const Strided* taps, char* transformed, int64_t channels,
                         int64_t outs) noexcept nogil
cdef int64_t summed_tap_offset(const Plan* plan, int64_t tap) noexcept nogil
cdef Strided taps_array(const Plan* plan, char* data, int64_t row_bytes) noexcept nogil


cdef inline int64_t slot_of(const Plan* plan, int64_t position) noexcept nogil:
    return position // plan.tiling.points * plan.tiling.slots + position % plan.tiling.points


cdef inline int64_t tile_corner(const Plan* plan, int axis, int64_t tile) noexcept nogil:
    cdef int64_t dilation = plan.job.geometry.axis[axis].dilation
    cdef int64_t size = plan.tiling.size[axis]
    if dilation == 1 or size == 1:
        return tile * size
    return tile // dilation * size * dilation + tile % dilation
