"""y as inner products of the filter's rows with the columns of a block's pixels.

    block[out][pixel] = sum over k of w[out][k] * columns[pixel][k]        MR output channels by NR pixels

The columns hold a few input channels at a time. MR rows of the filter meet all of the block's pixels while they are in
L1, so the filter is read once for each block, from wherever it lies.
"""

from convgrad._cpu.conv.gemm cimport INNER_RUN_BYTES, add_row_tables, gemm_of, multiply_inner
from convgrad._cpu.conv.im2col.filter cimport filter_of, place_filter
from convgrad._cpu.conv.im2col.state cimport Im2col, column_channels, columns_of, im2col_of, place_columns
from convgrad._cpu.conv.im2col.windows cimport gather_windows, place_x
from convgrad._cpu.conv.in_place cimport can_read_in_place
from convgrad._cpu.conv.plan cimport begin_blocks, block_extent
from convgrad._cpu.conv.store cimport store_block
from convgrad._cpu.conv.tasks cimport parallelize_image
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Gemm, Term
from convgrad._cpu.runtime.integers cimport add_buffer, balanced_size, padded_pitch
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.pack cimport prefetch_pack
from convgrad._cpu.tensor.prefetch cimport clear_queue, spread_prefetches
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, GROUP, OUT, PLANAR, Strided, array_in, lay_out, pixels_of, volume_of,
)


cdef void plan_forward(Plan* plan, int64_t threads) noexcept nogil:
    cdef Im2col* state = im2col_of(plan)
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t extent[AXES]
    state.gemm.pack_ins = column_channels(plan)
    plan.chunk_outs = balanced_size(plan.outs, plan.tuning.pixel_chunk_channels, 1)
    begin_blocks(plan, False, [1, 1, 1])
    plan.footprint.per_source = 0 if can_read_in_place(plan, plan.source) else state.gemm.pack_ins * size
    plan.footprint.per_output = padded_pitch(state.gemm.pack_ins * plan.taps * size) + plan.chunk_outs * size
    fit_blocks(&plan.blocks, &plan.footprint, plan.tuning.direct_block_l2 * cache_size(2))
    parallelize_image(plan, threads, 1, 1)
    plan.panel = plan.chunk_outs

    block_extent(plan, plan.chunk_outs, extent)
    plan.block_bytes = lay_out(&plan.block, PLANAR, extent, plan.simd.lanes)
    plan.block_at = add_buffer(&plan.local_bytes, plan.block_bytes)
    place_x(plan)
    place_columns(plan, pixels_of(extent))
    place_filter(plan)
    add_row_tables(plan, &state.gemm, plan.chunk_outs)


cdef void queue_prefetches(Worker* worker, const Box* box, const Box* tile) noexcept nogil:
    # While a tile is multiplied, the next one's part of x is fetched.
    cdef const Plan* plan = worker.plan
    cdef int64_t next_in = tile.start[CHANNEL] + tile.count[CHANNEL]
    cdef Box following = box[0] if next_in < plan.ins else worker.next
    following.start[CHANNEL] = next_in % plan.ins
    following.count[CHANNEL] = min(im2col_of(plan).gemm.pack_ins, plan.ins - following.start[CHANNEL])
    clear_queue(&worker.block_prefetch)
    if following.count[BATCH]:
        prefetch_pack(&worker.block_prefetch, &plan.pack, plan.source, &following, tile)
    spread_prefetches(&worker.block_prefetch,
                      <double>volume_of(box.count) * tile.count[CHANNEL] * plan.taps / plan.simd.lanes)


cdef void forward_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Im2col* state = im2col_of(plan)
    cdef Strided filter = filter_of(worker)
    cdef Strided block = array_in(&plan.block, worker.local + plan.block_at)
    cdef Gemm gemm = gemm_of(worker, &state.gemm)
    cdef Term whole_run = Term(0, 0)
    cdef Box tile = box[0]
    cdef int64_t out, entries, run, done
    lay_out(&block, PLANAR, box.count, plan.simd.lanes)  # so that this box's pixels are adjacent
    for out in range(box.count[CHANNEL]):
        (<int64_t*>gemm.a_rows)[out], (<int64_t*>gemm.c_rows)[out] = out * filter.step[OUT], out * block.step[CHANNEL]
    gemm.terms, gemm.count, gemm.b_step, gemm.c = &whole_run, 1, state.column_pitch, block.data
    filter.data += box.start[CHANNEL] * filter.step[OUT] + box.start[GROUP] * filter.step[GROUP]

    tile.start[CHANNEL] = 0
    while tile.start[CHANNEL] < plan.ins:
        if tile.start[CHANNEL] and not keep_going(worker.team, worker.thread):
            return
        tile.count[CHANNEL] = min(state.gemm.pack_ins, plan.ins - tile.start[CHANNEL])
        gather_windows(worker, &tile)
        queue_prefetches(worker, box, &tile)
        entries, done = tile.count[CHANNEL] * plan.taps, 0
        run = balanced_size(entries, INNER_RUN_BYTES // filter.itemsize, plan.simd.lanes)
        while done < entries:
            gemm.a = filter.data + (tile.start[CHANNEL] * plan.taps + done) * filter.itemsize
            gemm.b, gemm.length = columns_of(worker) + done * filter.itemsize, min(run, entries - done)
            gemm.mode = ADD if tile.start[CHANNEL] or done else WRITE
            multiply_inner(worker, &gemm, box.count[CHANNEL], pixels_of(box.count))
            done += run
        tile.start[CHANNEL] += tile.count[CHANNEL]
    store_block(worker, box, &block)
