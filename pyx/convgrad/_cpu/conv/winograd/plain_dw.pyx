"""Adds a block that screening.pyx has turned down to dw, as an implicit GEMM over the packs that are already filled:

    untransformed sums[in][tap][out] += sum over pixel of x[pixel + tap][in] * dy[pixel][out]
"""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport BFLOAT16
from convgrad._cpu.conv.gemm cimport list_dw_rows, list_pixel_terms, multiply, output_array
from convgrad._cpu.conv.winograd.tiles cimport Tiling, tiling_of
from convgrad._cpu.conv.worker cimport untransformed_sums
from convgrad._cpu.kernels.simd cimport ADD, Gemm, Microkernel, Term
from convgrad._cpu.runtime.integers cimport add_buffer, balanced_size, ceil_div
from convgrad._cpu.runtime.processor cimport dot_microkernel
from convgrad._cpu.tensor.strided cimport CHANNEL, WIDTH, Strided, array_in, pixels_of


cdef void plan_plain_blocks(Plan* plan) noexcept nogil:
    # The table of rows has the offsets in the pack of x, and then those in the sums.
    cdef Tiling* tiling = tiling_of(plan)
    tiling.plain_rows_at = add_buffer(&plan.local_bytes, 2 * plan.chunk_rows * sizeof(int64_t))
    tiling.plain_terms_at = add_buffer(&plan.local_bytes, pixels_of(plan.blocks.extent) * sizeof(Term))


cdef void add_pixels(Worker* worker, const Microkernel* microkernel, const Strided* x, const Strided* dy,
                     const int64_t* count) noexcept nogil:
    # Adds `count` pixels, in runs that are short enough for a panel of dy to stay in L1.
    cdef const Plan* plan = worker.plan
    cdef const int64_t* rows = <int64_t*>(worker.local + tiling_of(plan).plain_rows_at)
    cdef Term* terms = <Term*>(worker.local + tiling_of(plan).plain_terms_at)
    cdef Gemm gemm = Gemm(x.data, rows, NULL, NULL, rows + plan.chunk_rows, NULL, 0, ADD, NULL, NULL, 0, 0, 0)
    cdef int64_t pixels = pixels_of(count)
    cdef int64_t run_pixels = balanced_size(max(pixels, 1), plan.tuning.direct_dw_run_pixels, 1)
    cdef int64_t run, panel, first_out
    list_pixel_terms(terms, x, dy, count)
    for run in range(ceil_div(pixels, run_pixels)):
        gemm.terms, gemm.count = terms + run * run_pixels, min(run_pixels, pixels - run * run_pixels)
        for panel in range(ceil_div(count[CHANNEL], plan.panel)):
            first_out = panel * plan.panel
            gemm.b, gemm.c = dy.data + first_out * dy.itemsize, untransformed_sums(worker) + first_out * dy.itemsize
            multiply(worker, microkernel, &gemm, worker.rows,
                     ceil_div(min(plan.panel, count[CHANNEL] - first_out), plan.simd.lanes))


cdef void add_in_pairs(Worker* worker, const Microkernel* dot, Strided x, Strided dy, const Box* box) noexcept nogil:
    # The bfloat16 microkernel takes two terms at once: each pixel with the next in its row. Pairing them overwrites the
    # packs, so the last pixel of a row of odd length goes first, through the usual microkernel.
    cdef const Plan* plan = worker.plan
    cdef int64_t last = box.count[WIDTH] - 1
    cdef Strided last_x = array_in(&x, x.data + last * x.step[WIDTH])
    cdef Strided last_dy = array_in(&dy, dy.data + last * dy.step[WIDTH])
    cdef Box part = box[0]
    part.count[WIDTH] = box.count[WIDTH] % 2
    add_pixels(worker, tiling_of(plan).gemm.microkernel, &last_x, &last_dy, part.count)
    dot.pair(x.data, x.data + x.step[WIDTH], (plan.pack.size - x.step[WIDTH]) // x.itemsize)
    dot.pair(dy.data, dy.data + dy.step[WIDTH], (tiling_of(plan).dy_pack.size - dy.step[WIDTH]) // dy.itemsize)
    worker.packs[0].known = worker.packs[1].known = False  # their padding no longer holds zeros
    x.step[WIDTH], dy.step[WIDTH], part.count[WIDTH] = 2 * x.step[WIDTH], 2 * dy.step[WIDTH], box.count[WIDTH] // 2
    add_pixels(worker, dot, &x, &dy, part.count)


cdef void add_plain_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Tiling* tiling = tiling_of(plan)
    cdef int64_t* rows = <int64_t*>(worker.local + tiling.plain_rows_at)
    cdef Strided x = output_array(&plan.pack)
    cdef Strided dy = array_in(&tiling.dy_pack.layout, worker.local + tiling.dy_pack_at)
    x.data = worker.local + plan.pack_at
    list_dw_rows(worker, rows, rows + plan.chunk_rows)
    # A dy that comes through a norm's gradient has more digits than bfloat16 holds.
    cdef bint packs_hold_bfloat16 = plan.job.kind == BFLOAT16 and not plan.job.dy.norm
    if packs_hold_bfloat16 and dot_microkernel() and box.count[WIDTH] > 1:
        add_in_pairs(worker, dot_microkernel(), x, dy, box)
    else:
        add_pixels(worker, tiling.gemm.microkernel, &x, &dy, box.count)
