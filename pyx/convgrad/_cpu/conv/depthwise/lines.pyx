"""Slides the stencil over the lines of one phase of a block.

The kernel takes its taps in runs. Within a run, each tap reads what the one before it will read at the next position,
so each vector is loaded once for the whole run. At stride 2, five taps make two runs:

    source       0  1  2  3  4  5  6
    position 0   a  b  c  d  e                 runs: a c e, and b d
    position 1         a  b  c  d  e

A source that is read in place has no padding, so near its edges the taps that would read outside are left out. A
plane then falls into rectangles whose pixels have the same taps. At the ends of the rows the stencil slides down:

    +---+-----------+---+
    | > | --------> | > |
    +---+-----------+---+
    | | | --------> | | |
    | v | --------> | v |
    +---+-----------+---+
"""

from libc.stdint cimport INT64_MAX
from libc.string cimport memcpy

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.depthwise.state cimport Depthwise, by_rows, depthwise_of, lanes_per_pixel, takes_wide_tiles
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport ADD, Run
from convgrad._cpu.runtime.checks cimport require
from convgrad._cpu.runtime.integers cimport ceil_div, gcd
from convgrad._cpu.tensor.pack cimport first_source, tap_offset
from convgrad._cpu.tensor.prefetch cimport current_prefetch
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, OUT, WIDTH, array_in, offset_of, vector_bytes,
)


cdef void list_tap_ranges(Worker* worker, PhaseWalk* walk, const Box* box, const Phase* phase) noexcept nogil:
    # A pack has its padding, so there every tap reaches every output. Going backward the taps
    # are listed last to first, which is the order of their cells.
    cdef const Plan* plan = worker.plan
    cdef const Depthwise* depthwise = depthwise_of(plan)
    cdef TapRange* tap_range = <TapRange*>(worker.local + depthwise.tap_ranges_at)
    cdef int64_t index, tap, first, spacing
    cdef int axis
    walk.source = array_in(&plan.pack.layout, worker.local + plan.pack_at)
    if depthwise.reads_in_place:
        walk.source.data = plan.source.array.data + (
            box.start[BATCH] * walk.source.step[BATCH] + box.start[GROUP] * walk.source.step[GROUP])
    for axis in range(3):
        walk.tap_ranges[axis], spacing = tap_range, plan.pack.axis[axis].spacing
        for index in range(phase.taps[axis]):
            tap = phase.first_tap[axis] + plan.pack.axis[axis].tap_spacing * (
                phase.taps[axis] - 1 - index if plan.pack.backward else index)
            tap_range.weight = tap * depthwise.filter.step[DEPTH + axis]
            if depthwise.reads_in_place:
                first = first_source(&plan.pack, axis, box.start[DEPTH + axis], tap)
                tap_range.source, tap_range.first = first * walk.source.step[DEPTH + axis], ceil_div(-first, spacing)
                tap_range.end = ceil_div(plan.pack.axis[axis].sources - first, spacing)
            else:
                tap_range.source = tap_offset(&plan.pack, axis, box.start[DEPTH + axis], tap)
                tap_range.first, tap_range.end = 0, INT64_MAX
            tap_range += 1
        if depthwise.reads_in_place:
            walk.source.step[DEPTH + axis] *= spacing


cdef inline bint covers(const TapRange* tap_range, int64_t output) noexcept nogil:
    return tap_range.first <= output < tap_range.end


cdef int64_t same_taps_until(const PhaseWalk* walk, int axis, int64_t output) noexcept nogil:
    # The next output along a spatial axis at which a tap enters or leaves the source.
    cdef const TapRange* taps = walk.tap_ranges[axis]
    cdef int64_t end = walk.count[DEPTH + axis]
    cdef int64_t tap
    for tap in range(walk.taps[axis]):
        if taps[tap].first > output or taps[tap].end > output:
            end = min(end, taps[tap].first if taps[tap].first > output else taps[tap].end)
    return end


cdef inline bint is_at_row_end(const PhaseWalk* walk, int64_t across) noexcept nogil:
    cdef const TapRange* taps = walk.tap_ranges[2]
    return not (covers(&taps[0], across) and covers(&taps[walk.taps[2] - 1], across))


cdef int64_t join_taps(const PhaseWalk* walk, Run* runs, int64_t longest, int64_t position) noexcept nogil:
    # Lists the runs of the sliding axis's taps at a position, and returns their number.
    cdef const TapRange* taps = walk.tap_ranges[walk.along]
    cdef int64_t total = walk.taps[walk.along]
    cdef int64_t period = max(walk.period, 1) if longest > 1 else 1
    cdef int64_t count = 0
    cdef int64_t residue, tap, length
    for residue in range(min(period, total)):
        tap = residue
        while tap < total:
            length = 0
            while tap + length * period < total and length < longest and covers(&taps[tap + length * period], position):
                length += 1
            if length == 4 or length == 6:
                length //= 2  # the kernel has runs of 1, 2, 3, 5 and 7
            if length:
                runs[count] = Run(taps[tap].source, taps[tap].weight, length)
                count += 1
            tap += max(length, 1) * period
    return count


cdef Run* repeat_runs(const PhaseWalk* walk, const int64_t* start, const Run* joined, int64_t count,
                      Run* run) noexcept nogil:
    # Lists these runs once for each tap of the other two axes that reads inside the source. Returns the list's end.
    cdef int other = 2 if walk.along == 1 else 1  # of height and width
    cdef const TapRange* plane
    cdef const TapRange* line
    cdef int64_t first, second, index
    for first in range(walk.taps[0]):
        plane = &walk.tap_ranges[0][first]
        for second in range(walk.taps[other] if covers(plane, start[DEPTH]) else 0):
            line = &walk.tap_ranges[other][second]
            for index in range(count if covers(line, start[DEPTH + other]) else 0):
                run[0] = Run(plane.source + line.source + joined[index].pack,
                             plane.weight + line.weight + joined[index].weight, joined[index].length)
                run += 1
    return run


cdef void list_runs(Worker* worker, PhaseWalk* walk, const int64_t* start) noexcept nogil:
    # Gives the stencil the runs of an output. The kernel wants those of one length together, and apart from that they
    # keep the order of the source. At the ends of the rows they are single taps, which can slide either way.
    cdef const Plan* plan = worker.plan
    cdef Run* joined = <Run*>(worker.local + depthwise_of(plan).runs_at)
    cdef int64_t longest = 1 if walk.period == 0 or is_at_row_end(walk, start[WIDTH]) else plan.simd.stencil_run
    cdef int64_t count = join_taps(walk, joined, longest, start[DEPTH + walk.along])
    cdef Run* run = joined + count
    cdef int64_t first = 0
    cdef int64_t end
    walk.stencil.runs = run
    for end in range(1, count + 1):
        if end == count or joined[end].length != joined[first].length:
            run, first = repeat_runs(walk, start, joined + first, end - first, run), end
    walk.stencil.run_count = run - walk.stencil.runs
    walk.stencil.takes_wide_tiles = not by_rows(plan) and takes_wide_tiles(
        plan, walk.stencil.lanes, joined[0].length if count else 1)


cdef inline void slide(Worker* worker, Stencil* stencil, int64_t positions) noexcept nogil:
    # The kernel takes as many positions at a time as its registers hold.
    cdef int64_t done
    while positions > 0:
        stencil.next_block = current_prefetch(&worker.block_prefetch)
        done = worker.plan.simd.stencil(stencil, positions)
        positions -= done
        stencil.pack += done * stencil.pack_step
        if stencil.x:
            stencil.x += done * stencil.x_step
        if stencil.out:
            stencil.out += done * stencil.out_step


cdef inline bint is_one_row(const Plan* plan) noexcept nogil:
    # The stencil's positions are then that row's vectors.
    return by_rows(plan) and plan.blocks.size[HEIGHT] == 1


cdef void slide_line(Worker* worker, const PhaseWalk* walk, const int64_t* start, int64_t positions) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Depthwise* depthwise = depthwise_of(plan)
    cdef int64_t lanes = plan.simd.lanes
    cdef int64_t out_channel, weight
    cdef Stencil stencil
    for out_channel in range(plan.job.geometry.out_channels):
        stencil = walk.stencil
        weight = out_channel * depthwise.filter.step[OUT] + start[GROUP] * depthwise.filter.step[GROUP]
        stencil.weights = worker.local + depthwise.weights_at + weight
        stencil.sums = worker.local + plan.sums.at + weight
        stencil.pack = walk.source.data + offset_of(&walk.source, start)
        stencil.x = walk.x.data + offset_of(&walk.x, start) if walk.x.data else NULL
        stencil.out = walk.out.data + offset_of(&walk.out, start) if walk.out.data else NULL
        stencil.mode = ADD if plan.pack.backward and out_channel else walk.mode
        if plan.pack.backward:
            stencil.pack += out_channel * walk.source.step[CHANNEL]
        else:
            stencil.out += out_channel * walk.out.step[CHANNEL]
        if is_one_row(plan):  # its whole vectors, and then the rest as one position
            stencil.lanes = lanes
            slide(worker, &stencil, walk.stencil.lanes // lanes)
            stencil.lanes = walk.stencil.lanes % lanes
        slide(worker, &stencil, positions)


cdef inline void slide_along(PhaseWalk* walk, int axis) noexcept nogil:
    walk.stencil.pack_step, walk.stencil.x_step, walk.stencil.out_step = (
        walk.source.step[axis], walk.x.step[axis], walk.out.step[axis])


cdef void begin_walk(Worker* worker, PhaseWalk* walk, const Box* box, const Phase* phase) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Stencil* stencil = &walk.stencil
    walk.count, walk.taps, walk.along = phase.box.count, phase.taps, 1 if by_rows(plan) else 2
    list_tap_ranges(worker, walk, box, phase)
    cdef int axis = DEPTH + walk.along
    cdef const Axis* conv = &plan.pack.axis[walk.along].conv
    cdef int64_t common = gcd(conv.stride, conv.dilation)
    walk.period = 1 if plan.pack.backward else conv.stride // common
    stencil.tap_step = conv.stride // common * depthwise_of(plan).filter.step[axis] * (-1 if plan.pack.backward else 1)
    slide_along(walk, axis)
    stencil.weight_step = 0 if by_rows(plan) else vector_bytes(plan.simd)
    stencil.reads_ahead, stencil.reads_in_place = reads_ahead(worker), depthwise_of(plan).reads_in_place
    # Taps share their loads only if the next one reads what this one will read at the next position.
    if conv.dilation != common or plan.pack.axis[walk.along].segments > walk.period or is_one_row(plan):
        walk.period = 0
    if is_one_row(plan):
        stencil.pack_step = stencil.x_step = stencil.out_step = vector_bytes(plan.simd)


cdef void walk_rectangle(Worker* worker, PhaseWalk* walk, const int64_t* corner, int64_t height,
                         int64_t width) noexcept nogil:
    cdef bint slides_down = height > width and is_at_row_end(walk, corner[WIDTH])
    cdef int64_t start[AXES]
    cdef int64_t _line
    memcpy(start, corner, sizeof(start))
    slide_along(walk, HEIGHT if slides_down else WIDTH)
    for _line in range(width if slides_down else height):
        slide_line(worker, walk, start, height if slides_down else width)
        start[WIDTH if slides_down else HEIGHT] += 1


cdef void walk_plane(Worker* worker, PhaseWalk* walk, int64_t* start) noexcept nogil:
    # Under channel lanes. A pack has its padding, and so is one rectangle.
    cdef int64_t bottom, right
    start[HEIGHT] = 0
    while start[HEIGHT] < walk.count[HEIGHT]:
        bottom, start[WIDTH] = same_taps_until(walk, 1, start[HEIGHT]), 0
        while start[WIDTH] < walk.count[WIDTH]:
            right = same_taps_until(walk, 2, start[WIDTH])
            if depthwise_of(worker.plan).reads_in_place:
                list_runs(worker, walk, start)
            walk_rectangle(worker, walk, start, bottom - start[HEIGHT], right - start[WIDTH])
            start[WIDTH] = right
        start[HEIGHT] = bottom


cdef void walk_lines(Worker* worker, PhaseWalk* walk) noexcept nogil:
    # With rows in the lanes a line is a plane, and else a row of a band of channels.
    cdef const Plan* plan = worker.plan
    cdef const int64_t* count = walk.count
    cdef int64_t band = lanes_per_pixel(plan) if by_rows(plan) else plan.panel
    cdef int64_t image, group, deep
    cdef int64_t start[AXES]
    walk.stencil.lanes = count[WIDTH] * band if by_rows(plan) else min(band, count[GROUP])
    if not depthwise_of(plan).reads_in_place:
        list_runs(worker, walk, [0, 0, 0, 0, 0, 0])
    for image in range(count[BATCH]):
        for group in range(ceil_div(count[GROUP], band)):
            for deep in range(count[DEPTH]):
                start[:] = [image, group * band, 0, deep, 0, 0]
                if by_rows(plan):
                    slide_line(worker, walk, start, count[HEIGHT])
                else:
                    walk.stencil.lanes = min(band, count[GROUP] - group * band)
                    walk_plane(worker, walk, start)


cdef void run_stencil(Worker* worker, PhaseWalk* walk, const Box* box, const Phase* phase) noexcept nogil:
    require(walk.x.data != NULL or walk.out.data != NULL)
    begin_walk(worker, walk, box, phase)
    walk_lines(worker, walk)
