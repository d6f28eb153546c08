# Winograd's part of a plan. A tile is the outputs that are transformed together.
#
# Along one axis, F(m, r) turns a tile into m + r - 1 points. A position is a point of each transformed axis, so
# F(4x4, 3x3) has 36, and each position is one GEMM. A slot is the memory for one position's values of all tiles.
# Where tiles can be subdivided (tile_methods.pyx), each axis has two slots more than it has points:
#
#                         across
#              0  1  2  3  4  5 |  6  7
#              8  9 10 11 12 13 | 14 15       The slots of F(4x4, 3x3) for y or dx. A whole tile uses
#     down          . . .       |  . .        the upper left 6x6, so its position 6 is in slot 8.
#             40 41 42 43 44 45 | 46 47       A subdivided tile uses all 8x8.
#             ------------------+
#             48 49 50 51 52 53   54 55
#             56 57 58 59 60 61   62 63
from libc.stdint cimport int64_t

from convgrad._cpu.conv.gemm cimport GemmPlan
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.winograd.decomposition cimport Decomposition
from convgrad._cpu.kernels.simd cimport Stage
from convgrad._cpu.tensor.pack cimport Pack
from convgrad._cpu.tensor.strided cimport Box, Strided


# F4_3 is F(4, 3) along a single axis, and F4X4_3X3 the same along two.
cdef enum Scheme:
    F4X4_3X3
    F2X2_3X3
    F2X2_5X5
    F4_3
    F2_5
    SCHEME_COUNT

# The two sides of a tile. A scheme of one dimension transforms only across.
cdef enum:
    DOWN = 0
    ACROSS = 1

cdef enum:
    EXTRA_SLOTS = 2  # along an axis: two tiles of F(2, 3) have 8 points, where one of F(4, 3) has 6

# Along an axis that the scheme does not transform, a tile is one pixel, and the taps are terms of the GEMM's sum.
cdef struct Tiling:
    # The scheme, as it fits this pass.
    int down_axis  # the outer transformed axis, 0 or 1; -1 under a scheme of one dimension
    int across_axis  # the inner one, 0 to 2
    int outputs  # the m of F(m, r)
    Decomposition decomposed[2]  # the filter's taps, DOWN and ACROSS
    int64_t result_size[3]  # a tile's pixels along each axis: m, times the stride for dx; 1 if it is not transformed
    int64_t source_advance[3]  # in cells, from one tile's source to the next's: m, times the stride for y and dw
    int64_t positions  # of a transformed tile
    int64_t summed_taps  # of the axes that are not transformed, all together
    int64_t extra_slots  # EXTRA_SLOTS if tiles can be subdivided, else 0

    # The GEMMs' operands.
    GemmPlan gemm
    Strided sources  # the layout of one slot of the transformed source
    Strided results  # and of the transformed results, which for dw hold dy
    int64_t source_step  # in bytes, from one slot of the source to the next
    int64_t result_step  # and of the results
    int64_t filter_step  # in bytes, from one position of the transformed filter to the next
    int64_t sources_at
    int64_t results_at
    int64_t filter_at  # a slice of the transformed filter, unless it is kept; for dw, the transformed sums

    Strided peaks  # the layout of one real for each cell of the pack; these steps count reals, not bytes
    int64_t peaks_at

    # For y and dx.
    bint keeps_filter  # it is transformed once, into shared scratch, and not by each block
    int64_t filter_slices  # how many are kept; see filter_slices.pyx
    int64_t slice_bytes  # of each
    int64_t staged_filter_at  # a few input channels of the untransformed filter
    double max_peak_ratio  # between the outputs of a tile that stays whole
    int64_t subdivided_offset  # in bytes, from a tile's source to its subdivided form; 0 if that replaces it
    int64_t choices_at  # a TileChoice for each tile of the results
    int64_t source_choices_at  # and of the source

    # For dw.
    Pack dy_pack  # a block of dy, with zeros up to whole tiles
    int64_t dy_pack_at
    int64_t dy_peaks_at  # a real for each of its cells
    bint has_screening_pass  # blocks are screened before the pass, and not as they are added; see screening.pyx
    int64_t products_at  # in shared scratch: what that pass records; see screening.pyx
    int64_t plain_rows_at  # the GEMM's two tables of rows, for plain_dw.pyx
    int64_t plain_terms_at  # and its terms

# How a tile of y or dx is computed; tile_methods.pyx chooses.
cdef enum TileMethod:
    WHOLE  # by the scheme
    SUBDIVIDED  # as tiles of F(2, 3)
    SHARED  # it reads only zeros, and takes the transformed results of another tile that does
    SKIPPED  # not by transforms at all

cdef struct TileChoice:
    TileMethod method
    int64_t at  # in bytes: where the tile's transformed values lie in each slot

cdef bint fit_scheme(const Plan* plan, Scheme scheme) noexcept nogil
cdef double scheme_cycles(const Plan* plan) noexcept nogil
cdef void adopt_scheme(Plan* plan) noexcept nogil
cdef double tile_count(const Plan* plan) noexcept nogil
cdef void begin_tiled_blocks(Plan* plan) noexcept nogil
cdef Box round_to_tiles(const Plan* plan, const Box* box) noexcept nogil
cdef void count_tiles(const Plan* plan, const int64_t* pixels, bint with_halo, int64_t* tiles) noexcept nogil
cdef void lay_out_tiles(Plan* plan, int64_t pack_channels, int64_t ins, int64_t outs) noexcept nogil
cdef bint transform_tiles(const Plan* plan, Stage stage, const Strided* pixels, const Strided* tiles, int64_t slot_step,
                          const int64_t* count, const TileChoice* choices) noexcept nogil
cdef void transform_taps(const Plan* plan, Stage stage, const Strided* taps, char* transformed, int64_t channels,
                         int64_t outs) noexcept nogil
cdef int64_t summed_tap_offset(const Plan* plan, int64_t tap) noexcept nogil
cdef Strided taps_array(const Plan* plan, char* data, int64_t row_bytes) noexcept nogil


cdef inline Tiling* tiling_of(const Plan* plan) noexcept nogil:
    return <Tiling*>plan.state


cdef inline bint is_transformed(const Tiling* tiling, int axis) noexcept nogil:
    return tiling.result_size[axis] > 1


cdef inline int64_t pixels_per_tile(const Tiling* tiling) noexcept nogil:
    return tiling.result_size[0] * tiling.result_size[1] * tiling.result_size[2]


cdef inline bint is_decomposed(const Tiling* tiling) noexcept nogil:
    return tiling.decomposed[DOWN].count * tiling.decomposed[ACROSS].count > 1


cdef inline int64_t row_slots(const Tiling* tiling) noexcept nogil:
    return tiling.decomposed[ACROSS].points + tiling.extra_slots


cdef inline int64_t slot_count(const Tiling* tiling) noexcept nogil:
    cdef int64_t rows = tiling.decomposed[DOWN].points + tiling.extra_slots if tiling.down_axis >= 0 else 1
    return rows * row_slots(tiling)


cdef inline int64_t slot_of(const Plan* plan, int64_t position) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(plan)
    return position + position // tiling.decomposed[ACROSS].points * tiling.extra_slots


cdef inline int64_t tile_corner(const Plan* plan, int axis, int64_t tile, bint in_source) noexcept nogil:
    # The first pixel of a block's n-th tile along an axis, or the first cell of its source. Under dilation d a tile
    # takes every d-th pixel, so d tiles interleave. With tiles of 2 and a dilation of 3:
    #
    #     pixel   0 1 2 3 4 5 6 7 8 9 10 11
    #     tile    0 1 2 0 1 2 3 4 5 3  4  5
    cdef int64_t dilation = plan.job.geometry.axis[axis].dilation
    cdef int64_t size = tiling_of(plan).source_advance[axis] if in_source else tiling_of(plan).result_size[axis]
    if dilation == 1 or size == 1:
        return tile * size
    return tile // dilation * size * dilation + tile % dilation
