"""dx as one GEMM into columns, whose windows are then added to the block, as col2vol does.

    columns[pixel][k] = sum over out of dy[pixel][out] * w[out][k]        MR pixels by NR pairs of a channel and a tap

A block takes the pixels of dy whose windows reach it, tile by tile in their order. Near the block's ends a tile leaves
out the first or last taps, which fall outside.
"""

from libc.string cimport memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.factors cimport GemmSize
from convgrad._cpu.conv.gemm cimport add_row_tables, gemm_of, list_pixels
from convgrad._cpu.conv.im2col.filter cimport filter_of, place_filter
from convgrad._cpu.conv.im2col.state cimport (
    GRADIENT_ROW_BYTES, RUN_CHANNELS, Im2col, column_channels, columns_of, im2col_of, multiply_columns, place_columns,
)
from convgrad._cpu.conv.im2col.windows cimport add_windows, first_tap_from
from convgrad._cpu.conv.plan cimport begin_blocks, block_extent
from convgrad._cpu.conv.skipping cimport plan_skipping
from convgrad._cpu.conv.store cimport store_block
from convgrad._cpu.conv.tasks cimport parallelize_image
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Gemm, Move, Term
from convgrad._cpu.runtime.integers cimport add_buffer, balanced_size, ceil_div, padded_pitch
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.prefetch cimport clear_queue, spread_prefetches
from convgrad._cpu.tensor.prologue cimport fetch, prefetch_source
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, OUT, PLANAR, WIDTH, Strided, array_in, is_planar,
    lay_out, pixels_of, real_array, real_kind,
)

cdef enum:
    TILE_PIXELS = 96  # which keeps the columns, and the copies of dy and of the weights, in L2 together


cdef void plan_dx(Plan* plan, int64_t threads) noexcept nogil:
    cdef Im2col* state = im2col_of(plan)
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t run_channels = min(plan.ins, <int64_t>RUN_CHANNELS)
    cdef int64_t extent[AXES]
    plan.chunk_outs = column_channels(plan)
    begin_blocks(plan, True, [1, 1, 1])
    plan.footprint.per_output = plan.chunk_outs * size
    fit_blocks(&plan.blocks, &plan.footprint, plan.tuning.direct_block_l2 * cache_size(2))
    parallelize_image(plan, threads, 1, 1)
    plan.panel = state.gemm.pack_ins = plan.chunk_outs

    block_extent(plan, plan.chunk_outs, extent)
    plan.block_bytes = lay_out(&plan.block, PLANAR, extent, plan.simd.lanes)
    plan.block_at = add_buffer(&plan.local_bytes, plan.block_bytes)
    place_columns(plan, TILE_PIXELS)
    place_filter(plan)
    # In either order; lay_out may pad both the pixels and the channels.
    state.dy_at = add_buffer(&plan.local_bytes,
                             padded_pitch(TILE_PIXELS * size) * padded_pitch(run_channels * size) // size)
    state.weights_pitch = min(state.column_pitch, padded_pitch(GRADIENT_ROW_BYTES))
    state.weights_bytes = run_channels * state.weights_pitch
    state.weights_at = add_buffer(&plan.local_bytes, state.weights_bytes)
    add_row_tables(plan, &state.gemm, TILE_PIXELS)
    state.gemm.terms_at = add_buffer(&plan.local_bytes, run_channels * sizeof(Term))
    cdef int64_t piece_columns = min(plan.chunk_outs * plan.taps, GRADIENT_ROW_BYTES // size)
    plan_skipping(plan, plan.simd.broadcast, GemmSize(TILE_PIXELS, piece_columns, run_channels), 0)


cdef bint find_readers(const Plan* plan, const Box* box, Box* readers) noexcept nogil:
    # The pixels of dy whose windows span a cell of the box. Returns whether there are any.
    cdef const Axis* conv
    cdef int64_t start, end
    cdef int axis
    readers[0] = box[0]
    for axis in range(DEPTH, AXES):
        conv = &plan.job.geometry.axis[axis - DEPTH]
        start = ceil_div(box.start[axis] + conv.before - (conv.kernel - 1) * conv.dilation, conv.stride)
        end = ceil_div(box.start[axis] + box.count[axis] + conv.before, conv.stride)
        readers.start[axis] = max(start, 0)
        readers.count[axis] = min(end, conv.output) - readers.start[axis]
        if readers.count[axis] <= 0:
            return False
    return True


cdef inline int outer_pixel_axis(int axis) noexcept nogil:
    # After the outermost, -1.
    return -1 if axis == BATCH else BATCH if axis == DEPTH else axis - 1


cdef Box first_tile(const Box* readers) noexcept nogil:
    # It has an axis whole before it has more than one pixel of the next, so that the tiles keep the pixels' order.
    cdef Box tile = readers[0]
    cdef int64_t room = TILE_PIXELS
    cdef int axis = WIDTH
    while axis >= 0:
        tile.count[axis] = balanced_size(readers.count[axis], room, 1)
        room, axis = room // readers.count[axis], outer_pixel_axis(axis)
    return tile


cdef bint next_tile(const Box* readers, const Box* first, Box* tile) noexcept nogil:
    # Counts on like an odometer, and returns False after the last.
    cdef int64_t left
    cdef int axis = WIDTH
    while axis >= 0:
        tile.start[axis] += tile.count[axis]
        left = readers.start[axis] + readers.count[axis] - tile.start[axis]
        if left:
            tile.count[axis] = min(first.count[axis], left)
            return True
        tile.start[axis], tile.count[axis] = first.start[axis], first.count[axis]
        axis = outer_pixel_axis(axis)
    return False


cdef (int64_t, int64_t) needed_taps(const Plan* plan, const Box* box, const Box* tile) noexcept nogil:
    # A first tap and an end, counted over the whole kernel, between which lie all by which the tile reaches the box.
    cdef const Axis* conv
    cdef int64_t first = 0, last = 0
    cdef int64_t low, high
    cdef int axis
    for axis in range(DEPTH, AXES):
        conv = &plan.job.geometry.axis[axis - DEPTH]
        low = first_tap_from(conv, tile.start[axis] + tile.count[axis] - 1, box.start[axis])
        high = first_tap_from(conv, tile.start[axis], box.start[axis] + box.count[axis])
        if low >= high:
            return 0, 0
        first, last = first * conv.kernel + low, last * conv.kernel + high - 1
    return first, last + 1


cdef void multiply_span(Worker* worker, Gemm* gemm, int64_t pixels, Move* weights, int64_t first,
                        int64_t end) noexcept nogil:
    # Entries `first` to `end` of the columns. `weights` has the run's rows of the filter, from the chunk's first entry.
    # They are copied piece by piece, since a filter's rows often lie a power of 2 apart, and then crowd the cache.
    cdef const Plan* plan = worker.plan
    cdef int64_t size = plan.simd.real_bytes
    cdef Move piece = weights[0]
    while first < end:
        piece.tensor, piece.columns = weights.tensor + first * size, min(GRADIENT_ROW_BYTES // size, end - first)
        plan.simd.load[<int>real_kind(plan.simd)](&piece)
        gemm.b, gemm.c = piece.packed, columns_of(worker) + first * size
        multiply_columns(worker, gemm, pixels, ceil_div(piece.columns, plan.simd.lanes))
        first += piece.columns


cdef void add_run(Worker* worker, const Box* box, const Box* run, int64_t first_tap, int64_t end_tap) noexcept nogil:
    # Adds to the columns what some channels of dy give. `run` has those, and the tile's pixels.
    cdef const Plan* plan = worker.plan
    cdef const Im2col* state = im2col_of(plan)
    cdef int64_t lanes = plan.simd.lanes
    cdef Strided filter = filter_of(worker)
    cdef Strided dy = real_array(plan.simd, worker.local + state.dy_at)
    cdef Gemm gemm = gemm_of(worker, &state.gemm)
    cdef int64_t index
    lay_out(&dy, PLANAR if is_planar(&plan.source.array) else CHANNELS_ADJACENT, run.count, lanes)
    fetch(plan.simd, plan.source, run, &dy, worker.stages)
    cdef int64_t pixels = list_pixels(<int64_t*>gemm.a_rows, 1, &dy, run.count)
    for index in range(run.count[CHANNEL]):
        (<Term*>gemm.terms)[index] = Term(index * dy.step[CHANNEL], index * state.weights_pitch)
    gemm.a, gemm.count, gemm.mode = dy.data, run.count[CHANNEL], ADD if run.start[CHANNEL] else WRITE

    filter.data += (run.start[CHANNEL] * filter.step[OUT] + box.start[GROUP] * filter.step[GROUP]
                    + box.start[CHANNEL] * filter.step[CHANNEL])
    cdef Move weights = Move(
        packed=worker.local + state.weights_at, pitch=state.weights_pitch, tensor=filter.data,
        row_step=filter.step[OUT], column_step=filter.itemsize, rows=gemm.count, columns=0, itemsize=filter.itemsize,
        mode=WRITE, ahead=0)
    # The vectors that hold needed taps. Those of channels that touch make one span.
    cdef int64_t entries = box.count[CHANNEL] * plan.taps
    cdef int64_t first = 0, end = 0
    cdef int64_t start
    for index in range(box.count[CHANNEL]):
        start = (index * plan.taps + first_tap) // lanes * lanes
        if start > end:
            multiply_span(worker, &gemm, pixels, &weights, first, end)
            first = start
        end = min(ceil_div(index * plan.taps + end_tap, lanes) * lanes, entries)
    multiply_span(worker, &gemm, pixels, &weights, first, end)


cdef void add_tile(Worker* worker, const Box* box, const Box* tile, const Box* following,
                   const Strided* block) noexcept nogil:
    # `following` is the next tile, or NULL. Each run prefetches the next one's dy.
    cdef const Plan* plan = worker.plan
    cdef int64_t run_channels = balanced_size(plan.ins, RUN_CHANNELS, 1)
    cdef int64_t first_tap, end_tap
    cdef Box run = tile[0]
    cdef Box next_run, run_start
    first_tap, end_tap = needed_taps(plan, box, tile)
    if first_tap == end_tap:
        return
    run.start[CHANNEL], run.count[CHANNEL] = 0, run_channels
    while run.count[CHANNEL] > 0:
        next_run = run
        next_run.start[CHANNEL] += run_channels
        next_run.count[CHANNEL] = min(run_channels, plan.ins - next_run.start[CHANNEL])
        clear_queue(&worker.block_prefetch)
        if next_run.count[CHANNEL] > 0:
            prefetch_source(&worker.block_prefetch, plan.source, &next_run)
        elif following:
            run_start = following[0]
            run_start.start[CHANNEL], run_start.count[CHANNEL] = 0, run_channels
            prefetch_source(&worker.block_prefetch, plan.source, &run_start)
        spread_prefetches(&worker.block_prefetch, <double>pixels_of(run.count) * run.count[CHANNEL]
                          * ceil_div(box.count[CHANNEL] * (end_tap - first_tap), plan.simd.lanes))
        add_run(worker, box, &run, first_tap, end_tap)
        run = next_run
    add_windows(worker, tile, box, block)


cdef void dx_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Im2col* state = im2col_of(plan)
    cdef Strided block = array_in(&plan.block, worker.local + plan.block_at)
    cdef Box readers, first, tile, following
    cdef bint has_more = find_readers(plan, box, &readers)
    cdef int64_t index
    if worker.is_first_block:
        memset(worker.local + state.weights_at, 0, state.weights_bytes)  # the spare lanes are multiplied too
        for index in range(state.tile_pixels):
            (<int64_t*>(worker.local + state.gemm.c_rows_at))[index] = index * state.column_pitch
    memset(block.data, 0, plan.block_bytes)
    if has_more:
        following = first = first_tile(&readers)
    while has_more:
        tile = following
        has_more = next_tile(&readers, &first, &following)
        add_tile(worker, box, &tile, &following if has_more else NULL, &block)
        if has_more and not keep_going(worker.team, worker.thread):
            return
    store_block(worker, box, &block)
