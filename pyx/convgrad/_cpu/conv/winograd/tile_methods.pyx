"""Chooses from the data how each tile of y or dx is computed, so that rounding errors stay in their windows.

An output's error may be in proportion only to its own peak: the largest magnitude that it reads (peaks.pyx). But
F(4, 3) mixes all six cells of a tile, so a huge d5 would leave its rounding error in y1, which does not read it.
F(2, r) is safe: only its two end cells lie outside a window, and each of them feeds just the output that reads it.
So a tile whose peaks lie far apart is subdivided into two of F(2, 3):

    cells          d0   d1   d2   d3   d4   d5
    whole          [-------------------------]   ->  y0 y1 y2 y3
    first half     [---------------]             ->  y0 y1
    second half              [---------------]   ->        y2 y3

The halves share out the whole tile's interpolation points, so they use the same transformed filter. Both need 0 and
infinity, which takes two more slots, and 8 products in place of 6. In two dimensions that is 64 in place of 36.

    slot            0    1    2    3    4    5    6    7
    whole           0   +a   -a   +b   -b   inf                  a and b are in kernels/transforms.h
    first half      0   +a   -a                  inf
    second half                   +b   -b   inf        0

    The tile's peaks                           Its method
    lie within `max_peak_ratio`                WHOLE
    lie further apart, or some are not finite  SUBDIVIDED, under F(4, 3)
    are all 0                                  SHARED
    are all non-finite, or near overflow       SKIPPED, and left to non_finite.pyx

The choice depends on the tile's own cells and never on its block, so the bits do not follow the number of threads.
"""

from libc.math cimport INFINITY, NAN, isnan

from convgrad._cpu.conv.gemm cimport GemmPlan, list_pixels
from convgrad._cpu.conv.winograd.peaks cimport TileSide, down_or_other_axis, plan_peaks, safe_magnitude, side_of
from convgrad._cpu.conv.winograd.tiles cimport (
    SHARED, SKIPPED, SUBDIVIDED, WHOLE, TileMethod, Tiling, count_tiles, round_to_tiles, summed_tap_offset, tiling_of,
)
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport add_buffer, ceil_div
from convgrad._cpu.tensor.strided cimport BATCH, DEPTH, HEIGHT, WIDTH, get_real, pixels_of

# A model of a whole tile's error, as a share of its largest peak times the sum of the weights' magnitudes. The worst
# case is a sum of equal terms, whose additions all round the same way. These give the error measured then, with a fifth
# to spare.
cdef double ROUNDINGS_PER_ADDITION = 0.25
cdef double GROWTH_PER_AXIS = 4.5  # by which the transforms along one axis magnify an error

cdef enum:
    TRANSFORM_ADDITIONS = 8  # the transforms' own roundings, counted as so many more terms of the sum

# The peaks of one tile's outputs.
cdef struct PeakRange:
    double lowest  # among the outputs inside the image, each times its error_margin
    double highest  # among all
    bint has_non_finite  # such peaks are left out of the other two


# ---- Planning

cdef double largest_peak_ratio(const Plan* plan) noexcept nogil:
    # The bound of docs/accuracy.md over the error of a whole tile, both in roundings: 2^-24 or 2^-53.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const GemmPlan* gemm = &tiling.gemm
    cdef double bound = 1e-4 * 2.0 ** 24 if plan.simd.real_bytes == sizeof(float) else 1e-12 * 2.0 ** 53
    cdef int64_t runs_per_pack = ceil_div(gemm.pack_ins * tiling.summed_taps, gemm.terms_per_run)
    cdef int64_t runs = ceil_div(plan.ins, gemm.pack_ins) * runs_per_pack
    cdef double error = ROUNDINGS_PER_ADDITION * (gemm.terms_per_run + runs + TRANSFORM_ADDITIONS) * GROWTH_PER_AXIS
    return bound / (error * GROWTH_PER_AXIS if tiling.down_axis >= 0 else error)


cdef void plan_tile_methods(Plan* plan, const int64_t* pixels) noexcept nogil:
    # For blocks of this extent, in whole tiles. The pack must have been laid out, and the GEMM's runs fixed.
    require(tiling_of(plan).gemm.pack_ins > 0 and tiling_of(plan).gemm.terms_per_run > 0)
    cdef Tiling* tiling = tiling_of(plan)
    cdef int64_t tiles[AXES]
    tiling.max_peak_ratio = largest_peak_ratio(plan)
    plan_peaks(plan)
    count_tiles(plan, pixels, True, tiles)
    tiling.choices_at = add_buffer(&plan.local_bytes, pixels_of(tiles) * sizeof(TileChoice))
    tiling.source_choices_at = add_buffer(&plan.local_bytes, pixels_of(tiles) * sizeof(TileChoice))


# ---- Choosing

cdef inline double error_margin(int64_t output) noexcept nogil:
    # The inner two outputs of F(4, 3) have under half the error of the outer two, so their peaks may be half as large.
    return 2 if output == 1 or output == 2 else 1


cdef inline PeakRange peak_range_of(const Simd* simd, const char* peaks, const TileSide* down, const TileSide* across,
                                    bint inf_as_nan) noexcept nogil:
    # Comparisons pass over a NaN, and a sum shows it, so the peaks are also added up.
    cdef PeakRange peak_range = PeakRange(INFINITY, 0, False)
    cdef double total = 0
    cdef double peak, lowest, highest, row_total
    cdef int64_t row, column
    for row in range(down.outputs):
        lowest, highest, row_total = INFINITY, 0, 0  # row by row, since one long chain of comparisons would be slow
        for column in range(across.outputs):
            peak = get_real(simd, peaks, row * down.step + column * across.step)
            if inf_as_nan and peak == INFINITY:
                peak = NAN
            highest, row_total = peak if peak > highest else highest, row_total + peak
            if column < across.inside:
                lowest = min(lowest, peak * error_margin(column))
        peak_range.highest, total = max(peak_range.highest, highest), total + row_total
        if row < down.inside:
            peak_range.lowest = min(peak_range.lowest, lowest * error_margin(row))
    peak_range.has_non_finite = isnan(total)
    return peak_range


cdef inline TileMethod method_for(const Plan* plan, const PeakRange* peaks, TileCounts* counts) noexcept nogil:
    # Also notes in `counts` if the tile needs plain sums.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef bint may_overflow = peaks.highest > safe_magnitude(plan.simd)
    cdef bint has_no_finite_output = peaks.lowest == INFINITY  # or no output inside the image
    if may_overflow or has_no_finite_output:
        counts.needs_plain_sums |= peaks.has_non_finite or may_overflow
        return SKIPPED
    if peaks.highest == 0 and not peaks.has_non_finite:
        return SHARED
    if tiling.extra_slots and (peaks.has_non_finite or peaks.highest > tiling.max_peak_ratio * peaks.lowest):
        return SUBDIVIDED
    return WHOLE


cdef inline void choose_tile_method(const Plan* plan, const char* peaks, const TileSide* sides, TileChoice* choice,
                                    TileCounts* counts) noexcept nogil:
    # `choice.at` comes set to the tile's own place. Tiles of zeros share the results of the block's first, which is
    # still multiplied in case the filter is not finite.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const TileSide* down = &sides[down_or_other_axis(tiling)]
    peaks += (sides[0].first + sides[1].first + sides[2].first) * plan.simd.real_bytes
    cdef PeakRange peak_range = peak_range_of(plan.simd, peaks, down, &sides[tiling.across_axis], False)
    if peak_range.highest == INFINITY:  # which is rare, so the first look does not test for it
        peak_range = peak_range_of(plan.simd, peaks, down, &sides[tiling.across_axis], True)
    choice.method = method_for(plan, &peak_range, counts)
    if choice.method == SHARED and counts.zeros_at < 0:
        choice.method, counts.zeros_at = WHOLE, choice.at
    elif choice.method == SHARED:
        choice.at = counts.zeros_at
    counts.multiplied += choice.method == WHOLE or choice.method == SUBDIVIDED
    counts.subdivided += choice.method == SUBDIVIDED


cdef TileCounts choose_tile_methods(Worker* worker, const Box* box) noexcept nogil:
    # Fills the worker's TileChoices for the results of a block, from the peaks of its outputs.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef TileChoice* choice = <TileChoice*>(worker.local + tiling.choices_at)
    cdef const char* peaks = worker.local + tiling.peaks_at
    cdef Box whole = round_to_tiles(plan, box)
    cdef int64_t _image, deep, row, column
    cdef TileSide sides[3]
    cdef TileCounts counts
    counts.multiplied = counts.subdivided = 0
    counts.zeros_at, counts.needs_plain_sums = -1, False
    count_tiles(plan, whole.count, False, counts.tiles)
    list_pixels(&choice.at, sizeof(TileChoice) // sizeof(int64_t), &tiling.results, counts.tiles)
    for _image in range(counts.tiles[BATCH]):
        for deep in range(counts.tiles[DEPTH]):
            sides[0] = side_of(plan, box, 0, deep)
            for row in range(counts.tiles[HEIGHT]):
                sides[1] = side_of(plan, box, 1, row)
                for column in range(counts.tiles[WIDTH]):
                    sides[2] = side_of(plan, box, 2, column)
                    choose_tile_method(plan, peaks, sides, choice, &counts)
                    choice += 1
        peaks += tiling.peaks.step[BATCH] * plan.simd.real_bytes
    return counts


# ---- What follows from the choices

cdef void list_rows(Worker* worker, const TileCounts* counts) noexcept nogil:
    # Fills the GEMM's tables of rows. The subdivided tiles come first, so that the extra slots can take just those.
    require(0 <= counts.subdivided <= counts.multiplied <= pixels_of(counts.tiles))
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const TileChoice* choices = <TileChoice*>(worker.local + tiling.choices_at)
    cdef int64_t* a_rows = <int64_t*>(worker.local + tiling.gemm.a_rows_at)
    cdef int64_t* c_rows = <int64_t*>(worker.local + tiling.gemm.c_rows_at)
    # The table has a row for each pixel and a tile has at least two, so its second half is free.
    cdef int64_t* sources = a_rows + pixels_of(counts.tiles)
    cdef int64_t next_subdivided = 0
    cdef int64_t next_whole = counts.subdivided
    cdef int64_t tile
    for tile in range(list_pixels(sources, 1, &tiling.sources, counts.tiles)):
        if choices[tile].method == SUBDIVIDED:
            a_rows[next_subdivided] = sources[tile] + tiling.subdivided_offset
            c_rows[next_subdivided] = choices[tile].at
            next_subdivided += 1
        elif choices[tile].method == WHOLE:
            a_rows[next_whole] = sources[tile]
            c_rows[next_whole] = choices[tile].at
            next_whole += 1


cdef const TileChoice* choose_sources(Worker* worker, const Box* box, const TileCounts* counts) noexcept nogil:
    # After list_rows. Returns choices for the tiles of the source: SUBDIVIDED for those that a subdivided row reads
    # under any summed tap, and SKIPPED for the rest, which need no second transform.
    require(counts.subdivided > 0)
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const int64_t* a_rows = <int64_t*>(worker.local + tiling.gemm.a_rows_at)
    cdef TileChoice* choices = <TileChoice*>(worker.local + tiling.source_choices_at)
    cdef Box whole = round_to_tiles(plan, box)
    cdef int64_t tiles[AXES]
    cdef int64_t tile, tap, row, offset
    count_tiles(plan, whole.count, True, tiles)
    cdef int64_t count = list_pixels(&choices.at, sizeof(TileChoice) // sizeof(int64_t), &tiling.sources, tiles)
    for tile in range(count):
        choices[tile] = TileChoice(SKIPPED, choices[tile].at + tiling.subdivided_offset)
    for tap in range(tiling.summed_taps):
        offset, tile = summed_tap_offset(plan, tap), 0
        for row in range(counts.subdivided):
            while choices[tile].at < a_rows[row] + offset:  # both ascend
                tile += 1
            choices[tile].method = SUBDIVIDED
    return choices
