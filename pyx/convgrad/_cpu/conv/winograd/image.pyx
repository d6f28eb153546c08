"""One block of y or dx by Winograd's method: at each position of the transformed domain,

    results[tile][out] = sum over in, summed tap of sources[tile + tap][in] * filter[in][tap][out]

The source is transformed as whole tiles while its peaks are taken. The few tiles that those send another way
(tile_methods.pyx) are then transformed again, and what comes out non-finite is mended (non_finite.pyx).
"""

from libc.string cimport memset

from convgrad._cpu.conv.gemm cimport add_row_tables, gemm_of, list_terms, multiply, panel_size
from convgrad._cpu.conv.job cimport prefetch_output
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, block_extent
from convgrad._cpu.conv.store cimport store_block
from convgrad._cpu.conv.tasks cimport count_chunks, parallelize_image
from convgrad._cpu.conv.winograd.filter_slices cimport RAW_CHANNELS, filter_part, make_slab
from convgrad._cpu.conv.winograd.non_finite cimport mend_panel
from convgrad._cpu.conv.winograd.peaks cimport spread_over_windows, take_peaks
from convgrad._cpu.conv.winograd.tile_methods cimport TileCounts, list_rows, plan_routes, route_sources, route_tiles
from convgrad._cpu.conv.winograd.tiles cimport (
    Route, Tiling, adopt_scheme, begin_tiled_blocks, count_tiles, lay_out_tiles, row_slots, slot_of, summed_tap_offset,
    tile_count, tiling_of, transform_tiles, whole_tiles,
)
from convgrad._cpu.kernels.simd cimport ADD, FROM_INPUT, STREAM, TO_OUTPUT, WRITE, Gemm, Simd, Term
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
    TRANSFORMED_RUN = 64  # terms: a sum's rounding error grows with its run, and the transforms magnify it


cdef void size_blocks(Plan* plan, int64_t threads) noexcept nogil:
    # Blocks stay in L2 beside the filter if that is small. A larger filter is read from beyond L2 once per
    # block, which takes enough tiles to pay for it; or if it meets few tiles, it is transformed as it is needed.
    cdef Tiling* tiling = tiling_of(plan)
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t lanes = plan.simd.lanes
    cdef double cell_bytes = <double>tiling.positions * plan.simd.real_bytes
    cdef double filter_bytes = cell_bytes * tiling.summed_taps * plan.ins * plan.outs
    cdef double tile_pixels = tiling.size[0] * tiling.size[1] * tiling.size[2]
    tiling.keeps_filter = tile_count(plan) > tuning.few_tiles or filter_bytes < cache_size(2)
    plan.chunk_outs = round_up(plan.outs, lanes)
    begin_tiled_blocks(plan)
    plan.footprint.per_source = cell_bytes * plan.ins / tile_pixels
    plan.footprint.per_output = cell_bytes * min(plan.chunk_outs, tiling.gemm.microkernel.vectors * lanes) / tile_pixels
    cdef double tile_bytes = (plan.footprint.per_source + plan.footprint.per_output) * tile_pixels
    cdef double min_tiles = tuning.few_tiles if not tiling.keeps_filter else (
        tuning.far_filter_tiles if filter_bytes > cache_size(2) else tuning.near_filter_tiles)
    cdef double budget = max(tuning.winograd_block_l2 * cache_size(2), min_tiles * tile_bytes)
    fit_blocks(&plan.blocks, &plan.footprint, min(budget, tuning.winograd_block_bytes))
    parallelize_image(plan, threads, 1, lanes)
    plan.panel = panel_size(&tiling.gemm, min(plan.chunk_outs, plan.outs), lanes)
    plan.chunk_outs = round_up(plan.chunk_outs, plan.panel)
    count_chunks(plan)


cdef void plan_winograd(Plan* plan, int64_t threads) noexcept nogil:
    cdef Tiling* tiling = tiling_of(plan)
    cdef const Simd* simd = plan.simd
    cdef int64_t size = simd.real_bytes
    adopt_scheme(plan)
    size_blocks(plan, threads)
    cdef int64_t terms = 512 if tiling.keeps_filter else 64  # in a slab
    tiling.gemm.pack_ins = min(plan.ins, balanced_size(plan.ins, max(terms // tiling.summed_taps, 1), RAW_CHANNELS))
    tiling.gemm.run_terms = balanced_size(tiling.gemm.pack_ins * tiling.summed_taps, TRANSFORMED_RUN, 1)
    lay_out_tiles(plan, min(plan.ins, plan.tuning.winograd_pack_channels), plan.ins, plan.panel)
    tiling.filter_step = padded_pitch(tiling.gemm.pack_ins * tiling.summed_taps * plan.panel * size)
    tiling.slab_bytes = tiling.positions * tiling.filter_step
    if tiling.keeps_filter:
        tiling.slabs = plan.group_chunks * ceil_div(plan.outs, plan.panel) * ceil_div(plan.ins, tiling.gemm.pack_ins)
        plan.shared_bytes = tiling.slabs * tiling.slab_bytes
    else:
        plan.remark = "filter transformed as it is used"
        tiling.filter_at = add_buffer(&plan.local_bytes, tiling.slab_bytes)
    cdef Box box
    block_extent(plan, plan.panel, box.count)
    box = whole_tiles(plan, &box)
    plan_routes(plan, box.count)
    plan.block_bytes = lay_out(&plan.block, CHANNELS_ADJACENT, box.count, simd.lanes)
    plan.block_at = add_buffer(&plan.local_bytes, plan.block_bytes)
    tiling.weights_at = add_buffer(&plan.local_bytes, RAW_CHANNELS * plan.taps * plan.panel * size)
    add_row_tables(plan, &tiling.gemm, pixels_of(box.count))
    tiling.gemm.taps_at = add_buffer(&plan.local_bytes, plan.taps * sizeof(Term))
    tiling.gemm.terms_at = add_buffer(&plan.local_bytes, max(tiling.gemm.pack_ins * tiling.summed_taps, <int64_t>MAX_RUN_TERMS) * sizeof(Term))


cdef inline Box source_part(const Plan* plan, const Box* box, int64_t first, int64_t most) noexcept nogil:
    cdef Box read = whole_tiles(plan, box)
    read.start[CHANNEL], read.count[CHANNEL] = first, min(most, plan.ins - first)
    return read


cdef void transform_source(Worker* worker, const Box* box, const Route* routes) noexcept nogil:
    # With `routes` this is the second time, which goes backward because the last pack is still there.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef Strided pack = array_in(&plan.pack.layout, worker.local + plan.pack_at)
    cdef Strided sources = tiling.sources
    cdef int64_t tiles[AXES]
    cdef int64_t packs = ceil_div(plan.ins, plan.tuning.winograd_pack_channels)
    cdef int64_t index
    cdef Box read
    for index in range(packs):
        read = source_part(plan, box, (packs - 1 - index if routes else index) * plan.tuning.winograd_pack_channels,
                           plan.tuning.winograd_pack_channels)
        if index or not routes:
            fill_pack(plan.simd, &plan.pack, plan.source, &read, pack.data, worker.packs)
        if not routes:
            take_peaks(plan.simd, &plan.pack, pack.data, &read, worker.local + tiling.peaks_at)
        count_tiles(plan, read.count, True, tiles)
        sources.data = worker.local + tiling.sources_at + read.start[CHANNEL] * sources.itemsize
        transform_tiles(plan, FROM_INPUT, &pack, &sources, tiling.source_step, tiles, routes)


cdef void list_tables(Worker* worker, const TileCounts* counts) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef Term* taps = <Term*>(worker.local + tiling.gemm.taps_at)
    cdef int64_t row_bytes = plan.panel * plan.simd.real_bytes
    cdef int64_t tap
    list_rows(worker, counts)
    for tap in range(tiling.summed_taps):
        taps[tap] = Term(summed_tap_offset(plan, tap), tap * row_bytes)
    list_terms(<Term*>(worker.local + tiling.gemm.terms_at), 0, tiling.gemm.pack_ins * tiling.summed_taps, taps, tiling.summed_taps,
               Term(plan.simd.real_bytes, tiling.summed_taps * row_bytes))


cdef void multiply_slot(Worker* worker, const Gemm* first_slot, int64_t slot, int64_t rows,
                        int64_t vectors) noexcept nogil:
    cdef const Tiling* tiling = tiling_of(worker.plan)
    cdef Gemm gemm = first_slot[0]
    gemm.a += slot * tiling.source_step
    gemm.c += slot * tiling.result_step
    multiply(worker, tiling.gemm.microkernel, &gemm, rows, vectors)


cdef inline int64_t to_twin(int64_t point) noexcept nogil:
    # A split line has 0 and infinity twice; see kernels/transforms.h.
    return 7 if point == 0 else 1 if point == 5 else 0


cdef void multiply_position(Worker* worker, const Gemm* gemm, int64_t position, const TileCounts* counts,
                            int64_t vectors) noexcept nogil:
    # The slots that use one position of the filter. Split tiles have the first rows.
    cdef const Tiling* tiling = tiling_of(worker.plan)
    cdef int64_t slot = slot_of(worker.plan, position)
    multiply_slot(worker, gemm, slot, counts.rows, vectors)
    if not counts.split:
        return
    cdef int64_t across = to_twin(position % tiling.parts[1].points)
    cdef int64_t down = to_twin(position // tiling.parts[1].points) * row_slots(tiling) if tiling.down >= 0 else 0
    if across:
        multiply_slot(worker, gemm, slot + across, counts.split, vectors)
    if down:
        multiply_slot(worker, gemm, slot + down, counts.split, vectors)
    if across and down:
        multiply_slot(worker, gemm, slot + down + across, counts.split, vectors)


cdef void multiply_panel(Worker* worker, const Box* panel, const TileCounts* counts) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef int64_t vectors = ceil_div(panel.count[CHANNEL], plan.simd.lanes)
    cdef int64_t slabs = ceil_div(plan.ins, tiling.gemm.pack_ins)
    cdef int64_t index = panel.start[GROUP] * ceil_div(plan.outs, plan.panel) + panel.start[CHANNEL] // plan.panel
    cdef bint is_far = plan.shared_bytes > plan.tuning.far_filter_l2 * cache_size(2)
    cdef Gemm gemm = gemm_of(worker, &tiling.gemm)
    cdef int64_t slab, position, work
    cdef Box part, following
    gemm.c = worker.local + tiling.results_at
    for slab in range(slabs):
        part = filter_part(plan, panel.start[GROUP], panel.start[CHANNEL], slab * tiling.gemm.pack_ins, tiling.gemm.pack_ins)
        gemm.a = worker.local + tiling.sources_at + part.start[CHANNEL] * plan.block.itemsize
        gemm.count, gemm.mode = part.count[CHANNEL] * tiling.summed_taps, ADD if slab else WRITE
        work = counts.rows * vectors * gemm.count
        if tiling.keeps_filter:
            gemm.b = worker.shared + (index * slabs + slab) * tiling.slab_bytes
        else:
            gemm.b = worker.local + tiling.filter_at
            make_slab(plan, &part, worker.local + tiling.filter_at, worker.local)
            following = filter_part(plan, panel.start[GROUP], panel.start[CHANNEL] + (slab + 1) // slabs * plan.panel,
                                    (slab + 1) % slabs * tiling.gemm.pack_ins, tiling.gemm.pack_ins)
            clear_queue(&worker.panel_prefetch)
            prefetch_box(&worker.panel_prefetch, &plan.w, &following)
            spread_prefetches(&worker.panel_prefetch, tiling.positions * work)
        for position in range(tiling.positions):
            if is_far:
                prefetch_range(&worker.panel_prefetch, gemm.b + tiling.filter_step, tiling.filter_step, work)
            multiply_position(worker, &gemm, position, counts, vectors)
            gemm.b += tiling.filter_step


cdef void look_ahead(Worker* worker, const Box* box, const Box* panel, int64_t rows) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Box read
    clear_queue(&worker.block_prefetch)
    if panel.start[CHANNEL] + plan.panel >= box.start[CHANNEL] + box.count[CHANNEL] and worker.next.count[BATCH]:
        read = source_part(plan, &worker.next, 0, plan.ins)
        prefetch_pack(&worker.block_prefetch, &plan.pack, plan.source, &read, box)
    if plan.mode != STREAM:
        prefetch_output(&worker.block_prefetch, &plan.job.output, panel)
    spread_prefetches(&worker.block_prefetch, <double>tiling_of(plan).positions * tiling_of(plan).summed_taps * plan.ins * rows
         * ceil_div(panel.count[CHANNEL], plan.simd.lanes))


cdef void winograd_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef Strided block = array_in(&plan.block, worker.local + plan.block_at)
    cdef Strided results = array_in(&tiling.results, worker.local + tiling.results_at)
    cdef const Route* routes = <Route*>(worker.local + tiling.routes_at)
    cdef Box panel = box[0]
    cdef int64_t end = box.start[CHANNEL] + box.count[CHANNEL]
    cdef bint finite
    transform_source(worker, box, NULL)
    spread_over_windows(worker)
    cdef TileCounts counts = route_tiles(worker, box)
    list_tables(worker, &counts)
    if counts.split:
        transform_source(worker, box, route_sources(worker, box, &counts))
    while panel.start[CHANNEL] < end and keep_going(worker.team, worker.thread):
        panel.count[CHANNEL] = counts.tiles[CHANNEL] = min(plan.panel, end - panel.start[CHANNEL])
        if counts.rows:
            look_ahead(worker, box, &panel, counts.rows)
            multiply_panel(worker, &panel, &counts)
        if counts.unsummed:
            memset(block.data, 0xFF, plan.block_bytes)  # a NaN of either type
        finite = transform_tiles(plan, TO_OUTPUT, &block, &results, tiling.result_step, counts.tiles, routes)
        if counts.unsummed or not finite:
            mend_panel(worker, &panel)
            list_tables(worker, &counts)
        store_block(worker, &panel, &block)
        panel.start[CHANNEL] += plan.panel
