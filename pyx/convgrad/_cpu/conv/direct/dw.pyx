"""dw as a plain sum of products: its plan, and the step that adds one block of pixels to a chunk of it.

    sums[in][tap][out] += sum over pixel of pack[pixel + tap][in] * dy[pixel][out]

It is the forward GEMM with its two tables exchanged. A row is one tap of one input channel, the terms are pixels, and
dy takes the place of the filter. The lanes hold output channels, groups, or the pixels themselves.
"""

from convgrad._cpu.conv.direct.packs cimport (
    add_pack_buffer, has_pixel_tables, needs_pixel_tables, open_pack, place_source_pack, prefetch_slices,
)
from convgrad._cpu.conv.direct.state cimport SUMMED_LANES_INS, Direct, direct_of, slice_length
from convgrad._cpu.conv.factors cimport GemmSize, room_for_pixels
from convgrad._cpu.conv.gemm cimport (
    INNER_RUN_BYTES, GemmPlan, add_row_tables, gemm_of, list_dw_rows, list_pixel_terms, multiply, multiply_inner,
    output_array, panel_size,
)
from convgrad._cpu.conv.in_place cimport can_read_in_place, view_source_as_pack
from convgrad._cpu.conv.integer_gemm cimport multiply_as_integers, plan_integer_gemm
from convgrad._cpu.conv.plan cimport (
    MAX_PACKS, RUNS_PER_FLUSH, Sums, begin_blocks, block_extent, chunks_of, uses_integers,
)
from convgrad._cpu.conv.skipping cimport plan_skipping, suits_skipping, try_skipping
from convgrad._cpu.conv.tasks cimport LARGE_TEAM, TERMS_PER_SPLIT, parallelize_dw, split_sum
from convgrad._cpu.kernels.simd cimport ADD, MAX_QUANTIZED_TERMS, WRITE, Gemm, Term
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport (
    CACHE_LINE, add_buffer, balanced_size, ceil_div, clamp, padded_pitch, round_up,
)
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.pack cimport lay_out_pack, shape_plain_pack
from convgrad._cpu.tensor.prefetch cimport clear_queue, spread_prefetches
from convgrad._cpu.tensor.strided cimport AXES, BATCH, CHANNEL, GROUP, OUT, PLANAR, WIDTH, Strided, pixels_of

cdef enum:
    TAP_UNIT = 8  # the rows by which a chunk shrinks, where it has only some of one channel's taps
    PIXELS_PER_FLUSH = RUNS_PER_FLUSH * 256  # at most, if the blocks are large
    DY_STATES = MAX_PACKS // 2  # where those of dy begin among the worker's packs

# Pixels of dy that lie a multiple of so many bytes apart share a few of L1's sets. That matters once they are read
# again for more than so many rows, and dy is then packed.
cdef enum:
    CROWDED_DY_STEP = 512
    FEW_ROWS = 128


cdef inline int64_t max_run_pixels(const Plan* plan) noexcept nogil:
    # Few enough for a panel of dy to stay in L1. Integers take half the room, and are checked run by run.
    return <int64_t>MAX_QUANTIZED_TERMS if uses_integers(plan) else plan.tuning.direct_dw_run_pixels


cdef int64_t size_chunks(Plan* plan) noexcept nogil:
    # So that a chunk's sums stay in L2. Returns the unit of its rows.
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t rows = plan.ins * plan.taps
    plan.chunk_outs = balanced_size(plan.outs, tuning.direct_dw_chunk_channels // plan.chunk_groups,
                                    direct_of(plan).outs_per_vector)
    cdef int64_t row_bytes = plan.chunk_outs * plan.chunk_groups * size
    cdef int64_t max_ins = SUMMED_LANES_INS if direct_of(plan).variant.sums_lanes else tuning.direct_dw_chunk_channels
    cdef int64_t max_rows = min(<int64_t>(tuning.direct_dw_sums_l2 * cache_size(2)) // row_bytes, max_ins * plan.taps)
    # Whole cache lines of channels, unless one is far too many or there are not two. Else whole channels if they fit.
    cdef int64_t row_unit = plan.taps * (CACHE_LINE // size)
    if row_unit > 2 * max_rows or rows < 2 * row_unit:
        row_unit = plan.taps if plan.taps <= max_rows else <int64_t>TAP_UNIT
    plan.chunk_rows = min(rows, balanced_size(rows, max_rows, row_unit))
    return row_unit


cdef void size_blocks(Plan* plan) noexcept nogil:
    cdef int64_t channel_bytes = plan.chunk_groups * plan.simd.real_bytes * direct_of(plan).config.kr  # of one pixel
    begin_blocks(plan, False, [1, 1, plan.simd.lanes if plan.taps == 1 else 1])
    plan.blocks.extent[BATCH] = plan.blocks.size[BATCH] = slice_length(plan)
    plan.footprint.per_source = ceil_div(plan.chunk_rows, plan.taps) * channel_bytes
    plan.footprint.per_output = plan.chunk_outs * channel_bytes + sizeof(Term)
    cdef double room = plan.tuning.direct_dw_block_l2 * cache_size(2)
    cdef int64_t run_pixels = max_run_pixels(plan)
    if uses_integers(plan):
        room = room_for_pixels(plan, room, run_pixels)
    elif suits_skipping(plan, direct_of(plan).gemm.microkernel, plan.outs, run_pixels):
        room = room_for_pixels(plan, room, min(plan.tuning.skipping_block_pixels, run_pixels))
    fit_blocks(&plan.blocks, &plan.footprint, room)


cdef void place_dy_pack(Plan* plan, const int64_t* extent) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef const Strided* dy = &plan.job.dy.array
    cdef bint is_crowded = dy.step[WIDTH] % CROWDED_DY_STEP == 0 and plan.ins * plan.taps > FEW_ROWS
    shape_plain_pack(&direct.dy_pack, plan.job.geometry.axis)
    lay_out_pack(&direct.dy_pack, &plan.block, direct.order, extent, plan.simd.lanes)
    # It is read in whole vectors, just as y would be written.
    if (can_read_in_place(plan, &plan.job.dy) and not is_crowded and direct.variant.can_write != NULL
            and direct.variant.can_write(plan, dy)):
        view_source_as_pack(&direct.dy_pack, &plan.job.dy)
    direct.dy_pack_at = add_pack_buffer(plan, &direct.dy_pack)


cdef void place_sums(Plan* plan) noexcept nogil:
    # As [row][out][group].
    cdef Sums* sums = &plan.sums
    cdef int64_t size = plan.simd.real_bytes
    sums.blocks_per_flush = clamp(PIXELS_PER_FLUSH // pixels_of(plan.blocks.extent), 1, RUNS_PER_FLUSH)
    sums.layout.step[GROUP] = size if plan.chunk_groups > 1 else 0
    sums.layout.step[OUT] = size * plan.chunk_groups
    sums.layout.step[WIDTH] = padded_pitch(sums.layout.step[OUT] * plan.chunk_outs)
    sums.size = sums.layout.step[WIDTH] * plan.chunk_rows
    sums.at = add_buffer(&plan.local_bytes, sums.size)


cdef void plan_direct_dw(Plan* plan, int64_t threads) noexcept nogil:
    cdef Direct* direct = direct_of(plan)
    cdef GemmPlan* gemm = &direct.gemm
    cdef int64_t extent[AXES]
    require((direct.variant.lane_axis == WIDTH) == direct.variant.sums_lanes and direct.config.kr <= DY_STATES)
    cdef int64_t row_unit = size_chunks(plan)
    size_blocks(plan)
    cdef int64_t finest_chunks = (ceil_div(plan.job.geometry.groups, plan.chunk_groups)
                                  * ceil_div(plan.outs, direct.outs_per_vector)
                                  * ceil_div(plan.ins * plan.taps, row_unit))
    split_sum(plan, <double>pixels_of(plan.blocks.size) / TERMS_PER_SPLIT, LARGE_TEAM, finest_chunks)
    parallelize_dw(plan, threads, plan.chunk_groups, direct.outs_per_vector, row_unit)
    plan.panel = (plan.chunk_outs if direct.variant.sums_lanes
                  else panel_size(gemm, plan.chunk_outs, direct.outs_per_vector))
    # A chunk that ends within a channel may begin within another.
    gemm.pack_ins = min(plan.ins, ceil_div(plan.chunk_rows, plan.taps) + (plan.chunk_rows % plan.taps != 0))
    # dx can only follow blocks that have a whole group, and that stand for no others.
    cdef bint has_whole_blocks = chunks_of(plan) == 1 and plan.chunk_groups == 1 and direct.config.kr == 1
    # Nor does it follow a dw in integers: only some values would lead to that pair, and a dry run does not size it.
    plan.is_memory_bound = (has_whole_blocks and plan.ins * plan.taps <= plan.tuning.memory_bound_products
                            and not uses_integers(plan))

    block_extent(plan, gemm.pack_ins, extent)
    place_source_pack(plan, extent, True)
    extent[CHANNEL] = plan.chunk_outs
    place_dy_pack(plan, extent)
    place_sums(plan)
    add_row_tables(plan, gemm, plan.chunk_rows)
    gemm.terms_at = add_buffer(&plan.local_bytes, pixels_of(extent) * sizeof(Term))
    cdef GemmSize size = GemmSize(plan.chunk_rows, plan.chunk_outs, min(pixels_of(extent), max_run_pixels(plan)))
    if uses_integers(plan):
        plan_integer_gemm(plan, size, 0, direct.pack_order == PLANAR)
    else:
        plan_skipping(plan, gemm.microkernel, size, 0)


cdef inline Box with_row_channels(const Plan* plan, const Box* box, int64_t first_row, int64_t rows) noexcept nogil:
    # The box, with the input channels that these rows of dw belong to.
    cdef Box read = box[0]
    read.start[CHANNEL] = first_row // plan.taps
    read.count[CHANNEL] = ceil_div(first_row + rows, plan.taps) - read.start[CHANNEL]
    return read


cdef void queue_prefetches(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef Box next_read
    clear_queue(&worker.block_prefetch)
    if worker.next.count[BATCH]:
        next_read = with_row_channels(plan, &worker.next, worker.next_row, worker.next_rows)
        prefetch_slices(worker, &plan.pack, plan.source, &next_read, box)
        prefetch_slices(worker, &direct.dy_pack, &plan.job.dy, &worker.next, box)
    cdef double terms = <double>pixels_of(box.count) / (plan.simd.lanes if direct.variant.sums_lanes else 1)
    spread_prefetches(&worker.block_prefetch,
                      terms * worker.rows * ceil_div(box.count[CHANNEL], direct.outs_per_vector))


cdef void list_pixel_table(Worker* worker, const Gemm* gemm, const int64_t* count) noexcept nogil:
    cdef Strided windows = output_array(&worker.plan.pack)
    if needs_pixel_tables(worker, count):
        list_pixel_terms(<Term*>gemm.terms, &windows, &direct_of(worker.plan).dy_pack.layout, count)


cdef void sum_pixels(Worker* worker, const Gemm* whole, const Box* box) noexcept nogil:
    # A run of pixels at a time. Each panel of its dy stays in L1, while all rows go by.
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t outs = box.count[CHANNEL]
    cdef int64_t pixels = pixels_of(box.count)
    cdef int64_t run_pixels = balanced_size(pixels, max_run_pixels(plan), 1)
    cdef int64_t run, panel, first_out
    cdef Gemm gemm
    list_pixel_table(worker, whole, box.count)
    for run in range(ceil_div(pixels, run_pixels)):
        gemm = whole[0]
        gemm.terms, gemm.count = whole.terms + run * run_pixels, min(run_pixels, pixels - run * run_pixels)
        gemm.mode = ADD if run else whole.mode
        if uses_integers(plan):
            multiply_as_integers(worker, &gemm, worker.rows, outs)
            continue
        if try_skipping(worker, &gemm, worker.rows, ceil_div(outs, direct.outs_per_vector)):
            continue
        for panel in range(ceil_div(outs, plan.panel)):
            first_out = panel * plan.panel
            gemm.b = whole.b + first_out * plan.sums.layout.step[OUT]
            gemm.c = whole.c + first_out * plan.sums.layout.step[OUT]
            multiply(worker, direct.gemm.microkernel, &gemm, worker.rows,
                     ceil_div(min(plan.panel, outs - first_out), direct.outs_per_vector))


cdef void sum_pixels_in_lanes(Worker* worker, const Gemm* whole, const Box* box) noexcept nogil:
    # A term is a line of adjacent pixels. A run is several short lines, or one piece of a long one.
    cdef int64_t lanes = worker.plan.simd.lanes, size = worker.plan.simd.real_bytes
    cdef int64_t width = box.count[WIDTH], lines = pixels_of(box.count) // box.count[WIDTH]
    cdef int64_t piece_pixels = balanced_size(width, INNER_RUN_BYTES // size, lanes)
    cdef int64_t run_lines = balanced_size(lines, INNER_RUN_BYTES // (size * round_up(piece_pixels, lanes)), 1)
    cdef int64_t run, piece, first
    cdef Box line_starts = box[0]
    cdef Gemm gemm = whole[0]
    line_starts.count[WIDTH] = 1
    list_pixel_table(worker, whole, line_starts.count)
    gemm.b_step = direct_of(worker.plan).dy_pack.layout.step[CHANNEL]
    for run in range(ceil_div(lines, run_lines)):
        gemm.terms, gemm.count = whole.terms + run * run_lines, min(run_lines, lines - run * run_lines)
        for piece in range(ceil_div(width, piece_pixels)):
            first = piece * piece_pixels
            gemm.a, gemm.b = whole.a + first * size, whole.b + first * size
            gemm.length = min(piece_pixels, width - first)
            multiply_inner(worker, &gemm, worker.rows, box.count[CHANNEL])
            gemm.mode = ADD


cdef void direct_dw_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef Box read = with_row_channels(plan, box, worker.first_row, worker.rows)
    cdef Gemm gemm = gemm_of(worker, &direct.gemm)
    gemm.a = open_pack(worker, &plan.pack, plan.source, &read, plan.pack_at, worker.packs)
    gemm.b = open_pack(worker, &direct.dy_pack, &plan.job.dy, box, direct.dy_pack_at, worker.packs + DY_STATES)
    gemm.c, gemm.mode = worker.local + plan.sums.at, WRITE if worker.is_first_block else ADD
    queue_prefetches(worker, box)
    if not has_pixel_tables(worker):  # this is the task's first block
        list_dw_rows(worker, <int64_t*>gemm.a_rows, <int64_t*>gemm.c_rows)
    (sum_pixels_in_lanes if direct.variant.sums_lanes else sum_pixels)(worker, &gemm, box)
