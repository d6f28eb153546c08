"""dx under a padding mode other than zeros: each pixel also gets the gradient of the padding that repeats it.

The algorithms make blocks of the padded image's gradient. A block owns the real pixels inside it, and adds its own
padding to them while it is in the cache. Where the padding of other blocks repeats them, it first visits those blocks:
it makes that part of them again, and gathers it in a buffer. So each pixel has one writer, and is rounded once.

    "reflect"    | c  b  a  b  c | d  e  f  e  d |     each block finds all that it needs in its own padding
    "wrap"       | e  f  a  b  c | d  e  f  a  b |     block 0 owns a b c, and visits the last two positions of block 1
                   ----  image ...........  ----
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._core.problem cimport Border
from convgrad._cpu.conv.plan cimport BorderBuffer, BorderProgress, block_extent
from convgrad._cpu.kernels.simd cimport ADD
from convgrad._cpu.runtime.integers cimport add_buffer, round_up
from convgrad._cpu.runtime.team cimport keep_going
from convgrad._cpu.tensor.blocking cimport place_part
from convgrad._cpu.tensor.border cimport CellRun, cell_run_at, inside_of, keep_within
from convgrad._cpu.tensor.border_sums cimport add_from_totals, add_to_totals, needs_totals, totals_like
from convgrad._cpu.tensor.strided cimport (
    AXES, CHANNEL, CHANNELS_ADJACENT, DEPTH, GROUP, GROUPS_ADJACENT, PACK, PLANAR, WIDTH, Order, array_in, is_planar,
    lay_out, move, pixels_of, real_array,
)


cdef void plan_border_gradient(Plan* plan) noexcept nogil:
    # Makes room for what the visits gather: a block, in the same order as the algorithm's.
    cdef BorderBuffer* buffer = &plan.border
    cdef int64_t extent[AXES]
    cdef Order order = PLANAR
    if not is_planar(&plan.block):
        order = GROUPS_ADJACENT if plan.block.step[GROUP] < plan.block.step[CHANNEL] else CHANNELS_ADJACENT
    block_extent(plan, plan.chunk_outs, extent)
    buffer.layout = real_array(plan.simd, NULL)
    buffer.size = lay_out(&buffer.layout, order, extent, 1)
    buffer.holds_totals = needs_totals(&plan.job.geometry, 1)
    if buffer.holds_totals:
        buffer.layout = totals_like(&buffer.layout)
        buffer.size = buffer.size // plan.simd.real_bytes * buffer.layout.itemsize
    buffer.at = add_buffer(&plan.local_bytes, buffer.size)


cdef bint narrow_visit(const Worker* worker, int axis, Box* visit) noexcept nogil:
    # Along one axis, narrows a visit to the positions that repeat an owned pixel, rounded out to the blocks' alignment.
    # Returns whether there are any.
    cdef const Box* owned = &worker.border.owned
    cdef int64_t alignment = worker.plan.blocks.alignment[axis]
    cdef int64_t position = visit.start[axis]
    cdef int64_t end = position + visit.count[axis]
    cdef int64_t low = end, high = position
    cdef int64_t first
    cdef CellRun run
    while position < end:
        run = cell_run_at(worker.plan.job.output.border, axis - DEPTH, position, 1, end - position)
        first, position = position, position + run.count
        first += keep_within(&run, owned.start[axis], owned.start[axis] + owned.count[axis])
        if run.count:
            low, high = min(low, first), first + run.count
    visit.start[axis] = low // alignment * alignment
    visit.count[axis] = min(round_up(high, alignment), end) - visit.start[axis]
    return low < high


cdef inline void begin_gathering(Worker* worker) noexcept nogil:
    if not worker.border.has_gathered:
        memset(worker.local + worker.plan.border.at, 0, worker.plan.border.size)
    worker.border.has_gathered = True


cdef void visit_range(Worker* worker, const Box* home, int axis, Box visit, bint is_home) noexcept nogil:
    # `visit` is settled up to and along this axis. `is_home` says that along the earlier axes it is the `home` block.
    is_home &= visit.start[axis] == home.start[axis]
    if not narrow_visit(worker, axis, &visit):
        return
    if axis < WIDTH:
        visit_along(worker, home, axis + 1, &visit, is_home)
    elif not is_home and keep_going(worker.team, worker.thread):
        begin_gathering(worker)
        worker.plan.algorithm.image_block(worker, &visit)


cdef void visit_along(Worker* worker, const Box* home, int axis, const Box* settled, bint is_home) noexcept nogil:
    # Tries the home block's range of this axis, and then those that have padding, from the two ends inward.
    cdef const Border* border = worker.plan.job.output.border
    cdef int64_t image_start = border.before[axis - DEPTH]
    cdef int64_t image_end = image_start + border.size[axis - DEPTH]
    cdef int64_t low = 0, high = worker.plan.blocks.parts[axis]
    cdef Box visit = settled[0]
    visit.start[axis], visit.count[axis] = home.start[axis], home.count[axis]
    visit_range(worker, home, axis, visit, is_home)
    while low < high:
        place_part(&worker.plan.blocks, axis, low, &visit)
        if visit.start[axis] < image_start:
            low += 1
        else:
            high -= 1
            place_part(&worker.plan.blocks, axis, high, &visit)
            if visit.start[axis] + visit.count[axis] <= image_end:
                return
        if visit.start[axis] != home.start[axis]:
            visit_range(worker, home, axis, visit, is_home)


cdef void make_block_with_border(Worker* worker, const Box* box) noexcept nogil:
    cdef BorderProgress* progress = &worker.border
    progress.owned = inside_of(worker.plan.job.output.border, box)
    if pixels_of(progress.owned.count) == 0:
        return  # a block of padding alone is only ever visited
    progress.is_visiting, progress.has_gathered = True, False
    if worker.plan.border.holds_totals and pixels_of(progress.owned.count) < pixels_of(box.count):
        begin_gathering(worker)  # for the block's own padding
    visit_along(worker, box, DEPTH, box, True)
    progress.is_visiting = False
    worker.plan.algorithm.image_block(worker, box)


cdef void add_along(const Worker* worker, int axis, const Box* box, Strided source, Strided target, int64_t* count,
                    bint skips_inside) noexcept nogil:
    # Adds each position of a block, `source`, to the owned pixel that it repeats. `target` points at the first of those
    # pixels. It goes run by run along this axis and, recursively, along the later ones; `count` is that of the runs.
    cdef const Box* owned = &worker.border.owned
    cdef const Border* border = worker.plan.job.output.border
    cdef Strided positions = source, pixels = target
    cdef CellRun run
    cdef int64_t done = 0
    cdef int64_t first
    while done < box.count[axis]:
        run = cell_run_at(border, axis - DEPTH, box.start[axis] + done, 1, box.count[axis] - done)
        first, done = done, done + run.count
        first += keep_within(&run, owned.start[axis], owned.start[axis] + owned.count[axis])
        if not run.count:
            continue
        count[axis], positions.step[axis], pixels.step[axis] = run.count, source.step[axis], target.step[axis]
        if run.step < 0:  # a mirrored run is read backward, since the kernels only write forward
            first, run.first = first + run.count - 1, run.first - run.count + 1
            positions.step[axis] *= -1
        elif run.step == 0:  # all repeat one pixel
            pixels.step[axis] = 0
        positions.data = source.data + first * source.step[axis]
        pixels.data = target.data + (run.first - owned.start[axis]) * target.step[axis]
        if axis < WIDTH:
            add_along(worker, axis + 1, box, positions, pixels, count, skips_inside and run.is_inside)
        elif skips_inside and run.is_inside:
            continue
        elif worker.plan.border.holds_totals:
            add_to_totals(&positions, &pixels, count)
        else:
            move(worker.plan.simd, &positions, &pixels, count, PACK, ADD)


cdef bint fold_padding(Worker* worker, Box* box, Strided* sums) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Border* border = plan.job.output.border
    cdef const Box* owned = &worker.border.owned
    cdef Strided gathered = array_in(&plan.border.layout, worker.local + plan.border.at)
    cdef Strided inside = sums[0]
    cdef Box runs = box[0]
    cdef int axis
    for axis in range(GROUP, CHANNEL + 1):  # the box may have only some of the block's channels
        gathered.data += (box.start[axis] - owned.start[axis]) * gathered.step[axis]
    if worker.border.is_visiting:
        add_along(worker, DEPTH, box, sums[0], gathered, runs.count, False)
        return False

    for axis in range(DEPTH, AXES):
        inside.data += (owned.start[axis] + border.before[axis - DEPTH] - box.start[axis]) * inside.step[axis]
    add_along(worker, DEPTH, box, sums[0], gathered if plan.border.holds_totals else inside, runs.count, True)
    box[0], sums[0] = inside_of(border, box), inside
    if worker.border.has_gathered and plan.border.holds_totals:
        add_from_totals(plan.simd, &gathered, sums, box.count)
    elif worker.border.has_gathered:
        move(plan.simd, &gathered, sums, box.count, PACK, ADD)
    return True
