"""dw by Winograd's method. At each position of the transformed domain it is a GEMM whose terms are a block's tiles:

    sums[in][summed tap][out] += sum over tile of sources[tile + tap][in] * results[tile][out]

Here `sources` is the transformed x, and `results` the transformed dy. The sums are transformed back only once, after
many blocks. A block whose errors would be too large (screening.pyx) is summed plainly instead (plain_dw.pyx).
"""

from libc.string cimport memset

from convgrad._cpu.conv.gemm cimport add_row_tables, gemm_of, list_pixel_terms, multiply, panel_size
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, RUNS_PER_FLUSH, block_extent
from convgrad._cpu.conv.tasks cimport LARGE_TEAM, parallelize_dw, split_sum
from convgrad._cpu.conv.winograd.plain_dw cimport add_plain_block, plan_plain_blocks
from convgrad._cpu.conv.winograd.screening cimport PLAIN, TRANSFORMED, BlockMethod, pack_and_screen, plan_screening
from convgrad._cpu.conv.winograd.tiles cimport (
    Tiling, adopt_scheme, begin_tiled_blocks, count_tiles, lay_out_tiles, pixels_per_tile, round_to_tiles,
    summed_tap_offset, taps_array, tile_count, tiling_of, transform_taps, transform_tiles,
)
from convgrad._cpu.kernels.simd cimport ADD, FROM_INPUT, FROM_OUTPUT, TO_FILTER, WRITE, Gemm, Simd, Term
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport CACHE_LINE, add_buffer, balanced_size, ceil_div, padded_pitch
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.team cimport read_flag
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.pack cimport lay_out_pack, prefetch_pack, shape_plain_pack
from convgrad._cpu.tensor.prefetch cimport clear_queue, spread_prefetches
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, GROUP, OUT, WIDTH, Strided, array_in, pixels_of,
)

cdef enum:
    TILES_PER_SPLIT = 384  # transforming its sums back and merging them then costs about 3% of computing them
    BLOCKS_PER_FLUSH = RUNS_PER_FLUSH // 2  # each block is one run of the transformed sums


# ---- Planning

cdef void size_chunks(Plan* plan, int64_t threads) noexcept nogil:
    # Fixes the chunks, the blocks and the splits.
    cdef Tiling* tiling = tiling_of(plan)
    cdef const Simd* simd = plan.simd
    cdef int64_t real_bytes = simd.real_bytes
    cdef int64_t line_channels = CACHE_LINE // real_bytes
    cdef const Tuning* tuning = plan.tuning
    cdef double tile_pixels = pixels_per_tile(tiling)
    # Wide chunks transform x and dy less often; narrow ones keep their sums in a nearer cache.
    plan.chunk_outs = balanced_size(plan.outs, tuning.winograd_dw_row_bytes // real_bytes, simd.lanes)
    cdef int64_t sums_bytes_per_in = tiling.positions * tiling.summed_taps * plan.chunk_outs * real_bytes
    cdef int64_t max_ins = tuning.winograd_dw_sums_bytes // sums_bytes_per_in // line_channels * line_channels
    cdef int64_t ins = balanced_size(plan.ins, max_ins, line_channels)
    plan.chunk_rows = min(ins, plan.ins) * plan.taps

    begin_tiled_blocks(plan)
    plan.footprint.per_source = tiling.positions * ins * real_bytes / tile_pixels
    plan.footprint.per_output = tiling.positions * plan.chunk_outs * real_bytes / tile_pixels
    cdef double tile_bytes = (plan.footprint.per_source + plan.footprint.per_output) * tile_pixels
    cdef double budget = max(tuning.winograd_dw_block_l2 * cache_size(2), tuning.winograd_dw_tiles * tile_bytes)
    fit_blocks(&plan.blocks, &plan.footprint, min(budget, MAX_RUN_TERMS * tile_bytes, tuning.winograd_dw_block_bytes))

    # A split is cheaper than a chunk, which packs and transforms one operand again, and needs a pass for screening.
    split_sum(plan, tile_count(plan) / TILES_PER_SPLIT, LARGE_TEAM,
              plan.job.geometry.groups * ceil_div(plan.outs, simd.lanes) * ceil_div(plan.ins, line_channels))
    parallelize_dw(plan, threads, 1, simd.lanes, line_channels * plan.taps)
    plan.panel = panel_size(&tiling.gemm, plan.chunk_outs, simd.lanes)
    tiling.gemm.pack_ins = plan.chunk_rows // plan.taps
    plan.sums.blocks_per_flush = BLOCKS_PER_FLUSH


cdef void plan_winograd_dw(Plan* plan, int64_t threads) noexcept nogil:
    require(plan.for_dw and threads > 0)
    cdef Tiling* tiling = tiling_of(plan)
    cdef const Simd* simd = plan.simd
    cdef int64_t real_bytes = simd.real_bytes
    adopt_scheme(plan)
    size_chunks(plan, threads)
    lay_out_tiles(plan, tiling.gemm.pack_ins, tiling.gemm.pack_ins, plan.chunk_outs)
    cdef Box box
    block_extent(plan, plan.chunk_outs, box.count)
    box = round_to_tiles(plan, &box)
    shape_plain_pack(&tiling.dy_pack, plan.job.geometry.axis)
    lay_out_pack(&tiling.dy_pack, &plan.block, CHANNELS_ADJACENT, box.count, simd.lanes)
    tiling.dy_pack_at = add_buffer(&plan.local_bytes, tiling.dy_pack.size + CACHE_LINE)

    # The chunk of dw as [in][tap][out], and its transformed sums as [position][in][summed tap][out].
    plan.sums.layout.step[OUT], plan.sums.layout.step[WIDTH] = real_bytes, plan.chunk_outs * real_bytes
    plan.sums.size = plan.chunk_rows * plan.sums.layout.step[WIDTH]
    plan.sums.at = add_buffer(&plan.local_bytes, plan.sums.size)
    cdef int64_t rows = tiling.gemm.pack_ins * tiling.summed_taps
    tiling.filter_step = padded_pitch(rows * plan.sums.layout.step[WIDTH])
    tiling.filter_at = add_buffer(&plan.local_bytes, tiling.positions * tiling.filter_step)
    add_row_tables(plan, &tiling.gemm, rows)
    tiling.gemm.terms_at = add_buffer(&plan.local_bytes, pixels_of(box.count) // pixels_per_tile(tiling) * sizeof(Term))
    plan_screening(plan)
    plan_plain_blocks(plan)


# ---- Running

cdef inline Box source_box(const Plan* plan, const Box* box, int64_t first_row, int64_t rows) noexcept nogil:
    # What to pack of x for a block: its whole tiles, in the input channels of these rows of dw.
    cdef Box read = round_to_tiles(plan, box)
    read.start[CHANNEL], read.count[CHANNEL] = first_row // plan.taps, rows // plan.taps
    return read


cdef void transform_operands(Worker* worker, const Box* box, int64_t* tiles) noexcept nogil:
    # Transforms x and dy from their packs. Sets `tiles` to the extent of dy's.
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef Box read = source_box(plan, box, worker.first_row, worker.rows)
    cdef Strided pixels = array_in(&plan.pack.layout, worker.local + plan.pack_at)
    cdef Strided transformed = array_in(&tiling.sources, worker.local + tiling.sources_at)
    count_tiles(plan, read.count, True, tiles)
    transform_tiles(plan, FROM_INPUT, &pixels, &transformed, tiling.source_step, tiles, NULL)
    read = round_to_tiles(plan, box)
    pixels = array_in(&tiling.dy_pack.layout, worker.local + tiling.dy_pack_at)
    transformed = array_in(&tiling.results, worker.local + tiling.results_at)
    count_tiles(plan, read.count, False, tiles)
    transform_tiles(plan, FROM_OUTPUT, &pixels, &transformed, tiling.result_step, tiles, NULL)


cdef void list_rows(Worker* worker, int64_t* a_rows, int64_t* c_rows) noexcept nogil:
    # The GEMM's rows, tap by tap, so that those of one call of the microkernel share a cache line of the source.
    cdef const Plan* plan = worker.plan
    cdef int64_t ins = worker.rows // plan.taps
    cdef int64_t tap, channel, offset
    for tap in range(tiling_of(plan).summed_taps):
        offset = summed_tap_offset(plan, tap)
        for channel in range(ins):
            a_rows[tap * ins + channel] = offset + channel * plan.sums.layout.itemsize
            c_rows[tap * ins + channel] = (channel * tiling_of(plan).summed_taps + tap) * plan.sums.layout.step[WIDTH]


cdef void clear_winograd_sums(Worker* worker, const Box* box) noexcept nogil:
    # The inverse transform of a chunk that is cut short writes only some of the sums, yet all of them are read.
    if worker.rows < worker.plan.chunk_rows or box.count[CHANNEL] < worker.plan.chunk_outs:
        memset(worker.local + worker.plan.sums.at, 0, worker.plan.sums.size)


cdef void queue_prefetches(Worker* worker, const Box* box, double work) noexcept nogil:
    # Both operands of the next block. `work` is the products that this block takes for each output channel.
    cdef const Plan* plan = worker.plan
    cdef Box read
    clear_queue(&worker.block_prefetch)
    if worker.next.count[BATCH]:
        read = source_box(plan, &worker.next, worker.next_row, worker.next_rows)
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
    cdef int64_t position, first, offset
    cdef Gemm gemm = gemm_of(worker, &tiling.gemm)
    transform_operands(worker, box, tiles)
    if not worker.has_transformed:
        list_rows(worker, <int64_t*>gemm.a_rows, <int64_t*>gemm.c_rows)
    gemm.count = list_pixel_terms(terms, &tiling.sources, &tiling.results, tiles)
    gemm.mode = ADD if worker.has_transformed else WRITE
    worker.has_transformed = True
    queue_prefetches(worker, box, <double>rows * gemm.count * tiling.positions)
    for position in range(tiling.positions):
        gemm.a = worker.local + tiling.sources_at + position * tiling.source_step
        first = 0
        while first < outs:
            offset = first * plan.sums.layout.itemsize
            gemm.b = worker.local + tiling.results_at + position * tiling.result_step + offset
            gemm.c = worker.local + tiling.filter_at + position * tiling.filter_step + offset
            multiply(worker, tiling.gemm.microkernel, &gemm, rows, ceil_div(min(plan.panel, outs - first), lanes))
            first += plan.panel


cdef void winograd_dw_block(Worker* worker, const Box* box) noexcept nogil:
    require(box.count[GROUP] == 1 and worker.first_row % worker.plan.taps == 0 and worker.rows % worker.plan.taps == 0)
    if read_flag(worker.needs_fallback):  # another algorithm will do the whole pass again
        return
    cdef BlockMethod method = pack_and_screen(worker, box)
    if method == TRANSFORMED:
        add_transformed_block(worker, box)
    elif method == PLAIN:
        queue_prefetches(worker, box, <double>worker.rows * pixels_of(box.count))
        add_plain_block(worker, box)


cdef void inverse_transform_winograd_dw(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Strided sums = taps_array(plan, worker.local + plan.sums.at, plan.sums.layout.step[WIDTH])
    transform_taps(plan, TO_FILTER, &sums, worker.local + tiling_of(plan).filter_at, worker.rows // plan.taps,
                   box.count[CHANNEL])
