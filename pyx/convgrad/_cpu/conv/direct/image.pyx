"""One block of y or dx as a plain sum of products.

    block[pixel][out] = sum over in, tap of pack[pixel + tap][in] * filter[in][tap][out]

dx is one such sum per phase of the stride, so nothing is scattered. Under channel lanes the tile's
rows are pixels and its vectors output channels. Under group lanes each entry is a vector of groups.
Pixel lanes are described in their own module.
"""

from libc.string cimport memset

from convgrad._cpu.conv.direct.pixel_lanes cimport list_pixel_rows, multiply_pixels, weave_phases
from convgrad._cpu.conv.epilogue cimport deliver
from convgrad._cpu.conv.gemm cimport (
    borrow_pack, list_pixels, list_taps, list_terms, multiply, needs_tables, output_array, pack_pairs, partner_of,
)
from convgrad._cpu.conv.plan cimport CHANNEL_LANES, FOLD_RUNS, PIXEL_LANES, RUN_TERMS
from convgrad._cpu.kernels.leaves cimport ADD, DOT, STREAM, WRITE, Term, Tile
from convgrad._cpu.runtime.integers cimport ceil_div, even_size
from convgrad._cpu.runtime.processor cimport cache_size
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.pack cimport Phase, expect_pack, fill_pack, find_phase, leaves_gaps, phase_array, phase_count
from convgrad._cpu.tensor.prefetch cimport clear_queue, expect, expect_only, pace
from convgrad._cpu.tensor.strided cimport (
    BATCH, CHANNEL, DEPTH, GROUP, OUT, PACK, WIDTH, Strided, array_at, array_in, move, pixels_of, set_real,
)


cdef inline int64_t summed_channels(const Plan* plan) noexcept nogil:
    return ceil_div(plan.ins, 2) if plan.product == DOT else plan.ins


cdef void pack_direct_filter(const Plan* plan, int64_t piece, char* shared, char* own) noexcept nogil:
    # A piece is one pack's worth of input channels of one panel.
    cdef int64_t depths = ceil_div(summed_channels(plan), plan.pack_ins)
    cdef int64_t panels = ceil_div(plan.outs, plan.panel)
    cdef int64_t panel = piece // depths
    cdef Box box, partner
    cdef int axis
    box.start[OUT], box.start[GROUP] = panel % panels * plan.panel, panel // panels * plan.chunk_groups
    box.start[CHANNEL] = piece % depths * plan.pack_ins
    box.count[OUT] = min(plan.panel, plan.outs - box.start[OUT])
    box.count[GROUP] = min(plan.chunk_groups, plan.job.geometry.groups - box.start[GROUP])
    box.count[CHANNEL] = min(plan.pack_ins, summed_channels(plan) - box.start[CHANNEL])
    for axis in range(3):
        box.start[DEPTH + axis], box.count[DEPTH + axis] = 0, plan.job.geometry.axis[axis].kernel
    cdef Strided packed = array_in(
        &plan.filter, shared + panel * plan.panel_bytes + box.start[CHANNEL] * plan.filter.step[CHANNEL])
    cdef Strided w = array_at(&plan.w, box.start)
    cdef int64_t rows = box.count[OUT] if plan.algorithm == PIXEL_LANES else 1
    cdef int64_t row_bytes = box.count[CHANNEL] * plan.filter.step[CHANNEL]
    cdef int64_t row
    if plan.algorithm != PIXEL_LANES and box.count[OUT] * box.count[GROUP] < plan.panel * plan.chunk_groups:
        memset(packed.data, 0, row_bytes)
    move(plan.leaves, &w, &packed, box.count, PACK, WRITE)
    if plan.product != DOT:
        return
    cdef Strided spare = array_in(&plan.filter, own + plan.at.filter)
    if plan.algorithm == PIXEL_LANES:
        spare.step[OUT] = row_bytes
    partner = partner_of(&box, CHANNEL, plan.ins)
    w = array_at(&plan.w, partner.start)
    memset(spare.data, 0, rows * row_bytes)
    move(plan.leaves, &w, &spare, partner.count, PACK, WRITE)
    for row in range(rows):
        plan.leaves.pair(packed.data + row * packed.step[OUT], packed.data + row * packed.step[OUT],
                         spare.data + row * row_bytes, row_bytes // sizeof(float))


cdef inline Box source_part(const Plan* plan, const Box* box, int64_t first) noexcept nogil:
    cdef Box read = box[0]
    read.start[CHANNEL], read.count[CHANNEL] = first, min(plan.pack_ins, summed_channels(plan) - first)
    return read


cdef const char* open_pack(Worker* worker, const Box* box, const Box* read) noexcept nogil:
    # Fills a pack, and queues the next one for prefetching while this one is multiplied.
    cdef const Plan* plan = worker.plan
    cdef const char* pack = worker.own + plan.at.pack
    cdef Box following, partner
    if plan.reads_in_place:
        pack = borrow_pack(&plan.pack, plan.source, read)
    elif plan.product == DOT:
        partner = partner_of(read, CHANNEL, plan.ins)
        pack_pairs(plan.leaves, &plan.pack, plan.source, read, &partner, worker.own + plan.at.pack,
                   worker.own + plan.at.second_pack, worker.filled)
    else:
        fill_pack(plan.leaves, &plan.pack, plan.source, read, worker.own + plan.at.pack, worker.filled)
    clear_queue(&worker.ahead)
    cdef bint is_last = read.start[CHANNEL] + plan.pack_ins >= summed_channels(plan)
    if not is_last or worker.next.count[BATCH]:
        following = source_part(plan, &worker.next, 0) if is_last else source_part(
            plan, box, read.start[CHANNEL] + plan.pack_ins)
        expect_pack(&worker.ahead, &plan.pack, plan.source, &following, read)
        if plan.product == DOT:
            partner = partner_of(&following, CHANNEL, plan.ins)
            expect_pack(&worker.ahead, &plan.pack, plan.source, &partner, read)
    if is_last and plan.mode != STREAM:
        expect(&worker.ahead, &plan.job.sink.array, box)
    cdef double work = <double>pixels_of(box.count) * box.count[GROUP] * box.count[CHANNEL] * read.count[CHANNEL]
    cdef int axis
    for axis in range(3):
        if plan.pack.backward:
            work /= plan.pack.axis[axis].conv.stride
    pace(&worker.ahead, work * plan.taps / plan.leaves.lanes)
    return pack


cdef inline const char* panel_at(const Worker* worker, const Box* box, const Box* read) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef int64_t panel = (box.start[GROUP] // plan.chunk_groups * ceil_div(plan.outs, plan.panel)
                          + box.start[CHANNEL] // plan.panel)
    return worker.shared + panel * plan.panel_bytes + read.start[CHANNEL] * plan.filter.step[CHANNEL]


cdef void list_channel_rows(Worker* worker, const Strided* result, const Phase* phase) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Strided cells = output_array(&plan.pack)
    if needs_tables(worker, phase.box.count):
        list_pixels(<int64_t*>(worker.own + plan.at.a_rows), 1, &cells, phase.box.count)
        list_pixels(<int64_t*>(worker.own + plan.at.c_rows), 1, result, phase.box.count)


cdef void multiply_channels(Worker* worker, Tile* tile, const Strided* result, const Phase* phase) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef int64_t per_vector = plan.leaves.lanes if plan.algorithm == CHANNEL_LANES else 1
    cdef int64_t rows = pixels_of(phase.box.count)
    cdef int64_t outs = phase.box.count[CHANNEL]
    cdef int64_t first = 0
    cdef int64_t vectors
    cdef Tile part = tile[0]
    while first < outs:
        part.c = result.data + first * result.step[CHANNEL]
        vectors = ceil_div(min(plan.panel, outs - first), per_vector)
        first += plan.panel
        if first < outs and plan.shared_bytes > cache_size(2) // 2 and not plan.pack.backward:
            expect_only(&worker.soon, part.b + plan.panel_bytes + part.terms[0].b,
                        part.count * plan.filter.step[WIDTH], rows * vectors * part.count)
        multiply(worker, &part, rows, vectors)
        part.b += plan.panel_bytes


cdef inline char* sums_of(const Worker* worker) noexcept nogil:
    return worker.own + (worker.plan.at.phases if worker.plan.algorithm == PIXEL_LANES else worker.plan.at.block)


cdef void fold_sums(Worker* worker) noexcept nogil:
    cdef const Plan* plan = worker.plan
    plan.leaves.fold(<double*>(worker.own + plan.at.totals), sums_of(worker), plan.sums_bytes // plan.block.itemsize)


cdef void add_phase(Worker* worker, const Box* box, const Box* read, const char* pack, int64_t index) noexcept nogil:
    # Adds one pack's terms to one phase of the block.
    cdef const Plan* plan = worker.plan
    cdef bint by_pixel = plan.algorithm == PIXEL_LANES
    cdef Term* taps = <Term*>(worker.own + plan.at.taps)
    cdef Term* terms = <Term*>(worker.own + plan.at.terms)
    cdef Phase phase
    cdef Strided result
    if not find_phase(&plan.pack, box, index, &phase):
        return
    if by_pixel and not plan.writes_in_place:
        result = array_in(&plan.phases, sums_of(worker) + index * plan.phase_bytes)
    else:
        result = (array_at(&plan.job.sink.array, box.start) if plan.writes_in_place
                  else array_in(&plan.block, sums_of(worker)))
        result = phase_array(&result, &phase)
    cdef int64_t tap_count = list_taps(taps, &plan.pack, box, &phase, &plan.filter)
    if by_pixel:
        tap_count = list_pixel_rows(worker, &result, &phase, taps, tap_count)
    else:
        list_channel_rows(worker, &result, &phase)
    cdef int64_t total = tap_count * read.count[CHANNEL]
    cdef int64_t longest = even_size(total, RUN_TERMS, 1)
    cdef int64_t first = 0
    cdef Tile tile
    tile.a, tile.b = pack, panel_at(worker, box, read)
    if by_pixel:
        tile.a, tile.b = tile.b, tile.a
    tile.a_rows, tile.c_rows = <int64_t*>(worker.own + plan.at.a_rows), <int64_t*>(worker.own + plan.at.c_rows)
    tile.terms = terms
    while first < total and (first == 0 or keep_going(worker.team, worker.thread)):
        tile.count = min(longest, total - first)
        tile.mode = ADD if first or read.start[CHANNEL] or plan.long_sums else WRITE
        if plan.writes_in_place:
            tile.mode = plan.mode
        list_terms(terms, first, tile.count, taps, tap_count,
                   Term(plan.pack.layout.step[CHANNEL], plan.filter.step[CHANNEL]), by_pixel)
        if by_pixel:
            multiply_pixels(worker, &tile, &result, &phase)
        else:
            multiply_channels(worker, &tile, &result, &phase)
        first += tile.count
        if plan.long_sums and first < total and first % (longest * FOLD_RUNS) == 0:
            fold_sums(worker)


cdef void direct_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Strided block = array_in(&plan.block, worker.own + plan.at.block)
    cdef double* totals = <double*>(worker.own + plan.at.totals)
    cdef int64_t first = 0
    cdef int64_t index
    cdef const char* pack
    cdef Box read
    if leaves_gaps(&plan.pack):
        memset(block.data, 0, plan.block_bytes)
    if plan.long_sums:
        memset(sums_of(worker), 0, plan.sums_bytes)
        memset(totals, 0, plan.sums_bytes // block.itemsize * sizeof(double))
    while first < summed_channels(plan):
        if first and not keep_going(worker.team, worker.thread):
            return
        read = source_part(plan, box, first)
        pack = open_pack(worker, box, &read)
        for index in range(phase_count(&plan.pack)):
            add_phase(worker, box, &read, pack, index)
        first += plan.pack_ins
        if plan.long_sums:
            fold_sums(worker)
    if plan.writes_in_place:
        return
    if plan.long_sums:
        for index in range(plan.sums_bytes // block.itemsize):
            set_real(plan.leaves, sums_of(worker), index, totals[index])
    if plan.algorithm == PIXEL_LANES:
        block = weave_phases(worker, box)
    deliver(plan.leaves, &plan.job.sink, box, &block, plan.mode, worker.moments)
