"""The adjoint of a border: dx[cell] = the sum of the padded image's gradient over the positions that repeat the cell.

The algorithms make blocks of the padded image. A block owns the cells inside it, and adds its own padding to them in
the cache. Where other blocks' padding repeats them, as under "wrap", it first visits those and makes that part again.
So each cell has one writer, and is rounded once.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._core.problem cimport Border
from convgrad._cpu.conv.epilogue cimport deliver
from convgrad._cpu.conv.plan cimport block_extent
from convgrad._cpu.conv.unread cimport clear_unread
from convgrad._cpu.kernels.simd cimport ADD
from convgrad._cpu.runtime.integers cimport add_buffer, round_up
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.blocking cimport place_part
from convgrad._cpu.tensor.border cimport CellRun, cell_run_at, inside_of, keep_within
from convgrad._cpu.tensor.border_sums cimport add_from_totals, add_to_totals, needs_totals, totals_like
from convgrad._cpu.tensor.strided cimport (
    AXES, CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, GROUPS_ADJACENT, PACK, PLANAR, WIDTH, array_in, is_planar, lay_out,
    move, pixels_of, real_array,
)


cdef void plan_folding(Plan* plan) noexcept nogil:
    # Makes room for what the visits bring.
    cdef int64_t extent[AXES]
    block_extent(plan, plan.chunk_outs, extent)
    plan.folded = real_array(plan.simd, NULL)
    plan.folded_bytes = lay_out(&plan.folded, PLANAR if is_planar(&plan.block) else (
        GROUPS_ADJACENT if plan.block.step[GROUP] < plan.block.step[CHANNEL] else CHANNELS_ADJACENT), extent, 1)
    plan.folds_in_totals = needs_totals(&plan.job.geometry, 1)
    if plan.folds_in_totals:
        plan.folded = totals_like(&plan.folded)
        plan.folded_bytes = plan.folded_bytes // plan.simd.real_bytes * plan.folded.itemsize
    plan.at.folded = add_buffer(&plan.local_bytes, plan.folded_bytes)


cdef bint narrow_visit(const Worker* worker, int axis, Box* visit) noexcept nogil:
    # Along one axis, keeps the quanta in which some position repeats an owned cell. Returns whether there are any.
    cdef const Box* owned = &worker.owned
    cdef int64_t alignment = worker.plan.blocks.alignment[axis]
    cdef int64_t at = visit.start[axis]
    cdef int64_t end = at + visit.count[axis]
    cdef int64_t low = end, high = at
    cdef int64_t first
    cdef CellRun stretch
    while at < end:
        stretch = cell_run_at(worker.plan.job.output.border, axis - DEPTH, at, 1, end - at)
        first, at = at, at + stretch.count
        first += keep_within(&stretch, owned.start[axis], owned.start[axis] + owned.count[axis])
        if stretch.count:
            low, high = min(low, first), first + stretch.count
    visit.start[axis] = low // alignment * alignment
    visit.count[axis] = min(round_up(high, alignment), end) - visit.start[axis]
    return low < high


cdef inline void begin_bringing(Worker* worker) noexcept nogil:
    if not worker.has_brought:
        memset(worker.local + worker.plan.at.folded, 0, worker.plan.folded_bytes)
    worker.has_brought = True


cdef void visit_part(Worker* worker, const Box* home, int axis, Box visit, bint is_home) noexcept nogil:
    is_home &= visit.start[axis] == home.start[axis]
    if not narrow_visit(worker, axis, &visit):
        return
    if axis < WIDTH:
        visit_along(worker, home, axis + 1, &visit, is_home)
    elif not is_home and keep_going(worker.team, worker.thread):
        begin_bringing(worker)
        worker.plan.algorithm.image_block(worker, &visit)


cdef void visit_along(Worker* worker, const Box* home, int axis, const Box* settled, bint is_home) noexcept nogil:
    # Only the parts at the two ends of an axis have padding.
    cdef const Border* border = worker.plan.job.output.border
    cdef int64_t first = border.before[axis - DEPTH]
    cdef int64_t last = first + border.size[axis - DEPTH] - 1
    cdef int64_t low = 0, high = worker.plan.blocks.parts[axis]
    cdef Box visit = settled[0]
    visit.start[axis], visit.count[axis] = home.start[axis], home.count[axis]
    visit_part(worker, home, axis, visit, is_home)
    while low < high:
        place_part(&worker.plan.blocks, axis, low, &visit)
        if visit.start[axis] < first:
            low += 1
        else:
            high -= 1
            place_part(&worker.plan.blocks, axis, high, &visit)
            if visit.start[axis] + visit.count[axis] <= last + 1:
                return
        if visit.start[axis] != home.start[axis]:
            visit_part(worker, home, axis, visit, is_home)


cdef void make_folded_block(Worker* worker, const Box* box) noexcept nogil:
    worker.owned = inside_of(worker.plan.job.output.border, box)
    if pixels_of(worker.owned.count) == 0:
        return
    worker.is_visiting, worker.has_brought = True, False
    if worker.plan.folds_in_totals and pixels_of(worker.owned.count) < pixels_of(box.count):
        begin_bringing(worker)  # for the block's own padding
    visit_along(worker, box, DEPTH, box, True)
    worker.is_visiting = False
    worker.plan.algorithm.image_block(worker, box)


cdef void add_along(const Worker* worker, int axis, const Box* box, Strided source, Strided target, int64_t* count,
                    bint is_target) noexcept nogil:
    # Adds a block to the owned cells, at whose corner `target` points. Its inside is left out if it `is_target`.
    cdef const Box* owned = &worker.owned
    cdef Strided part = source, cells = target
    cdef CellRun stretch
    cdef int64_t done = 0
    cdef int64_t first
    while done < box.count[axis]:
        stretch = cell_run_at(worker.plan.job.output.border, axis - DEPTH, box.start[axis] + done, 1,
                             box.count[axis] - done)
        first, done = done, done + stretch.count
        first += keep_within(&stretch, owned.start[axis], owned.start[axis] + owned.count[axis])
        if not stretch.count:
            continue
        count[axis], part.step[axis], cells.step[axis] = stretch.count, source.step[axis], target.step[axis]
        if stretch.step < 0:  # the leaves write forward
            first, stretch.first = first + stretch.count - 1, stretch.first - stretch.count + 1
            part.step[axis] *= -1
        cells.step[axis] *= stretch.step != 0
        part.data = source.data + first * source.step[axis]
        cells.data = target.data + (stretch.first - owned.start[axis]) * target.step[axis]
        if axis < WIDTH:
            add_along(worker, axis + 1, box, part, cells, count, is_target and stretch.is_inside)
        elif is_target and stretch.is_inside:
            continue
        elif worker.plan.folds_in_totals:
            add_to_totals(&part, &cells, count)
        else:
            move(worker.plan.simd, &part, &cells, count, PACK, ADD)


cdef void store_block(Worker* worker, const Box* box, const Strided* block) noexcept nogil:
    # Where an algorithm hands over its results: all pixels of its box, in some or all of its channels.
    cdef const Plan* plan = worker.plan
    cdef const Border* border = plan.job.output.border
    if plan.job.output.skipped_by:
        clear_unread(plan.simd, plan.job.output.skipped_by, box, block)
    if not border:
        deliver(plan.simd, &plan.job.output, box, block, plan.mode, worker.moments)
        return
    cdef Strided brought = array_in(&plan.folded, worker.local + plan.at.folded)
    cdef Strided inside = block[0]
    cdef Box cells = box[0]
    cdef int axis
    for axis in range(GROUP, DEPTH):
        brought.data += (box.start[axis] - worker.owned.start[axis]) * brought.step[axis]
    if worker.is_visiting:
        add_along(worker, DEPTH, box, block[0], brought, cells.count, False)
        return
    for axis in range(DEPTH, AXES):
        inside.data += (worker.owned.start[axis] + border.before[axis - DEPTH] - box.start[axis]) * inside.step[axis]
    add_along(worker, DEPTH, box, block[0], brought if plan.folds_in_totals else inside, cells.count, True)
    cells = inside_of(border, box)
    if worker.has_brought and plan.folds_in_totals:
        add_from_totals(plan.simd, &brought, &inside, cells.count)
    elif worker.has_brought:
        move(plan.simd, &brought, &inside, cells.count, PACK, ADD)
    deliver(plan.simd, &plan.job.output, &cells, &inside, plan.mode, worker.moments)
