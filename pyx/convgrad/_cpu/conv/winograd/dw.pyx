"""Adds one block of pixels to a chunk of dw by Winograd's method: at each position,

    filter[in][summed tap][out] += sum over tile of sources[tile + tap][in] * results[tile][out]

where `sources` is the transformed x and `results` the transformed dy. The sums return from the
transformed domain once, after many blocks. A block whose errors would be too large is summed plainly (screening.pyx).
"""

from libc.string cimport memset

from convgrad._cpu.conv.gemm cimport add_row_tables, gemm_of, list_pixel_terms, multiply, panel_size
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, RUNS_PER_FLUSH, block_extent
from convgrad._cpu.conv.tasks cimport TERMS_PER_SPLIT, parallelize_dw, split_sum
from convgrad._cpu.conv.winograd.plain_dw cimport add_plain_block, plan_plain_blocks
from convgrad._cpu.conv.winograd.screening cimport NOT_AT_ALL, PLAINLY, Method, pack_and_screen, plan_screening
from convgrad._cpu.conv.winograd.tiles cimport (
    Tiling, adopt_scheme, begin_tiled_blocks, count_tiles, lay_out_tiles, summed_tap_offset, taps_array, tile_count,
    tiling_of, transform_taps, transform_tiles, whole_tiles,
)
from convgrad._cpu.kernels.simd cimport ADD, FROM_INPUT, FROM_OUTPUT, TO_FILTER, WRITE, Gemm, Simd, Term
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, balanced_size, ceil_div, padded_pitch
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.team cimport read_flag
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.pack cimport lay_out_pack, prefetch_pack, shape_plain_pack
from convgrad._cpu.tensor.prefetch cimport clear_queue, spread_prefetches
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, OUT, WIDTH, Strided, array_in, pixels_of,
)

cdef enum:
    TILES_FOR_TWO_SPLITS = 640


cdef void size_chunks(Plan* plan, int64_t threads) noexcept nogil:
    cdef Tiling* tiling = tiling_of(plan)
    cdef const Simd* simd = plan.simd
    cdef int64_t size = simd.real_bytes
    cdef int64_t line = CACHE_LINE // size
    cdef const Tuning* tuning = plan.tuning
    cdef double tile_pixels = tiling.size[0] * tiling.size[1] * tiling.size[2]
    # Wide chunks transform x and dy less often; narrow ones keep their sums nearer.
    plan.chunk_outs = balanced_size(plan.outs, tuning.winograd_dw_row_bytes // size, simd.lanes)
    cdef int64_t ins = balanced_size(plan.ins, tuning.winograd_dw_sums_bytes // (
        tiling.positions * tiling.summed_taps * plan.chunk_outs * size) // line * line, line)
    plan.chunk_rows = min(ins, plan.ins) * plan.taps

    begin_tiled_blocks(plan)
    plan.footprint.per_source = tiling.positions * ins * size / tile_pixels
    plan.footprint.per_output = tiling.positions * plan.chunk_outs * size / tile_pixels
    cdef double tile_bytes = (plan.footprint.per_source + plan.footprint.per_output) * tile_pixels
    cdef double budget = max(tuning.winograd_dw_block_l2 * cache_size(2), tuning.winograd_dw_tiles * tile_bytes)
    fit_blocks(&plan.blocks, &plan.footprint, min(budget, MAX_RUN_TERMS * tile_bytes, tuning.winograd_dw_block_bytes))
    # A second cut is cheaper than a second chunk, which packs one operand again and has the blocks screened apart.
    cdef bint wants_two = plan.chunk_outs >= plan.outs and ins >= plan.ins and tile_count(plan) >= TILES_FOR_TWO_SPLITS
    split_sum(plan, max(tile_count(plan), 2 * TERMS_PER_SPLIT * wants_two),
            plan.job.geometry.groups * ceil_div(plan.outs, simd.lanes) * ceil_div(plan.ins, line))
    parallelize_dw(plan, threads, 1, simd.lanes, line * plan.taps)
    plan.panel = panel_size(&tiling.gemm, plan.chunk_outs, simd.lanes)
    tiling.gemm.pack_ins = plan.chunk_rows // plan.taps
    plan.sums.blocks_per_flush = RUNS_PER_FLUSH // 2


cdef void plan_winograd_dw(Plan* plan, int64_t threads) noexcept nogil:
    cdef Tiling* tiling = tiling_of(plan)
    cdef const Simd* simd = plan.simd
    cdef int64_t size = simd.real_bytes
    adopt_scheme(plan)
    size_chunks(plan, threads)
    lay_out_tiles(plan, tiling.gemm.pack_ins, tiling.gemm.pack_ins, plan.chunk_outs)
    cdef Box box
    block_extent(plan, plan.chunk_outs, box.count)
    box = whole_tiles(plan, &box)
    shape_plain_pack(&tiling.dy_pack, plan.job.geometry.axis)
    lay_out_pack(&tiling.dy_pack, &plan.block, CHANNELS_ADJACENT, box.count, simd.lanes)
    tiling.dy_pack_at = add_buffer(&plan.local_bytes, tiling.dy_pack.size + CACHE_LINE)
    plan.sums.layout.step[OUT], plan.sums.layout.step[WIDTH] = size, plan.chunk_outs * size
    plan.sums.size = plan.chunk_rows * plan.sums.layout.step[WIDTH]
    plan.sums.at = add_buffer(&plan.local_bytes, plan.sums.size)
    cdef int64_t rows = tiling.gemm.pack_ins * tiling.summed_taps
    tiling.filter_step = padded_pitch(rows * plan.sums.layout.step[WIDTH])
    tiling.filter_at = add_buffer(&plan.local_bytes, tiling.positions * tiling.filter_step)
    add_row_tables(plan, &tiling.gemm, rows)
    tiling.gemm.terms_at = add_buffer(&plan.local_bytes,
                          pixels_of(box.count) // (tiling.size[0] * tiling.size[1] * tiling.size[2]) * sizeof(Term))
    plan_screening(plan)
    plan_plain_blocks(plan)


cdef inline Box source_part(const Plan* plan, const Box* box, int64_t first_row, int64_t rows) noexcept nogil:
    cdef Box read = whole_tiles(plan, box)
    read.start[CHANNEL], read.count[CHANNEL] = first_row // plan.taps, rows // plan.taps
    return read


cdef void transform_operands(Worker* worker, const Box* box, int64_t* tiles) noexcept nogil:
    # From their packs. Leaves the count of dy's tiles in `tiles`.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef Box read = source_part(plan, box, worker.first_row, worker.rows)
    cdef Strided pixels = array_in(&plan.pack.layout, worker.local + plan.pack_at)
    cdef Strided transformed = array_in(&tiling.sources, worker.local + tiling.sources_at)
    count_tiles(plan, read.count, True, tiles)
    transform_tiles(plan, FROM_INPUT, &pixels, &transformed, tiling.source_step, tiles, NULL)
    read = whole_tiles(plan, box)
    pixels = array_in(&tiling.dy_pack.layout, worker.local + tiling.dy_pack_at)
    transformed = array_in(&tiling.results, worker.local + tiling.results_at)
    count_tiles(plan, read.count, False, tiles)
    transform_tiles(plan, FROM_OUTPUT, &pixels, &transformed, tiling.result_step, tiles, NULL)


cdef void list_rows(Worker* worker, int64_t* a_rows, int64_t* c_rows) noexcept nogil:
    # Tap by tap, so that a microkernel's rows share a line of the source.
    cdef const Plan* plan = worker.plan
    cdef int64_t ins = worker.rows // plan.taps
    cdef int64_t tap, channel, offset
    for tap in range(tiling_of(plan).summed_taps):
        offset = summed_tap_offset(plan, tap)
        for channel in range(ins):
            a_rows[tap * ins + channel] = offset + channel * plan.sums.layout.itemsize
            c_rows[tap * ins + channel] = (channel * tiling_of(plan).summed_taps + tap) * plan.sums.layout.step[WIDTH]


cdef void clear_winograd_sums(Worker* worker, const Box* box) noexcept nogil:
    # A short chunk writes only some, yet all are read.
    if worker.rows < worker.plan.chunk_rows or box.count[CHANNEL] < worker.plan.chunk_outs:
        memset(worker.local + worker.plan.sums.at, 0, worker.plan.sums.size)


cdef void look_ahead(Worker* worker, const Box* box, double work) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Box read
    clear_queue(&worker.block_prefetch)
    if worker.next.count[BATCH]:
        read = source_part(plan, &worker.next, worker.next_row, worker.next_rows)
        prefetch_pack(&worker.block_prefetch, &plan.pack, plan.source, &read, box)
        prefetch_pack(&worker.block_prefetch, &tiling_of(plan).dy_pack, &plan.job.dy, &worker.next, box)
        spread_prefetches(&worker.block_prefetch, work * ceil_div(box.count[CHANNEL], plan.simd.lanes))


cdef void add_transformed_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef int64_t lanes = plan.simd.lanes
    cdef int64_t outs = box.count[CHANNEL]
    cdef int64_t rows = worker.rows // plan.taps * tiling.summed_taps
    cdef Term* terms = <Term*>(worker.local + tiling.gemm.terms_at)
    cdef int64_t tiles[AXES]
    cdef int64_t position, first
    cdef Gemm gemm = gemm_of(worker, &tiling.gemm)
    transform_operands(worker, box, tiles)
    if not worker.has_transformed:
        list_rows(worker, <int64_t*>gemm.a_rows, <int64_t*>gemm.c_rows)
    gemm.count = list_pixel_terms(terms, &tiling.sources, &tiling.results, tiles)
    gemm.mode = ADD if worker.has_transformed else WRITE
    worker.has_transformed = True
    look_ahead(worker, box, <double>rows * gemm.count * tiling.positions)
    for position in range(tiling.positions):
        gemm.a = worker.local + tiling.sources_at + position * tiling.source_step
        first = 0
        while first < outs:
            gemm.b = worker.local + tiling.results_at + position * tiling.result_step + first * plan.sums.layout.itemsize
            gemm.c = worker.local + tiling.filter_at + position * tiling.filter_step + first * plan.sums.layout.itemsize
            multiply(worker, tiling.gemm.microkernel, &gemm, rows, ceil_div(min(plan.panel, outs - first), lanes))
            first += plan.panel


cdef void winograd_dw_block(Worker* worker, const Box* box) noexcept nogil:
    cdef Method method = NOT_AT_ALL if read_flag(worker.needs_fallback) else pack_and_screen(worker, box)
    if method == PLAINLY:
        look_ahead(worker, box, <double>worker.rows * pixels_of(box.count))
        add_plain_block(worker, box)
    elif method != NOT_AT_ALL:
        add_transformed_block(worker, box)


cdef void collect_winograd_dw(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Strided sums = taps_array(plan, worker.local + plan.sums.at, plan.sums.layout.step[WIDTH])
    transform_taps(plan, TO_FILTER, &sums, worker.local + tiling_of(plan).filter_at, worker.rows // plan.taps,
                   box.count[CHANNEL])
