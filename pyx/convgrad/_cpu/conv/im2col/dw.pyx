"""dw as one GEMM of dy with the columns of a block's pixels.

    sums[out][k] += sum over pixel of dy[pixel][out] * columns[pixel][k]        MR output channels by NR rows of dw

The sums have dw's own order, so they are stored by a plain copy.
"""

from libc.string cimport memset

from convgrad._cpu.conv.factors cimport GemmSize
from convgrad._cpu.conv.gemm cimport add_row_tables, gemm_of, list_pixels
from convgrad._cpu.conv.im2col.state cimport (
    Im2col, column_channels, columns_of, im2col_of, multiply_columns, place_columns,
)
from convgrad._cpu.conv.im2col.windows cimport gather_windows, place_x
from convgrad._cpu.conv.in_place cimport can_read_in_place
from convgrad._cpu.conv.plan cimport RUNS_PER_FLUSH, Sums, begin_blocks, block_extent
from convgrad._cpu.conv.skipping cimport plan_skipping
from convgrad._cpu.conv.tasks cimport LARGE_TEAM, TERMS_PER_SPLIT, parallelize_dw, split_sum
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Gemm, Term
from convgrad._cpu.runtime.integers cimport add_buffer, balanced_size, ceil_div
from convgrad._cpu.tensor.blocking cimport fit_blocks
from convgrad._cpu.tensor.prefetch cimport clear_queue, spread_prefetches
from convgrad._cpu.tensor.prologue cimport fetch, prefetch_source
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, CHANNELS_ADJACENT, OUT, PLANAR, WIDTH, Strided, array_in, is_planar, lay_out, pixels_of,
)

cdef enum:
    OUT_UNIT = 6  # by which a chunk shrinks: the microkernel's usual height


cdef void plan_dw(Plan* plan, int64_t threads) noexcept nogil:
    cdef Im2col* state = im2col_of(plan)
    cdef Sums* sums = &plan.sums
    cdef int64_t size = plan.simd.real_bytes
    cdef int64_t extent[AXES]
    plan.chunk_rows = column_channels(plan) * plan.taps
    plan.chunk_outs = balanced_size(plan.outs, plan.tuning.direct_dw_chunk_channels, 1)
    begin_blocks(plan, False, [1, 1, 1])
    # A block is one run of pixels, so the footprint counts rows of the columns. A pack of x adds its share of those.
    plan.footprint.per_output = 1
    plan.footprint.per_source = 0 if can_read_in_place(plan, plan.source) else 1.0 / plan.taps
    fit_blocks(&plan.blocks, &plan.footprint, plan.tuning.direct_dw_run_pixels)
    split_sum(plan, <double>pixels_of(plan.blocks.size) / TERMS_PER_SPLIT, LARGE_TEAM,
              plan.job.geometry.groups * ceil_div(plan.outs, OUT_UNIT) * plan.ins)
    parallelize_dw(plan, threads, 1, OUT_UNIT, plan.taps)
    plan.panel, state.gemm.pack_ins = plan.chunk_outs, plan.chunk_rows // plan.taps

    block_extent(plan, plan.chunk_outs, extent)
    place_x(plan)
    place_columns(plan, pixels_of(extent))
    state.dy = plan.block
    state.dy_at = add_buffer(&plan.local_bytes, lay_out(
        &state.dy, PLANAR if is_planar(&plan.job.dy.array) else CHANNELS_ADJACENT, extent, plan.simd.lanes))
    sums.blocks_per_flush = RUNS_PER_FLUSH
    sums.layout.step[WIDTH], sums.layout.step[OUT] = size, state.column_pitch
    sums.size = state.column_pitch * plan.chunk_outs
    sums.at = add_buffer(&plan.local_bytes, sums.size)
    add_row_tables(plan, &state.gemm, plan.chunk_outs)
    state.gemm.terms_at = add_buffer(&plan.local_bytes, state.tile_pixels * sizeof(Term))
    plan_skipping(plan, plan.simd.broadcast, GemmSize(plan.chunk_outs, plan.chunk_rows, state.tile_pixels), 0)


cdef void dw_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Im2col* state = im2col_of(plan)
    cdef Strided dy = array_in(&state.dy, worker.local + state.dy_at)
    cdef Gemm gemm = gemm_of(worker, &state.gemm)
    cdef Term* terms = <Term*>gemm.terms
    cdef Box tile = box[0]
    cdef int64_t index
    if worker.is_first_block:
        memset(columns_of(worker), 0, state.tile_pixels * state.column_pitch)  # the spare lanes are multiplied too
        for index in range(box.count[CHANNEL]):
            (<int64_t*>gemm.a_rows)[index] = index * dy.step[CHANNEL]
            (<int64_t*>gemm.c_rows)[index] = index * state.column_pitch
        for index in range(state.tile_pixels):
            terms[index].b = index * state.column_pitch
    tile.start[CHANNEL], tile.count[CHANNEL] = worker.first_row // plan.taps, worker.rows // plan.taps
    gather_windows(worker, &tile)
    fetch(plan.simd, &plan.job.dy, box, &dy, worker.stages)
    gemm.count = list_pixels(&terms[0].a, sizeof(Term) // sizeof(int64_t), &dy, box.count)
    gemm.a, gemm.mode = dy.data, WRITE if worker.is_first_block else ADD

    cdef int64_t vectors = ceil_div(worker.rows, plan.simd.lanes)
    clear_queue(&worker.block_prefetch)
    if worker.next.count[BATCH]:
        prefetch_source(&worker.block_prefetch, &plan.job.dy, &worker.next)
    spread_prefetches(&worker.block_prefetch, <double>gemm.count * box.count[CHANNEL] * vectors)
    gemm.b, gemm.c = columns_of(worker), worker.local + plan.sums.at
    multiply_columns(worker, &gemm, box.count[CHANNEL], vectors)
