"""Slides the stencil over the lines of one phase of a block.

The kernel takes its taps in runs. Within a run, each tap reads what the one before it will read at the next position,
so each vector is loaded once for the whole run. At stride 2, five taps make two runs:

    source       0  1  2  3  4  5  6
    position 0   a  b  c  d  e                 runs: a c e, and b d
    position 1         a  b  c  d  e

A source that is read in place has no padding, so near its edges the taps that would read outside are left out.
"""

from libc.stdint cimport INT64_MAX

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.depthwise.state cimport Depthwise, by_rows, depthwise_of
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


cdef int64_t join_taps(const PhaseWalk* walk, Run* runs, int64_t longest, int64_t position,
                       int64_t* end) noexcept nogil:
    # Lists the runs of the sliding axis's taps at a position, and returns their number. Lowers `end` to the position
    # where they change, because a tap enters or leaves the source.
    cdef const TapRange* taps = walk.tap_ranges[walk.along]
    cdef int64_t total = walk.taps[walk.along]
    cdef int64_t period = max(walk.period, 1)
    cdef int64_t count = 0
    cdef int64_t residue, tap, length
    for tap in range(total):
        if taps[tap].first > position or taps[tap].end > position:
            end[0] = min(end[0], taps[tap].first if taps[tap].first > position else taps[tap].end)
    for residue in range(min(period, total)):
        tap = residue
        while tap < total:
            length = 0
            while (tap + length * period < total and length < (longest if walk.period else 1)
                   and covers(&taps[tap + length * period], position)):
                length += 1
            if length == 4 or length == 6:
                length //= 2  # the kernel has runs of 1, 2, 3, 5 and 7
            if length:
                runs[count] = Run(taps[tap].source, taps[tap].weight, length)
                count += 1
            tap += max(length, 1) * period
    return count


cdef int64_t list_runs(Worker* worker, PhaseWalk* walk, int64_t deep, int64_t down, int64_t position) noexcept nogil:
    # Gives the stencil its runs at a position of a line: those of the sliding axis, once for each tap of the other two
    # axes that reads inside the source. Returns the position where they change.
    cdef const Plan* plan = worker.plan
    cdef Run* joined = <Run*>(worker.local + depthwise_of(plan).runs_at)
    cdef int64_t end = walk.count[DEPTH + walk.along]
    cdef int64_t count = join_taps(walk, joined, plan.simd.stencil_run, position, &end)
    cdef Run* run = joined + count
    cdef int other = 2 if walk.along == 1 else 1  # of height and width
    cdef const TapRange* plane
    cdef const TapRange* line
    cdef int64_t first, second, index
    walk.stencil.runs = run
    for index in range(count):
        for first in range(walk.taps[0]):
            plane = &walk.tap_ranges[0][first]
            if not covers(plane, deep):
                continue
            for second in range(walk.taps[other]):
                line = &walk.tap_ranges[other][second]
                if covers(line, down):
                    run[0] = Run(plane.source + line.source + joined[index].pack,
                                 plane.weight + line.weight + joined[index].weight, joined[index].length)
                    run += 1
    walk.stencil.run_count = run - walk.stencil.runs
    return end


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
            slide(worker, &stencil, walk.count[WIDTH] // lanes)
            stencil.lanes = walk.count[WIDTH] % lanes
        slide(worker, &stencil, positions)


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
    stencil.pack_step, stencil.x_step, stencil.out_step = (
        walk.source.step[axis], walk.x.step[axis], walk.out.step[axis])
    stencil.weight_step = 0 if by_rows(plan) else vector_bytes(plan.simd)
    stencil.reads_ahead, stencil.reads_in_place = reads_ahead(worker), depthwise_of(plan).reads_in_place
    # Taps share their loads only if the next one reads what this one will read at the next position.
    if conv.dilation != common or plan.pack.axis[walk.along].segments > walk.period or is_one_row(plan):
        walk.period = 0
    if is_one_row(plan):
        stencil.pack_step = stencil.x_step = stencil.out_step = vector_bytes(plan.simd)


cdef void walk_lines(Worker* worker, PhaseWalk* walk) noexcept nogil:
    # Row lanes take a plane of one channel as a line; channel lanes a row of a band of channels.
    cdef const Plan* plan = worker.plan
    cdef const int64_t* count = walk.count
    cdef int64_t band = 1 if by_rows(plan) else plan.panel
    cdef int64_t lines = 1 if by_rows(plan) else count[HEIGHT]  # in a plane
    cdef int along = DEPTH + walk.along
    cdef int64_t end = list_runs(worker, walk, 0, 0, 0)
    cdef int64_t image, group, deep, down
    cdef int64_t start[AXES]
    for image in range(count[BATCH]):
        for group in range(ceil_div(count[GROUP], band)):
            walk.stencil.lanes = count[WIDTH] if by_rows(plan) else min(band, count[GROUP] - group * band)
            for deep in range(count[DEPTH]):
                for down in range(lines):
                    start[:] = [image, group * band, 0, deep, down, 0]
                    while start[along] < count[along]:
                        if depthwise_of(plan).reads_in_place:
                            end = list_runs(worker, walk, deep, down, start[along])
                        slide_line(worker, walk, start, end - start[along])
                        start[along] = end


cdef void run_stencil(Worker* worker, PhaseWalk* walk, const Box* box, const Phase* phase) noexcept nogil:
    require(walk.x.data != NULL or walk.out.data != NULL)
    begin_walk(worker, walk, box, phase)
    walk_lines(worker, walk)
