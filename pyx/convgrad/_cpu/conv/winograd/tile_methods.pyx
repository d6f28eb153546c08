"""Keeps Winograd's rounding errors in their windows, by choosing each tile's way from its data.

The error of an F(4, 3) tile follows the largest of its outputs' peaks, and may follow only the output's own, so a tile
whose peaks lie far apart is split. F(2, r) needs no such care: only its two end cells lie outside a window, and each
feeds one output alone.

A way depends on the tile's own cells, never on its block, so the bits do not follow the threads.
"""

from libc.math cimport INFINITY, NAN, isnan

from convgrad._cpu.conv.gemm cimport list_pixels
from convgrad._cpu.conv.winograd.peaks cimport Side, down_axis, plan_peaks, safe_magnitude, side_of
from convgrad._cpu.conv.winograd.tiles cimport (
    SHARED, SKIPPED, SPLIT, WHOLE, TileMethod, Tiling, count_tiles, summed_tap_offset, tiling_of, whole_tiles,
)
from convgrad._cpu.kernels.simd cimport Simd
from convgrad._cpu.runtime.integers cimport add_buffer, ceil_div
from convgrad._cpu.tensor.strided cimport BATCH, DEPTH, HEIGHT, WIDTH, get_real, pixels_of

# Where all terms of a sum are equal, each addition rounds the same way. These two give the error measured then,
# with a fifth to spare, as a share of the tile's peak times the sum of the weights' magnitudes.
cdef double ROUNDINGS_PER_ADDITION = 0.25
cdef double GROWTH_PER_AXIS = 4.5

cdef enum:
    TRANSFORM_ADDITIONS = 8

# The peaks of one tile's outputs.
cdef struct Spread:
    double lowest  # among the outputs inside the image, each times its leniency
    double highest
    bint has_non_finite  # which the other two leave out


cdef double largest_unevenness(const Plan* plan) noexcept nogil:
    # The documented bound over the error of a whole tile, both in units of one rounding.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef double bound = 1e-4 * 2.0 ** 24 if plan.simd.real_bytes == 4 else 1e-12 * 2.0 ** 53
    cdef int64_t runs = ceil_div(plan.ins, tiling.gemm.pack_ins) * ceil_div(tiling.gemm.pack_ins * tiling.summed_taps, tiling.gemm.run_terms)
    cdef double error = ROUNDINGS_PER_ADDITION * (tiling.gemm.run_terms + runs + TRANSFORM_ADDITIONS) * GROWTH_PER_AXIS
    return bound / (error * GROWTH_PER_AXIS if tiling.down >= 0 else error)


cdef void plan_routes(Plan* plan, const int64_t* pixels) noexcept nogil:
    # For blocks of these whole tiles, once their pack is laid out.
    cdef Tiling* tiling = tiling_of(plan)
    cdef int64_t tiles[AXES]
    tiling.unevenness = largest_unevenness(plan)
    plan_peaks(plan)
    count_tiles(plan, pixels, True, tiles)
    tiling.routes_at = add_buffer(&plan.local_bytes, pixels_of(tiles) * sizeof(Route))
    tiling.source_routes_at = add_buffer(&plan.local_bytes, pixels_of(tiles) * sizeof(Route))


cdef inline double leniency(int64_t output) noexcept nogil:
    # The inner two outputs of F(4, 3) have under half the error of the outer two.
    return 2 if output == 1 or output == 2 else 1


cdef inline Spread spread_of(const Simd* simd, const char* peaks, const Side* down, const Side* across,
                             bint hides_inf) noexcept nogil:
    cdef Spread spread = Spread(INFINITY, 0, False)
    cdef double total = 0
    cdef double peak, lowest, highest, partial
    cdef int64_t row, column
    for row in range(down.outputs):
        lowest, highest, partial = INFINITY, 0, 0  # each row apart, since one long chain of comparisons would be slow
        for column in range(across.outputs):
            peak = get_real(simd, peaks, row * down.step + column * across.step)
            if hides_inf and peak == INFINITY:
                peak = NAN
            highest, partial = peak if peak > highest else highest, partial + peak
            if column < across.inside:
                lowest = min(lowest, peak * leniency(column))
        spread.highest, total = max(spread.highest, highest), total + partial
        if row < down.inside:
            spread.lowest = min(spread.lowest, lowest * leniency(row))
    spread.has_non_finite = isnan(total)
    return spread


cdef inline TileMethod way_of(const Plan* plan, const Spread* spread, TileCounts* counts) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(plan)
    cdef double largest = safe_magnitude(plan.simd)
    if spread.highest > largest or spread.lowest == INFINITY:
        counts.unsummed |= spread.has_non_finite or spread.highest > largest
        return SKIPPED
    if spread.highest == 0 and not spread.has_non_finite:
        return SHARED
    if tiling.twins and (spread.has_non_finite or spread.highest > tiling.unevenness * spread.lowest):
        return SPLIT
    return WHOLE


cdef inline void route_tile(const Plan* plan, const char* peaks, const Side* sides, Route* route,
                            TileCounts* counts) noexcept nogil:
    # Tiles of zeros share the results of the first, which is still multiplied in case the filter is not finite.
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const Side* down = &sides[down_axis(tiling)]
    peaks += (sides[0].first + sides[1].first + sides[2].first) * plan.simd.real_bytes
    cdef Spread spread = spread_of(plan.simd, peaks, down, &sides[tiling.across], False)
    if spread.highest == INFINITY:  # which is rare, so the first look does not test for it
        spread = spread_of(plan.simd, peaks, down, &sides[tiling.across], True)
    route.method = way_of(plan, &spread, counts)
    if route.method == SHARED and counts.zeros_at < 0:
        route.method, counts.zeros_at = WHOLE, route.at
    elif route.method == SHARED:
        route.at = counts.zeros_at
    counts.rows += route.method == WHOLE or route.method == SPLIT
    counts.split += route.method == SPLIT


cdef TileCounts route_tiles(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef Route* route = <Route*>(worker.local + tiling.routes_at)
    cdef const char* peaks = worker.local + tiling.peaks_at
    cdef Box whole = whole_tiles(plan, box)
    cdef int64_t _image, deep, row, column
    cdef Side sides[3]
    cdef TileCounts counts
    counts.rows, counts.split, counts.zeros_at, counts.unsummed = 0, 0, -1, False
    count_tiles(plan, whole.count, False, counts.tiles)
    list_pixels(&route.at, sizeof(Route) // sizeof(int64_t), &tiling.results, counts.tiles)
    for _image in range(counts.tiles[BATCH]):
        for deep in range(counts.tiles[DEPTH]):
            sides[0] = side_of(plan, box, 0, deep)
            for row in range(counts.tiles[HEIGHT]):
                sides[1] = side_of(plan, box, 1, row)
                for column in range(counts.tiles[WIDTH]):
                    sides[2] = side_of(plan, box, 2, column)
                    route_tile(plan, peaks, sides, route, &counts)
                    route += 1
        peaks += tiling.peaks.step[BATCH] * plan.simd.real_bytes
    return counts


cdef void list_rows(Worker* worker, const TileCounts* counts) noexcept nogil:
    # The rows of the products: the split tiles, then the whole ones.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const Route* routes = <Route*>(worker.local + tiling.routes_at)
    cdef int64_t* a_rows = <int64_t*>(worker.local + tiling.gemm.a_rows_at)
    cdef int64_t* c_rows = <int64_t*>(worker.local + tiling.gemm.c_rows_at)
    cdef int64_t* sources = a_rows + pixels_of(counts.tiles)  # there is a row for each pixel, and a tile has several
    cdef int64_t split = 0
    cdef int64_t whole = counts.split
    cdef int64_t tile
    for tile in range(list_pixels(sources, 1, &tiling.sources, counts.tiles)):
        if routes[tile].method == SPLIT:
            a_rows[split], c_rows[split] = sources[tile] + tiling.split_sources, routes[tile].at
            split += 1
        elif routes[tile].method == WHOLE:
            a_rows[whole], c_rows[whole] = sources[tile], routes[tile].at
            whole += 1


cdef const Route* route_sources(Worker* worker, const Box* box, const TileCounts* counts) noexcept nogil:
    # Picks the tiles of the source that the split rows read.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef const int64_t* a_rows = <int64_t*>(worker.local + tiling.gemm.a_rows_at)
    cdef Route* routes = <Route*>(worker.local + tiling.source_routes_at)
    cdef Box whole = whole_tiles(plan, box)
    cdef int64_t tiles[AXES]
    cdef int64_t tile, tap, row, offset
    count_tiles(plan, whole.count, True, tiles)
    cdef int64_t count = list_pixels(&routes.at, sizeof(Route) // sizeof(int64_t), &tiling.sources, tiles)
    for tile in range(count):
        routes[tile] = Route(SKIPPED, routes[tile].at + tiling.split_sources)
    for tap in range(tiling.summed_taps):
        offset, tile = summed_tap_offset(plan, tap), 0
        for row in range(counts.split):
            while routes[tile].at < a_rows[row] + offset:  # both ascend
                tile += 1
            routes[tile].method = SPLIT
    return routes
