from libc.stdint cimport int64_t

from convgrad._cpu.conv.gemm cimport GemmPlan
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.winograd.decomposition cimport Parts
from convgrad._cpu.kernels.simd cimport Stage
from convgrad._cpu.tensor.pack cimport Pack
from convgrad._cpu.tensor.strided cimport Box, Strided


cdef enum Scheme:
    F4X4_3X3
    F2X2_3X3
    F2X2_5X5
    F4_3
    F2_5
    SCHEME_COUNT

# An axis that the scheme leaves alone has tiles of 1, and its taps are summed between the transforms.
cdef struct Tiling:
    int down, across  # the transformed axes, 0 to 2; `down` is -1 in one dimension
    int outputs  # of a part, along an axis
    Parts parts[2]  # down and across
    int64_t size[3]
    int64_t advance[3]  # in the source, from a tile to the next
    int64_t positions, summed_taps
    int64_t twins  # slots beyond the points of a transformed axis: two where tiles can be split
    int64_t split_sources  # from a whole tile's source to a split one's
    double unevenness  # the largest ratio between the peaks of its windows that leaves a tile whole
    bint keeps_filter  # transformed once for all blocks, not in each
    GemmPlan gemm
    int64_t slabs  # of the transformed filter, if it is kept
    bint screens  # for dw: the blocks are screened in a pass of their own
    Pack dy_pack
    Strided sources, results  # one position's
    Strided peaks  # one for each pixel of the pack
    int64_t source_step, result_step, filter_step  # from one position to the next
    int64_t slab_bytes
    int64_t dy_pack_at, weights_at, sources_at, results_at, filter_at, peaks_at, routes_at, source_routes_at
    int64_t dy_peaks_at, plain_rows_at, plain_terms_at
    int64_t methods_at  # in shared scratch: a byte for each block of each group

cdef enum TileMethod:
    WHOLE
    SPLIT  # as tiles of F(2, 3)
    SHARED  # takes the results of another, whole tile
    SKIPPED

# How a tile is transformed, and its offset in the transformed operand.
cdef struct Route:
    TileMethod method
    int64_t at

cdef bint fit_scheme(const Plan* plan, Scheme scheme) noexcept nogil
cdef double scheme_cycles(const Plan* plan) noexcept nogil
cdef void adopt_scheme(Plan* plan) noexcept nogil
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


cdef inline Tiling* tiling_of(const Plan* plan) noexcept nogil:
    return <Tiling*>plan.state


cdef inline bint is_parted(const Tiling* tiling) noexcept nogil:
    return tiling.parts[0].count * tiling.parts[1].count > 1


cdef inline int64_t row_slots(const Tiling* tiling) noexcept nogil:
    return tiling.parts[1].points + tiling.twins


cdef inline int64_t slot_count(const Tiling* tiling) noexcept nogil:
    return row_slots(tiling) * (tiling.parts[0].points + tiling.twins if tiling.down >= 0 else 1)


cdef inline int64_t slot_of(const Plan* plan, int64_t position) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(plan)
    return position + position // tiling.parts[1].points * tiling.twins


cdef inline int64_t tile_corner(const Plan* plan, int axis, int64_t tile, bint in_source) noexcept nogil:
    cdef int64_t dilation = plan.job.geometry.axis[axis].dilation
    cdef int64_t size = tiling_of(plan).advance[axis] if in_source else tiling_of(plan).size[axis]
    if dilation == 1 or size == 1:
        return tile * size
    return tile // dilation * size * dilation + tile % dilation
