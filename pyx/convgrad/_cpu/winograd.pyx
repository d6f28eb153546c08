"""One block of y or dx by Winograd's method: at each position of the transformed domain,

    results[tile][out] = sum over in, summed tap of sources[tile + tap][in] * filter[in][tap][out]

The transformed filter is cut into slabs of [position][in][summed tap][out], one per panel and run of
input channels. The transforms would spread a NaN or Inf over its tile, so a result that is not finite
is replaced by the plain sum.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.field cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, OUT, PACK, Box, Field, field_at, field_in, lay_out, move,
    pixels_of,
)
from convgrad._cpu.grid cimport fit_grid
from convgrad._cpu.integers cimport carve, ceil_div, even_size, odd_lines, round_up
from convgrad._cpu.leaves cimport ADD, FROM_FILTER, FROM_INPUT, STREAM, TO_OUTPUT, WRITE, Leaves, Term, Tile
from convgrad._cpu.lookahead cimport clear_lookahead, expect, expect_only, pace
from convgrad._cpu.machine cimport cache_size
from convgrad._cpu.plan cimport (
    RUN_TERMS, WINOGRAD, Places, Plan, Tiling, Worker, block_extent, count_chunks, share_image,
)
from convgrad._cpu.product cimport list_pixels, list_taps, list_terms, multiply, panel_size
from convgrad._cpu.sink cimport deliver
from convgrad._cpu.team cimport keep_going
from convgrad._cpu.tiling cimport (
    begin_tiled_grid, count_tiles, lay_out_tiles, summed_tap_offset, taps_field, tile_count, transform_taps,
    transform_tiles, whole_tiles,
)
from convgrad._cpu.window cimport Phase, expect_window, find_phase, pack_window

cdef enum:
    WINDOW_CHANNELS = 64
    RAW_CHANNELS = 16  # of the filter, reordered at a time
    FEW_TILES = 128
    TILES_PER_FAR_FILTER = 52  # per block, where the filter comes from beyond L2
    TILES_PER_NEAR_FILTER = 12
    LARGEST_BLOCK = 6000000


cdef void plan_winograd(Plan* plan, int64_t threads) noexcept nogil:
    cdef const Leaves* leaves = plan.leaves
    cdef Tiling* tiling = &plan.tiling
    cdef int64_t size = leaves.real_bytes
    cdef int64_t widest = leaves.tile_vectors * leaves.lanes
    cdef double tile_pixels = tiling.size[0] * tiling.size[1] * tiling.size[2]
    cdef double filter_bytes = <double>tiling.positions * tiling.summed_taps * plan.ins * plan.outs * size
    plan.algorithm = WINOGRAD
    # A large filter that meets few tiles is transformed as it is needed, and never leaves the cache.
    tiling.keeps_filter = tile_count(plan) > FEW_TILES or filter_bytes < cache_size(2)
    cdef int64_t run = 512 if tiling.keeps_filter else 64
    plan.depth = min(plan.ins, even_size(plan.ins, max(run // tiling.summed_taps, 1), RAW_CHANNELS))
    plan.chunk_outs = round_up(plan.outs, leaves.lanes)

    # Blocks stay in L2 beside the filter if that is small. A larger filter is read from beyond L2 once per
    # block, which takes enough tiles to pay for it.
    begin_tiled_grid(plan)
    plan.footprint.per_source = tiling.positions * plan.ins * size / tile_pixels
    plan.footprint.per_output = tiling.positions * min(plan.chunk_outs, widest) * size / tile_pixels
    cdef double tile_bytes = (plan.footprint.per_source + plan.footprint.per_output) * tile_pixels
    cdef double fewest_tiles = FEW_TILES if not tiling.keeps_filter else (
        TILES_PER_FAR_FILTER if filter_bytes > cache_size(2) else TILES_PER_NEAR_FILTER)
    fit_grid(&plan.grid, &plan.footprint, min(max(0.7 * cache_size(2), fewest_tiles * tile_bytes),
                                              <double>LARGEST_BLOCK))
    share_image(plan, threads, 1, leaves.lanes)
    plan.panel = panel_size(leaves, min(plan.chunk_outs, plan.outs), leaves.lanes)
    plan.chunk_outs = round_up(plan.chunk_outs, plan.panel)
    count_chunks(plan)

    lay_out_tiles(plan, min(plan.ins, <int64_t>WINDOW_CHANNELS), plan.ins, plan.panel)
    tiling.filter_step = odd_lines(plan.depth * tiling.summed_taps * plan.panel * size)
    plan.panel_bytes = tiling.positions * tiling.filter_step
    if tiling.keeps_filter:
        plan.filter_pieces = plan.group_chunks * ceil_div(plan.outs, plan.panel) * ceil_div(plan.ins, plan.depth)
        plan.shared_bytes = plan.filter_pieces * plan.panel_bytes
    else:
        plan.at.filter = carve(&plan.own_bytes, plan.panel_bytes)
    cdef Box box
    block_extent(plan, plan.panel, box.count)
    box = whole_tiles(plan, &box)
    plan.block_bytes = lay_out(&plan.block, CHANNELS_ADJACENT, box.count, leaves.lanes)
    plan.at.block = carve(&plan.own_bytes, plan.block_bytes)
    plan.at.weights = carve(&plan.own_bytes, RAW_CHANNELS * plan.taps * plan.panel * size)
    plan.at.a_rows = carve(&plan.own_bytes, pixels_of(box.count) * sizeof(int64_t))
    plan.at.c_rows = carve(&plan.own_bytes, pixels_of(box.count) * sizeof(int64_t))
    plan.at.taps = carve(&plan.own_bytes, plan.taps * sizeof(Term))
    plan.at.terms = carve(&plan.own_bytes, max(plan.depth * tiling.summed_taps, <int64_t>RUN_TERMS) * sizeof(Term))


cdef Box filter_part(const Plan* plan, int64_t group, int64_t first_out, int64_t first_in,
                     int64_t most_ins) noexcept nogil:
    cdef Box part
    cdef int axis
    part.start[GROUP], part.count[GROUP] = group, 1
    part.start[OUT], part.count[OUT] = first_out, min(plan.panel, plan.outs - first_out)
    part.start[CHANNEL], part.count[CHANNEL] = first_in, min(most_ins, plan.ins - first_in)
    for axis in range(3):
        part.start[DEPTH + axis], part.count[DEPTH + axis] = 0, plan.job.geometry.axis[axis].kernel
    return part


cdef Field reorder_filter(const Plan* plan, const Box* part, char* own) noexcept nogil:
    cdef Field raw = taps_field(plan, own + plan.at.weights, plan.panel * plan.leaves.real_bytes)
    cdef Field w = field_at(&plan.w, part.start)
    if part.count[OUT] % plan.leaves.lanes:
        memset(raw.data, 0, part.count[CHANNEL] * raw.step[CHANNEL])
    move(plan.leaves, &w, &raw, part.count, PACK, WRITE)
    return raw


cdef void make_slab(const Plan* plan, const Box* whole, char* slab, char* own) noexcept nogil:
    cdef int64_t channel_bytes = plan.tiling.summed_taps * plan.panel * plan.leaves.real_bytes
    cdef Box part = whole[0]
    cdef Field raw
    cdef int64_t first
    first = 0
    while first < whole.count[CHANNEL]:
        part.start[CHANNEL] = whole.start[CHANNEL] + first
        part.count[CHANNEL] = min(<int64_t>RAW_CHANNELS, whole.count[CHANNEL] - first)
        raw = reorder_filter(plan, &part, own)
        transform_taps(plan, FROM_FILTER, &raw, slab + first * channel_bytes, part.count[CHANNEL], part.count[OUT])
        first += RAW_CHANNELS


cdef void pack_winograd_filter(const Plan* plan, int64_t piece, char* shared, char* own) noexcept nogil:
    cdef int64_t depths = ceil_div(plan.ins, plan.depth)
    cdef int64_t panels = ceil_div(plan.outs, plan.panel)
    cdef Box part = filter_part(plan, piece // depths // panels, piece // depths % panels * plan.panel,
                                piece % depths * plan.depth, plan.depth)
    make_slab(plan, &part, shared + piece * plan.panel_bytes, own)


cdef inline Box source_part(const Plan* plan, const Box* box, int64_t first, int64_t most) noexcept nogil:
    cdef Box read = whole_tiles(plan, box)
    read.start[CHANNEL], read.count[CHANNEL] = first, min(most, plan.ins - first)
    return read


cdef void transform_source(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Field window = field_in(&plan.window.layout, worker.own + plan.at.window)
    cdef Field sources = plan.tiling.sources
    cdef int64_t tiles[AXES]
    cdef int64_t first
    cdef Box read
    first = 0
    while first < plan.ins:
        read = source_part(plan, box, first, WINDOW_CHANNELS)
        pack_window(plan.leaves, &plan.window, plan.source, &read, window.data, worker.filled)
        count_tiles(plan, read.count, True, tiles)
        sources.data = worker.own + plan.at.sources + first * sources.itemsize
        transform_tiles(plan, FROM_INPUT, &window, &sources, plan.tiling.source_step, tiles)
        first += WINDOW_CHANNELS


cdef inline Tile tile_of(const Worker* worker) noexcept nogil:
    cdef const Places* at = &worker.plan.at
    return Tile(NULL, <int64_t*>(worker.own + at.a_rows), NULL, NULL, <int64_t*>(worker.own + at.c_rows),
                <Term*>(worker.own + at.terms), 0, WRITE, NULL, NULL)


cdef void list_tables(Worker* worker, const int64_t* tiles) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = &plan.tiling
    cdef Term* taps = <Term*>(worker.own + plan.at.taps)
    cdef int64_t row_bytes = plan.panel * plan.leaves.real_bytes
    cdef Tile tile = tile_of(worker)
    cdef int64_t tap
    list_pixels(<int64_t*>tile.a_rows, 1, &tiling.sources, tiles)
    list_pixels(<int64_t*>tile.c_rows, 1, &tiling.results, tiles)
    for tap in range(tiling.summed_taps):
        taps[tap] = Term(summed_tap_offset(plan, tap), tap * row_bytes)
    list_terms(<Term*>tile.terms, 0, plan.depth * tiling.summed_taps, taps, tiling.summed_taps,
               Term(plan.leaves.real_bytes, tiling.summed_taps * row_bytes), False)


cdef void multiply_panel(Worker* worker, const Box* panel, int64_t rows) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = &plan.tiling
    cdef int64_t vectors = ceil_div(panel.count[CHANNEL], plan.leaves.lanes)
    cdef int64_t depths = ceil_div(plan.ins, plan.depth)
    cdef int64_t index = panel.start[GROUP] * ceil_div(plan.outs, plan.panel) + panel.start[CHANNEL] // plan.panel
    cdef bint is_far = plan.shared_bytes > 0.5 * cache_size(2)
    cdef Tile tile = tile_of(worker)
    cdef int64_t depth, position
    cdef Box part, following
    for depth in range(depths):
        part = filter_part(plan, panel.start[GROUP], panel.start[CHANNEL], depth * plan.depth, plan.depth)
        tile.count, tile.mode = part.count[CHANNEL] * tiling.summed_taps, ADD if depth else WRITE
        if tiling.keeps_filter:
            tile.b = worker.shared + (index * depths + depth) * plan.panel_bytes
        else:
            tile.b = worker.own + plan.at.filter
            make_slab(plan, &part, worker.own + plan.at.filter, worker.own)
            following = filter_part(plan, panel.start[GROUP], panel.start[CHANNEL] + (depth + 1) // depths * plan.panel,
                                    (depth + 1) % depths * plan.depth, plan.depth)
            clear_lookahead(&worker.soon)
            expect(&worker.soon, &plan.w, &following)
            pace(&worker.soon, tiling.positions * rows * vectors * tile.count)
        for position in range(tiling.positions):
            tile.a = (worker.own + plan.at.sources + position * tiling.source_step
                      + part.start[CHANNEL] * plan.block.itemsize)
            tile.c = worker.own + plan.at.results + position * tiling.result_step
            if is_far:
                expect_only(&worker.soon, tile.b + tiling.filter_step, tiling.filter_step, rows * vectors * tile.count)
            multiply(worker, &tile, rows, vectors)
            tile.b += tiling.filter_step


cdef void mend_panel(Worker* worker, const Box* panel) noexcept nogil:
    # Sums the panel directly, in the place of its transformed results, and takes what was not finite from there.
    cdef const Plan* plan = worker.plan
    cdef Term* taps = <Term*>(worker.own + plan.at.taps)
    cdef Tile tile = tile_of(worker)
    cdef int64_t rows = list_pixels(<int64_t*>tile.a_rows, 1, &plan.window.layout, panel.count)
    cdef int64_t first_in, first_term, total
    cdef Phase phase
    cdef Box read, part
    cdef Field raw
    list_pixels(<int64_t*>tile.c_rows, 1, &plan.block, panel.count)
    find_phase(&plan.window, panel, 0, &phase)
    tile.a, tile.c, tile.mode = worker.own + plan.at.window, worker.own + plan.at.results, ADD
    memset(tile.c, 0, plan.block_bytes)
    first_in = 0
    while first_in < plan.ins:
        read = source_part(plan, panel, first_in, RAW_CHANNELS)
        pack_window(plan.leaves, &plan.window, plan.source, &read, worker.own + plan.at.window, worker.filled)
        part = filter_part(plan, panel.start[GROUP], panel.start[CHANNEL], first_in, RAW_CHANNELS)
        raw = reorder_filter(plan, &part, worker.own)
        tile.b = raw.data
        total = list_taps(taps, &plan.window, panel, &phase, &raw) * part.count[CHANNEL]
        first_term = 0
        while first_term < total:
            tile.count = min(<int64_t>RUN_TERMS, total - first_term)
            list_terms(<Term*>tile.terms, first_term, tile.count, taps, plan.taps,
                       Term(raw.itemsize, raw.step[CHANNEL]), False)
            multiply(worker, &tile, rows, ceil_div(panel.count[CHANNEL], plan.leaves.lanes))
            first_term += RUN_TERMS
        first_in += RAW_CHANNELS
    plan.leaves.mend(worker.own + plan.at.block, tile.c, plan.block_bytes // plan.block.itemsize)


cdef void winograd_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = &plan.tiling
    cdef Field block = field_in(&plan.block, worker.own + plan.at.block)
    cdef Field results = field_in(&tiling.results, worker.own + plan.at.results)
    cdef Box panel = box[0]
    cdef Box read = whole_tiles(plan, box)
    cdef int64_t end = box.start[CHANNEL] + box.count[CHANNEL]
    cdef int64_t tiles[AXES]
    count_tiles(plan, read.count, False, tiles)
    cdef int64_t rows = pixels_of(tiles)
    transform_source(worker, box)
    list_tables(worker, tiles)
    while panel.start[CHANNEL] < end and keep_going(worker.team, worker.thread):
        panel.count[CHANNEL] = tiles[CHANNEL] = min(plan.panel, end - panel.start[CHANNEL])
        clear_lookahead(&worker.ahead)
        if panel.start[CHANNEL] + plan.panel >= end and worker.next.count[BATCH]:
            read = source_part(plan, &worker.next, 0, plan.ins)
            expect_window(&worker.ahead, &plan.window, plan.source, &read, box)
        if plan.mode != STREAM:
            expect(&worker.ahead, &plan.job.sink.field, &panel)
        pace(&worker.ahead, <double>tiling.positions * tiling.summed_taps * plan.ins * rows
             * ceil_div(panel.count[CHANNEL], plan.leaves.lanes))
        multiply_panel(worker, &panel, rows)
        if not transform_tiles(plan, TO_OUTPUT, &block, &results, tiling.result_step, tiles):
            mend_panel(worker, &panel)
            list_tables(worker, tiles)
        deliver(plan.leaves, &plan.job.sink, &panel, &block, plan.mode, worker.moments)
        panel.start[CHANNEL] += plan.panel
