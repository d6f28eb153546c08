"""Adds one block of pixels to a chunk of dw, as a plain sum of products.

    sums[in][tap][out] += sum over pixel of pack[pixel + tap][in] * dy[pixel][out]

It is the forward gemm with its two tables exchanged: the rows are taps and the terms are pixels.
"""

from libc.stdint cimport int64_t

from convgrad._cpu.conv.direct.state cimport Direct, direct_of, outs_per_vector
from convgrad._cpu.conv.gemm cimport (
    gemm_of, list_filter_rows, list_pixels, multiply, needs_tables, output_array, pack_in_place, pack_pairs, partner_of,
)
from convgrad._cpu.conv.plan cimport Plan, takes_pairs
from convgrad._cpu.kernels.simd cimport ADD, WRITE, Gemm, Term
from convgrad._cpu.runtime.integers cimport balanced_size, ceil_div
from convgrad._cpu.tensor.pack cimport Pack, PackState, fill_pack, prefetch_pack
from convgrad._cpu.tensor.prefetch cimport clear_queue, spread_prefetches
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport BATCH, CHANNEL, OUT, Strided, pixels_of


cdef inline Box source_part(const Plan* plan, const Box* box, int64_t first_row, int64_t rows) noexcept nogil:
    cdef Box read = box[0]
    read.start[CHANNEL] = first_row // plan.taps
    read.count[CHANNEL] = ceil_div(first_row + rows, plan.taps) - read.start[CHANNEL]
    return read


cdef const char* open_pack(Worker* worker, const Pack* pack, const Source* source, const Box* box, const Box* following,
                           int64_t place, int64_t spare, PackState* filled) noexcept nogil:
    # Fills a pack, and queues the next block's for prefetching.
    cdef const Plan* plan = worker.plan
    cdef Box partner
    if following.count[BATCH]:
        prefetch_pack(&worker.block_prefetch, pack, source, following, box)
        if takes_pairs(plan):
            partner = partner_of(following, BATCH, plan.job.geometry.batch)
            prefetch_pack(&worker.block_prefetch, pack, source, &partner, box)
    if pack.size == 0:
        return pack_in_place(pack, source, box)
    if takes_pairs(plan):
        partner = partner_of(box, BATCH, plan.job.geometry.batch)
        pack_pairs(plan, pack, source, box, &partner, worker.local + place, worker.local + spare, filled)
    else:
        fill_pack(plan.simd, pack, source, box, worker.local + place, filled)
    return worker.local + place


cdef void list_pixel_terms(Worker* worker, const int64_t* count) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Term* terms = <Term*>(worker.local + plan.at.terms)
    cdef Strided cells = output_array(&plan.pack)
    if worker.tabled[0] == 0:
        list_filter_rows(worker, <int64_t*>(worker.local + plan.at.a_rows), <int64_t*>(worker.local + plan.at.c_rows))
    if needs_tables(worker, count):
        list_pixels(&terms[0].a, 2, &cells, count)
        list_pixels(&terms[0].b, 2, &direct_of(plan).dy_pack.layout, count)


cdef void direct_dw_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t per_vector = outs_per_vector(plan)
    cdef int64_t outs = box.count[CHANNEL]
    cdef int64_t pixels = pixels_of(box.count)
    cdef int64_t longest = balanced_size(pixels, plan.tuning.direct_dw_run_pixels, 1)
    cdef int64_t first_pixel = 0
    cdef int64_t first_out
    cdef Box read = source_part(plan, box, worker.first_row, worker.rows)
    cdef Box following = worker.next
    cdef Gemm gemm = gemm_of(worker)
    if following.count[BATCH]:
        following = source_part(plan, &worker.next, worker.next_row, worker.next_rows)
    clear_queue(&worker.block_prefetch)
    gemm.a = open_pack(worker, &plan.pack, plan.source, &read, &following, plan.at.pack, direct.second_pack_at,
                       &worker.packs[0])
    cdef const char* dy = open_pack(worker, &direct.dy_pack, &plan.job.dy, box, &worker.next, direct.dy_pack_at,
                                    direct.second_dy_pack_at, &worker.packs[2])
    spread_prefetches(&worker.block_prefetch, <double>pixels * worker.rows * ceil_div(outs, per_vector))
    list_pixel_terms(worker, box.count)
    while first_pixel < pixels:
        gemm.terms, gemm.count = <Term*>(worker.local + plan.at.terms) + first_pixel, min(longest, pixels - first_pixel)
        gemm.mode = WRITE if worker.sums_are_empty and first_pixel == 0 else ADD
        first_out = 0
        while first_out < outs:
            gemm.b = dy + first_out * plan.sums.layout.step[OUT]
            gemm.c = worker.local + plan.sums.at + first_out * plan.sums.layout.step[OUT]
            multiply(worker, &gemm, worker.rows, ceil_div(min(plan.panel, outs - first_out), per_vector))
            first_out += plan.panel
        first_pixel += longest
