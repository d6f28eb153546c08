"""y or dx by Winograd's method. At each position of the transformed domain it is a GEMM:

    results[tile][out] = sum over in, summed tap of sources[tile + tap][in] * filter[in][tap][out]

For each block:

    1. Pack the source, take its peaks (peaks.pyx), and transform all of its tiles whole.
    2. Choose each tile's method (tile_methods.pyx), and transform again the few that are to be subdivided.
    3. For each panel of output channels: multiply, transform back, recompute what is not finite, and store.
"""

from libc.string cimport memset

from convgrad._cpu.conv.gemm cimport GemmPlan, add_row_tables, gemm_of, list_terms, multiply, panel_size
from convgrad._cpu.conv.job cimport prefetch_output
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, block_extent
from convgrad._cpu.conv.store cimport store_block
from convgrad._cpu.conv.tasks cimport count_chunks, parallelize_image
from convgrad._cpu.conv.winograd.filter_slices cimport STAGED_CHANNELS, filter_box, transform_slice
from convgrad._cpu.conv.winograd.non_finite cimport recompute_non_finite
from convgrad._cpu.conv.winograd.peaks cimport take_cell_peaks, take_window_peaks
from convgrad._cpu.conv.winograd.tile_methods cimport (
    TileCounts, choose_sources, choose_tile_methods, list_rows, plan_tile_methods,
)
from convgrad._cpu.conv.winograd.tiles cimport (
    ACROSS, TileChoice, Tiling, adopt_scheme, begin_tiled_blocks, count_tiles, lay_out_tiles, pixels_per_tile,
    round_to_tiles, row_slots, slot_of, summed_tap_offset, tile_count, tiling_of, transform_tiles,
)
from convgrad._cpu.kernels.simd cimport ADD, FROM_INPUT, TO_OUTPUT, WRITE, Gemm, Term
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport add_buffer, balanced_size, ceil_div, padded_pitch, round_up
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.pack cimport fill_pack, prefetch_pack
from convgrad._cpu.tensor.prefetch cimport clear_queue, prefetch_box, prefetch_range, spread_prefetches
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, GROUP, Strided, array_in, lay_out, pixels_of,
)

cdef enum:
    # A sum's rounding error grows with its run, and the transforms magnify it. So runs are far below MAX_RUN_TERMS.
    TRANSFORMED_RUN_TERMS = 64
    KEPT_SLICE_TERMS = 512  # in each sum, for one slice of a filter that is kept
    LOCAL_SLICE_TERMS = 64  # and of one that is transformed as it is used, which has to stay in the cache meanwhile
    TRANSFORMING_OVER_READING = 4  # how much longer it takes to transform a weight than to read a transformed one
    NAN_BYTE = 0xFF  # a float or a double of such bytes is a NaN


# ---- Planning

cdef void size_blocks(Plan* plan, int64_t threads) noexcept nogil:
    # A block stays in L2, beside the transformed filter if that is small. A larger filter is read from beyond L2 once
    # for each block, which then needs enough tiles to pay for that. If it meets few tiles at all, it is not kept.
    cdef Tiling* tiling = tiling_of(plan)
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t lanes = plan.simd.lanes
    cdef double channel_bytes = <double>tiling.positions * plan.simd.real_bytes  # of one transformed tile
    cdef double filter_bytes = channel_bytes * tiling.summed_taps * plan.ins * plan.outs
    cdef double tile_pixels = pixels_per_tile(tiling)
    tiling.keeps_filter = tile_count(plan) > tuning.winograd_few_tiles or filter_bytes < cache_size(2)
    plan.filter_factor = 1 if tiling.keeps_filter else TRANSFORMING_OVER_READING
    plan.chunk_outs = round_up(plan.outs, lanes)

    begin_tiled_blocks(plan)
    cdef int64_t widest_panel = panel_size(&tiling.gemm, plan.outs, lanes)
    plan.footprint.per_source = channel_bytes * plan.ins / tile_pixels
    plan.footprint.per_output = channel_bytes * widest_panel / tile_pixels
    cdef double tile_bytes = (plan.footprint.per_source + plan.footprint.per_output) * tile_pixels
    cdef double min_tiles = tuning.winograd_few_tiles
    if tiling.keeps_filter:
        min_tiles = tuning.far_filter_tiles if filter_bytes > cache_size(2) else tuning.near_filter_tiles
    cdef double budget = max(tuning.winograd_block_l2 * cache_size(2), min_tiles * tile_bytes)
    fit_blocks(&plan.blocks, &plan.footprint, min(budget, tuning.winograd_block_bytes))

    parallelize_image(plan, threads, 1, lanes)
    plan.panel = panel_size(&tiling.gemm, min(plan.chunk_outs, plan.outs), lanes)
    plan.chunk_outs = round_up(plan.chunk_outs, plan.panel)
    count_chunks(plan)


cdef void plan_winograd(Plan* plan, int64_t threads) noexcept nogil:
    require(not plan.for_dw and threads > 0)
    cdef Tiling* tiling = tiling_of(plan)
    cdef GemmPlan* gemm = &tiling.gemm
    cdef int64_t real_bytes = plan.simd.real_bytes
    adopt_scheme(plan)
    size_blocks(plan, threads)

    cdef int64_t max_terms = KEPT_SLICE_TERMS if tiling.keeps_filter else LOCAL_SLICE_TERMS
    gemm.pack_ins = min(plan.ins, balanced_size(plan.ins, max(max_terms // tiling.summed_taps, 1), STAGED_CHANNELS))
    cdef int64_t slice_terms = gemm.pack_ins * tiling.summed_taps
    gemm.terms_per_run = balanced_size(slice_terms, TRANSFORMED_RUN_TERMS, 1)
    lay_out_tiles(plan, min(plan.ins, plan.tuning.winograd_pack_channels), plan.ins, plan.panel)

    tiling.filter_step = padded_pitch(slice_terms * plan.panel * real_bytes)
    tiling.slice_bytes = tiling.positions * tiling.filter_step
    if tiling.keeps_filter:
        tiling.filter_slices = plan.group_chunks * ceil_div(plan.outs, plan.panel) * ceil_div(plan.ins, gemm.pack_ins)
        plan.shared_bytes = tiling.filter_slices * tiling.slice_bytes
    else:
        plan.remark = "filter transformed as it is used"
        tiling.filter_at = add_buffer(&plan.local_bytes, tiling.slice_bytes)

    cdef Box box
    block_extent(plan, plan.panel, box.count)
    box = round_to_tiles(plan, &box)
    plan_tile_methods(plan, box.count)
    plan.block_bytes = lay_out(&plan.block, CHANNELS_ADJACENT, box.count, plan.simd.lanes)
    plan.block_at = add_buffer(&plan.local_bytes, plan.block_bytes)
    tiling.staged_filter_at = add_buffer(&plan.local_bytes, STAGED_CHANNELS * plan.taps * plan.panel * real_bytes)
    # The tables also serve non_finite.pyx, which has a row for each pixel and terms for all taps.
    add_row_tables(plan, gemm, pixels_of(box.count))
    gemm.taps_at = add_buffer(&plan.local_bytes, plan.taps * sizeof(Term))
    gemm.terms_at = add_buffer(&plan.local_bytes, max(slice_terms, <int64_t>MAX_RUN_TERMS) * sizeof(Term))


# ---- Running

cdef inline Box source_box(const Plan* plan, const Box* box, int64_t first_in, int64_t max_ins) noexcept nogil:
    # What to pack for a block: its whole tiles, in a range of input channels.
    cdef Box read = round_to_tiles(plan, box)
    read.start[CHANNEL], read.count[CHANNEL] = first_in, min(max_ins, plan.ins - first_in)
    return read


cdef void transform_source(Worker* worker, const Box* box, const TileChoice* choices) noexcept nogil:
    # Packs and transforms all input channels, a pack at a time. Without `choices` it also takes the cells' peaks. With
    # them this is the second time, which starts with the last pack because that is still filled.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef bint is_first_time = choices == NULL
    cdef Strided pack = array_in(&plan.pack.layout, worker.local + plan.pack_at)
    cdef Strided sources = tiling.sources
    cdef int64_t pack_channels = plan.tuning.winograd_pack_channels
    cdef int64_t packs = ceil_div(plan.ins, pack_channels)
    cdef int64_t tiles[AXES]
    cdef int64_t index
    cdef Box read
    for index in range(packs):
        read = source_box(plan, box, (index if is_first_time else packs - 1 - index) * pack_channels, pack_channels)
        if is_first_time or index > 0:
            fill_pack(plan.simd, &plan.pack, plan.source, &read, pack.data, worker.packs)
        if is_first_time:
            take_cell_peaks(plan.simd, &plan.pack, pack.data, &read, worker.local + tiling.peaks_at)
        count_tiles(plan, read.count, True, tiles)
        sources.data = worker.local + tiling.sources_at + read.start[CHANNEL] * sources.itemsize
        transform_tiles(plan, FROM_INPUT, &pack, &sources, tiling.source_step, tiles, choices)


cdef void list_tables(Worker* worker, const TileCounts* counts) noexcept nogil:
    # The GEMM's rows and terms. They serve every slot, and every slice of the filter.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef Term* taps = <Term*>(worker.local + tiling.gemm.taps_at)
    cdef int64_t row_bytes = plan.panel * plan.simd.real_bytes
    cdef int64_t tap
    list_rows(worker, counts)
    for tap in range(tiling.summed_taps):
        taps[tap] = Term(summed_tap_offset(plan, tap), tap * row_bytes)
    list_terms(<Term*>(worker.local + tiling.gemm.terms_at), 0, tiling.gemm.pack_ins * tiling.summed_taps, taps,
               tiling.summed_taps, Term(plan.simd.real_bytes, tiling.summed_taps * row_bytes))


cdef void multiply_slot(Worker* worker, const Gemm* first_slot, int64_t slot, int64_t rows,
                        int64_t vectors) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(worker.plan)
    cdef Gemm gemm = first_slot[0]
    gemm.a += slot * tiling.source_step
    gemm.c += slot * tiling.result_step
    multiply(worker, tiling.gemm.microkernel, &gemm, rows, vectors)


cdef inline int64_t second_slot_distance(int64_t point) noexcept nogil:
    # Along one axis of a subdivided tile, from a point's slot to the other one that has the same point, or 0 if none
    # has. Zero is in slots 0 and 7, and infinity in 5 and 6; tile_methods.pyx has the drawing.
    return 7 - 0 if point == 0 else 6 - 5 if point == 5 else 0


cdef void multiply_position(Worker* worker, const Gemm* gemm, int64_t position, const TileCounts* counts,
                            int64_t vectors) noexcept nogil:
    # Multiplies each slot that uses this position of the filter: its own, and up to three extra ones. Those take only
    # the subdivided tiles, which are the first rows.
    cdef const Tiling* tiling = tiling_of(worker.plan)
    cdef int64_t slot = slot_of(worker.plan, position)
    multiply_slot(worker, gemm, slot, counts.multiplied, vectors)
    if not counts.subdivided:
        return
    cdef int64_t points = tiling.decomposed[ACROSS].points
    cdef int64_t across = second_slot_distance(position % points)
    cdef int64_t down = second_slot_distance(position // points) * row_slots(tiling) if tiling.down_axis >= 0 else 0
    if across:
        multiply_slot(worker, gemm, slot + across, counts.subdivided, vectors)
    if down:
        multiply_slot(worker, gemm, slot + down, counts.subdivided, vectors)
    if across and down:
        multiply_slot(worker, gemm, slot + down + across, counts.subdivided, vectors)


cdef inline void prefetch_weights(Worker* worker, const Box* panel, int64_t index, double work) noexcept nogil:
    # Queues the part of w that the panel's n-th slice is made from. After its last comes the next panel's first.
    cdef const Plan* plan = worker.plan
    cdef int64_t ins = tiling_of(plan).gemm.pack_ins
    cdef int64_t slices = ceil_div(plan.ins, ins)
    cdef Box weights = filter_box(plan, panel.start[GROUP], panel.start[CHANNEL] + index // slices * plan.panel,
                                  index % slices * ins, ins)
    clear_queue(&worker.panel_prefetch)
    prefetch_box(&worker.panel_prefetch, &plan.w, &weights)
    spread_prefetches(&worker.panel_prefetch, work)


cdef void multiply_panel(Worker* worker, const Box* panel, const TileCounts* counts) noexcept nogil:
    # Fills the transformed results of one panel, slice by slice of the filter.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef int64_t vectors = ceil_div(panel.count[CHANNEL], plan.simd.lanes)
    cdef int64_t ins = tiling.gemm.pack_ins
    cdef int64_t slices = ceil_div(plan.ins, ins)
    cdef int64_t panel_index = panel.start[GROUP] * ceil_div(plan.outs, plan.panel) + panel.start[CHANNEL] // plan.panel
    cdef bint is_filter_far = plan.shared_bytes > plan.tuning.far_filter_l2 * cache_size(2)
    cdef Gemm gemm = gemm_of(worker, &tiling.gemm)
    cdef int64_t index, position
    cdef int64_t work  # the vectors of products at one position, over which prefetches are spread
    cdef Box part
    gemm.c = worker.local + tiling.results_at
    for index in range(slices):
        part = filter_box(plan, panel.start[GROUP], panel.start[CHANNEL], index * ins, ins)
        gemm.a = worker.local + tiling.sources_at + part.start[CHANNEL] * plan.block.itemsize
        gemm.count, gemm.mode = part.count[CHANNEL] * tiling.summed_taps, ADD if index else WRITE
        work = counts.multiplied * vectors * gemm.count
        if tiling.keeps_filter:
            gemm.b = worker.shared + (panel_index * slices + index) * tiling.slice_bytes
        else:
            gemm.b = worker.local + tiling.filter_at
            transform_slice(plan, &part, worker.local + tiling.filter_at, worker.local)
            prefetch_weights(worker, panel, index + 1, tiling.positions * work)
        for position in range(tiling.positions):
            if is_filter_far:
                prefetch_range(&worker.panel_prefetch, gemm.b + tiling.filter_step, tiling.filter_step, work)
            multiply_position(worker, &gemm, position, counts, vectors)
            gemm.b += tiling.filter_step


cdef void queue_prefetches(Worker* worker, const Box* box, const Box* panel, int64_t rows) noexcept nogil:
    # For the time of a panel's GEMMs: the output that it will write and, in the last panel, the next block's source.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef bint is_last_panel = panel.start[CHANNEL] + plan.panel >= box.start[CHANNEL] + box.count[CHANNEL]
    cdef int64_t vectors = ceil_div(panel.count[CHANNEL], plan.simd.lanes)
    cdef Box read
    clear_queue(&worker.block_prefetch)
    if is_last_panel and worker.next.count[BATCH]:
        read = source_box(plan, &worker.next, 0, plan.ins)
        prefetch_pack(&worker.block_prefetch, &plan.pack, plan.source, &read, box)
    prefetch_output(&worker.block_prefetch, &plan.job.output, plan.mode, panel)
    spread_prefetches(&worker.block_prefetch, <double>tiling.positions * tiling.summed_taps * plan.ins * rows * vectors)


cdef void winograd_block(Worker* worker, const Box* box) noexcept nogil:
    require(box.count[GROUP] == 1 and box.start[CHANNEL] % worker.plan.panel == 0)
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef Strided block = array_in(&plan.block, worker.local + plan.block_at)
    cdef Strided results = array_in(&tiling.results, worker.local + tiling.results_at)
    cdef const TileChoice* choices = <TileChoice*>(worker.local + tiling.choices_at)
    cdef Box panel = box[0]
    cdef int64_t end = box.start[CHANNEL] + box.count[CHANNEL]
    cdef bint finite
    transform_source(worker, box, NULL)
    take_window_peaks(worker)
    cdef TileCounts counts = choose_tile_methods(worker, box)
    list_tables(worker, &counts)
    if counts.subdivided:
        transform_source(worker, box, choose_sources(worker, box, &counts))
    while panel.start[CHANNEL] < end and keep_going(worker.team, worker.thread):
        panel.count[CHANNEL] = counts.tiles[CHANNEL] = min(plan.panel, end - panel.start[CHANNEL])
        if counts.multiplied:
            queue_prefetches(worker, box, &panel, counts.multiplied)
            multiply_panel(worker, &panel, &counts)
        if counts.needs_plain_sums:
            memset(block.data, NAN_BYTE, plan.block_bytes)  # the skipped tiles keep this
        finite = transform_tiles(plan, TO_OUTPUT, &block, &results, tiling.result_step, counts.tiles, choices)
        if counts.needs_plain_sums or not finite:
            recompute_non_finite(worker, &panel)
            list_tables(worker, &counts)  # which that has overwritten
        store_block(worker, &panel, &block)
        panel.start[CHANNEL] += plan.panel
