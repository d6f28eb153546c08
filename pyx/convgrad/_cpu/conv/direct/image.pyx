"""One block of y or dx as a plain sum of products.

    block[pixel][out] = sum over in, tap of pack[pixel + tap][in] * filter[in][tap][out]

dx is one such sum per phase of the stride, so nothing is scattered. Under channel lanes the microkernel's
rows are pixels and its vectors output channels. Under group lanes each entry is a vector of groups.
Pixel lanes are described in their own module.
"""

from libc.string cimport memset

from convgrad._cpu.conv.border_gradient cimport store_block
from convgrad._cpu.conv.direct.pixel_lanes cimport list_pixel_rows, multiply_pixels, weave_phases
from convgrad._cpu.conv.direct.state cimport PIXEL_LANES, Direct, direct_of, outs_per_vector, summed_channels
from convgrad._cpu.conv.direct.strips cimport Strip, first_strip, next_strip
from convgrad._cpu.conv.epilogue cimport prefetch_output
from convgrad._cpu.conv.gemm cimport (
    gemm_of, list_pixels, list_taps, list_terms, multiply, needs_tables, output_array, pack_in_place, pack_pairs,
    partner_of,
)
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, RUNS_PER_FLUSH, takes_pairs
from convgrad._cpu.kernels.simd cimport ADD, STREAM, WRITE, Gemm, Term
from convgrad._cpu.runtime.integers cimport balanced_size, ceil_div
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.pack cimport (
    Phase, fill_pack, find_phase, leaves_gaps, output_step, phase_array, phase_count, prefetch_pack,
)
from convgrad._cpu.tensor.prefetch cimport clear_queue, prefetch_range, spread_prefetches
from convgrad._cpu.tensor.strided cimport (
    BATCH, CHANNEL, DEPTH, GROUP, OUT, PACK, WIDTH, Strided, array_at, array_in, move, pixels_of, set_real,
)


cdef void pack_direct_filter(const Plan* plan, int64_t task, char* shared, char* local) noexcept nogil:
    # A task is one pack's worth of input channels of one panel.
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t depths = ceil_div(summed_channels(plan), plan.pack_ins)
    cdef int64_t panels = ceil_div(plan.outs, plan.panel)
    cdef int64_t panel = task // depths
    cdef Box box, partner
    cdef int axis
    box.start[OUT], box.start[GROUP] = panel % panels * plan.panel, panel // panels * plan.chunk_groups
    box.start[CHANNEL] = task % depths * plan.pack_ins
    box.count[OUT] = min(plan.panel, plan.outs - box.start[OUT])
    box.count[GROUP] = min(plan.chunk_groups, plan.job.geometry.groups - box.start[GROUP])
    box.count[CHANNEL] = min(plan.pack_ins, summed_channels(plan) - box.start[CHANNEL])
    for axis in range(3):
        box.start[DEPTH + axis], box.count[DEPTH + axis] = 0, plan.job.geometry.axis[axis].kernel
    cdef Strided packed = array_in(
        &direct.filter, shared + panel * direct.panel_bytes + box.start[CHANNEL] * direct.filter.step[CHANNEL])
    cdef Strided w = array_at(&plan.w, box.start)
    cdef int64_t rows = box.count[OUT] if plan.variant == PIXEL_LANES else 1
    cdef int64_t row_bytes = box.count[CHANNEL] * direct.filter.step[CHANNEL]
    cdef int64_t row
    if plan.variant != PIXEL_LANES and box.count[OUT] * box.count[GROUP] < plan.panel * plan.chunk_groups:
        memset(packed.data, 0, row_bytes)
    move(plan.simd, &w, &packed, box.count, PACK, WRITE)
    if not takes_pairs(plan):
        return
    cdef Strided spare = array_in(&direct.filter, local + direct.spare_filter_at)
    if plan.variant == PIXEL_LANES:
        spare.step[OUT] = row_bytes
    partner = partner_of(&box, CHANNEL, plan.ins)
    w = array_at(&plan.w, partner.start)
    memset(spare.data, 0, rows * row_bytes)
    move(plan.simd, &w, &spare, partner.count, PACK, WRITE)
    for row in range(rows):
        plan.microkernel.pair(packed.data + row * packed.step[OUT], spare.data + row * row_bytes,
                              row_bytes // sizeof(float))


cdef inline Box source_part(const Plan* plan, const Box* box, int64_t first) noexcept nogil:
    cdef Box read = box[0]
    read.start[CHANNEL], read.count[CHANNEL] = first, min(plan.pack_ins, summed_channels(plan) - first)
    return read


cdef const char* open_pack(Worker* worker, const Box* box, const Box* read) noexcept nogil:
    # Fills a pack, and queues the next one for prefetching while this one is multiplied.
    cdef const Plan* plan = worker.plan
    cdef const char* pack = worker.local + plan.at.pack
    cdef Box following, partner
    if direct_of(plan).reads_in_place:
        pack = pack_in_place(&plan.pack, plan.source, read)
    elif takes_pairs(plan):
        partner = partner_of(read, CHANNEL, plan.ins)
        pack_pairs(plan, &plan.pack, plan.source, read, &partner, worker.local + plan.at.pack,
                   worker.local + direct_of(plan).second_pack_at, worker.packs)
    else:
        fill_pack(plan.simd, &plan.pack, plan.source, read, worker.local + plan.at.pack, worker.packs)
    clear_queue(&worker.block_prefetch)
    cdef bint is_last = read.start[CHANNEL] + plan.pack_ins >= summed_channels(plan)
    if not is_last or worker.next.count[BATCH]:
        following = source_part(plan, &worker.next, 0) if is_last else source_part(
            plan, box, read.start[CHANNEL] + plan.pack_ins)
        prefetch_pack(&worker.block_prefetch, &plan.pack, plan.source, &following, read)
        if takes_pairs(plan):
            partner = partner_of(&following, CHANNEL, plan.ins)
            prefetch_pack(&worker.block_prefetch, &plan.pack, plan.source, &partner, read)
    if is_last and plan.mode != STREAM:
        prefetch_output(&worker.block_prefetch, &plan.job.output, box)
    cdef double work = <double>pixels_of(box.count) * box.count[GROUP] * box.count[CHANNEL] * read.count[CHANNEL]
    cdef int axis
    for axis in range(3):
        if plan.pack.backward:
            work /= plan.pack.axis[axis].conv.stride
    spread_prefetches(&worker.block_prefetch, work * plan.taps / plan.simd.lanes)
    return pack


cdef inline const char* panel_at(const Worker* worker, const Box* box, const Box* read) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef int64_t panel = (box.start[GROUP] // plan.chunk_groups * ceil_div(plan.outs, plan.panel)
                          + box.start[CHANNEL] // plan.panel)
    cdef const Direct* direct = direct_of(plan)
    return worker.shared + panel * direct.panel_bytes + read.start[CHANNEL] * direct.filter.step[CHANNEL]


cdef void list_channel_rows(Worker* worker, const Strided* result, const Phase* phase) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Strided cells = output_array(&plan.pack)
    if needs_tables(worker, phase.box.count):
        list_pixels(<int64_t*>(worker.local + plan.at.a_rows), 1, &cells, phase.box.count)
        list_pixels(<int64_t*>(worker.local + plan.at.c_rows), 1, result, phase.box.count)


cdef void multiply_channels(Worker* worker, Gemm* gemm, const Strided* result, const Phase* phase) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef int64_t per_vector = outs_per_vector(plan)
    cdef int64_t rows = pixels_of(phase.box.count)
    cdef int64_t outs = phase.box.count[CHANNEL]
    cdef int64_t first = 0
    cdef int64_t vectors
    cdef Gemm part = gemm[0]
    while first < outs:
        part.c = result.data + first * result.step[CHANNEL]
        vectors = ceil_div(min(plan.panel, outs - first), per_vector)
        first += plan.panel
        if first < outs and plan.shared_bytes > plan.tuning.far_filter_l2 * cache_size(2) and not plan.pack.backward:
            prefetch_range(&worker.panel_prefetch, part.b + direct.panel_bytes + part.terms[0].b,
                        part.count * direct.filter.step[WIDTH], rows * vectors * part.count)
        multiply(worker, &part, rows, vectors)
        part.b += direct.panel_bytes


cdef void fold_sums(Worker* worker) noexcept nogil:
    cdef const Plan* plan = worker.plan
    plan.simd.flush_sums(<double*>(worker.local + plan.sums.totals_at), worker.local + plan.sums.at,
                     plan.sums.size // plan.block.itemsize)


cdef inline Strided phase_sums(const Worker* worker, const Box* box, const Phase* phase, int64_t index) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef Strided block = array_in(&plan.block, worker.local + plan.sums.at)
    if direct.writes_in_place:
        block = array_at(&plan.job.output.array, box.start)
    elif plan.variant == PIXEL_LANES:
        return array_in(&direct.phases, block.data + index * direct.phase_bytes)
    return phase_array(&block, phase)


cdef void add_strip(Worker* worker, const Box* box, const Box* read, const char* pack, const Strip* strip,
                    Strided result) noexcept nogil:
    # `pack` and `result` point at the phase's first output.
    cdef const Plan* plan = worker.plan
    cdef const Direct* direct = direct_of(plan)
    cdef bint by_pixel = plan.variant == PIXEL_LANES
    cdef Term* taps = <Term*>(worker.local + plan.at.taps)
    cdef const Phase* phase = &strip.part
    cdef int axis
    for axis in range(3):
        pack += strip.at[axis] * output_step(&plan.pack, axis)
        result.data += strip.at[axis] * result.step[DEPTH + axis]
    cdef int64_t tap_count = list_taps(taps, &plan.pack, box, phase, &direct.filter)
    if by_pixel:
        tap_count = list_pixel_rows(worker, &result, phase, taps, tap_count)
    else:
        list_channel_rows(worker, &result, phase)
    cdef int64_t total = tap_count * read.count[CHANNEL]
    cdef int64_t longest = balanced_size(total, MAX_RUN_TERMS, 1)
    cdef int64_t first = 0
    cdef Gemm gemm = gemm_of(worker)
    gemm.a, gemm.b = pack, panel_at(worker, box, read)
    if by_pixel:
        gemm.a, gemm.b = gemm.b, gemm.a
    while first < total and (first == 0 or keep_going(worker.team, worker.thread)):
        gemm.count = min(longest, total - first)
        gemm.mode = ADD if first or read.start[CHANNEL] or plan.sums.is_long else WRITE
        if direct.writes_in_place:
            gemm.mode = plan.mode
        list_terms(<Term*>gemm.terms, first, gemm.count, taps, tap_count,
                   Term(plan.pack.layout.step[CHANNEL], direct.filter.step[CHANNEL]), by_pixel)
        if by_pixel:
            multiply_pixels(worker, &gemm, &result, phase)
        else:
            multiply_channels(worker, &gemm, &result, phase)
        first += gemm.count
        if plan.sums.is_long and first < total and first % (longest * RUNS_PER_FLUSH) == 0:
            fold_sums(worker)


cdef void add_phase(Worker* worker, const Box* box, const Box* read, const char* pack, int64_t index) noexcept nogil:
    # Adds one pack's terms to one phase of the block.
    cdef Phase phase
    cdef Strip strip
    if not find_phase(&worker.plan.pack, box, index, &phase):
        return
    cdef Strided result = phase_sums(worker, box, &phase, index)
    first_strip(worker.plan, box, &phase, &strip)
    add_strip(worker, box, read, pack, &strip, result)
    while next_strip(worker.plan, box, &phase, &strip):
        add_strip(worker, box, read, pack, &strip, result)


cdef void direct_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Strided block = array_in(&plan.block, worker.local + plan.at.block)
    cdef double* totals = <double*>(worker.local + plan.sums.totals_at)
    cdef int64_t first = 0
    cdef int64_t index
    cdef const char* pack
    cdef Box read
    if leaves_gaps(&plan.pack):
        memset(block.data, 0, plan.block_bytes)
    if plan.sums.is_long:
        memset(worker.local + plan.sums.at, 0, plan.sums.size)
        memset(totals, 0, plan.sums.size // block.itemsize * sizeof(double))
    while first < summed_channels(plan):
        if first and not keep_going(worker.team, worker.thread):
            return
        read = source_part(plan, box, first)
        pack = open_pack(worker, box, &read)
        for index in range(phase_count(&plan.pack)):
            add_phase(worker, box, &read, pack, index)
        first += plan.pack_ins
        if plan.sums.is_long:
            fold_sums(worker)
    if direct_of(plan).writes_in_place:
        return
    if plan.sums.is_long:
        for index in range(plan.sums.size // block.itemsize):
            set_real(plan.simd, worker.local + plan.sums.at, index, totals[index])
    if plan.variant == PIXEL_LANES:
        block = weave_phases(worker, box)
    store_block(worker, box, &block)
