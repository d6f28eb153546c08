"""Depthwise convolution, and both of its gradients from one pass over dy.

    y[p][j] = sum over tap of w[j][tap] * x[p + tap]                        j: the channel multiplier
    dx[p]   = sum over j, tap of w[j][tap] * dy[p - tap][j]     dw[j][tap] += x[p] * dy[p - tap][j]

Under channel lanes a vector holds channels and the stencil slides along a row; weights and sums are
[j][tap][channel]. Under row lanes a vector holds part of a row and the stencil slides down the plane;
weights and sums are [channel][j][tap][lane].
"""

from libc.stdint cimport INT64_MAX, int64_t
from libc.string cimport memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.border_gradient cimport store_block
from convgrad._cpu.conv.depthwise.state cimport Depthwise, Reach, by_rows, depthwise_of
from convgrad._cpu.conv.epilogue cimport prefetch_output
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.kernels.simd cimport ADD, STREAM, WRITE, Mode, Run, Stencil
from convgrad._cpu.runtime.integers cimport ceil_div, gcd
from convgrad._cpu.runtime.team cimport raise_flag, read_flag
from convgrad._cpu.tensor.loops cimport Loops, add_loop, begin_loops
from convgrad._cpu.tensor.pack cimport (
    Phase, fill_pack, find_phase, first_source, leaves_gaps, phase_array, phase_count, prefetch_pack, tap_offset,
)
from convgrad._cpu.tensor.prefetch cimport clear_queue, current_prefetch, spread_prefetches
from convgrad._cpu.tensor.prologue cimport fetch_padded, prefetch_source
from convgrad._cpu.tensor.strided cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, HEIGHT, OUT, PACK, UNPACK, WIDTH, Strided, array_at, array_in, move, move_loops,
    offset_of, pixels_of, vector_bytes,
)


# The stencil's way over one phase of a block. The arrays point at the phase's first pixel; `x` or `out`
# may have no data.
cdef struct Course:
    Strided source, x, out
    Mode mode
    const int64_t* count
    const int64_t* taps
    Reach* reaches[3]
    int along  # the spatial axis that it slides on
    int64_t period  # between the taps of that axis that read neighbouring cells; 0 if none do
    Stencil stencil

cdef int has_read_ahead = False


cdef void pack_depthwise_filter(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Strided packed = array_in(&depthwise_of(plan).filter, worker.local + depthwise_of(plan).weights_at)
    cdef Strided w = plan.job.w
    cdef Loops loops
    cdef int axis
    if not plan.writes_image:
        return
    w.data += box.start[GROUP] * w.step[GROUP]
    begin_loops(&loops)
    for axis in range(2, -1, -1):
        add_loop(&loops, plan.job.geometry.axis[axis].kernel, w.step[DEPTH + axis], packed.step[DEPTH + axis])
    add_loop(&loops, plan.job.geometry.out_channels, w.step[OUT], packed.step[OUT])
    add_loop(&loops, box.count[GROUP], w.step[GROUP], packed.step[GROUP])
    if by_rows(plan):
        add_loop(&loops, plan.simd.lanes, 0, packed.itemsize)
    else:
        memset(packed.data, 0, plan.sums.size)
    move_loops(plan.simd, &loops, &w, &packed, PACK, WRITE)


cdef void list_reaches(Worker* worker, Course* course, const Box* box, const Phase* phase) noexcept nogil:
    # A pack has its padding, so there every tap reaches every output. Going backward the taps
    # are listed last to first, which is the order of their cells.
    cdef const Plan* plan = worker.plan
    cdef const Depthwise* depthwise = depthwise_of(plan)
    cdef Reach* reach = <Reach*>(worker.local + plan.at.taps)
    cdef int64_t index, tap, first, spacing
    cdef int axis
    course.source = array_in(&plan.pack.layout, worker.local + plan.at.pack)
    if depthwise.reads_in_place:
        course.source.data = plan.source.array.data + (
            box.start[BATCH] * course.source.step[BATCH] + box.start[GROUP] * course.source.step[GROUP])
    for axis in range(3):
        course.reaches[axis], spacing = reach, plan.pack.axis[axis].spacing
        for index in range(phase.taps[axis]):
            tap = phase.first_tap[axis] + plan.pack.axis[axis].tap_spacing * (
                phase.taps[axis] - 1 - index if plan.pack.backward else index)
            reach.weight = tap * depthwise.filter.step[DEPTH + axis]
            if depthwise.reads_in_place:
                first = first_source(&plan.pack, axis, box.start[DEPTH + axis], tap)
                reach.source, reach.first = first * course.source.step[DEPTH + axis], ceil_div(-first, spacing)
                reach.end = ceil_div(plan.pack.axis[axis].sources - first, spacing)
            else:
                reach.source = tap_offset(&plan.pack, axis, box.start[DEPTH + axis], tap)
                reach.first, reach.end = 0, INT64_MAX
            reach += 1
        if depthwise.reads_in_place:
            course.source.step[DEPTH + axis] *= spacing


cdef inline bint reaches(const Reach* reach, int64_t output) noexcept nogil:
    return reach.first <= output < reach.end


cdef int64_t join_taps(const Course* course, Run* runs, int64_t longest, int64_t position, int64_t* end) noexcept nogil:
    # The runs along the sliding axis at a position. Lowers `end` to where they change.
    cdef const Reach* taps = course.reaches[course.along]
    cdef int64_t total = course.taps[course.along]
    cdef int64_t period = max(course.period, 1)
    cdef int64_t count = 0
    cdef int64_t residue, tap, length
    for tap in range(total):
        if taps[tap].first > position or taps[tap].end > position:
            end[0] = min(end[0], taps[tap].first if taps[tap].first > position else taps[tap].end)
    for residue in range(min(period, total)):
        tap = residue
        while tap < total:
            length = 0
            while (tap + length * period < total and length < (longest if course.period else 1)
                   and reaches(&taps[tap + length * period], position)):
                length += 1
            if length == 4 or length == 6:
                length //= 2  # the leaf has runs of 1, 2, 3, 5 and 7
            if length:
                runs[count] = Run(taps[tap].source, taps[tap].weight, length)
                count += 1
            tap += max(length, 1) * period
    return count


cdef int64_t list_runs(Worker* worker, Course* course, int64_t deep, int64_t down, int64_t position) noexcept nogil:
    # Gives the stencil its runs at a position of a line, and returns the position where they change.
    cdef const Plan* plan = worker.plan
    cdef Run* joined = <Run*>(worker.local + plan.at.terms)
    cdef int64_t end = course.count[DEPTH + course.along]
    cdef int64_t count = join_taps(course, joined, plan.simd.stencil_run, position, &end)
    cdef Run* run = joined + count
    cdef int other = 3 - course.along
    cdef const Reach* plane
    cdef const Reach* line
    cdef int64_t first, second, index
    course.stencil.runs = run
    for index in range(count):
        for first in range(course.taps[0]):
            plane = &course.reaches[0][first]
            if not reaches(plane, deep):
                continue
            for second in range(course.taps[other]):
                line = &course.reaches[other][second]
                if reaches(line, down):
                    run[0] = Run(plane.source + line.source + joined[index].pack,
                                 plane.weight + line.weight + joined[index].weight, joined[index].length)
                    run += 1
    course.stencil.run_count = run - course.stencil.runs
    return end


cdef inline void slide(Worker* worker, Stencil* stencil, int64_t positions) noexcept nogil:
    cdef int64_t done
    while positions > 0:
        stencil.ahead = current_prefetch(&worker.block_prefetch)
        done = worker.plan.simd.stencil(stencil, positions)
        positions -= done
        stencil.pack += done * stencil.pack_step
        if stencil.x:
            stencil.x += done * stencil.x_step
        if stencil.out:
            stencil.out += done * stencil.out_step


cdef void slide_line(Worker* worker, const Course* course, const int64_t* start, int64_t positions) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Depthwise* depthwise = depthwise_of(plan)
    cdef int64_t lanes = plan.simd.lanes
    cdef int64_t multiple, weight
    cdef Stencil stencil
    for multiple in range(plan.job.geometry.out_channels):
        stencil = course.stencil
        weight = multiple * depthwise.filter.step[OUT] + start[GROUP] * depthwise.filter.step[GROUP]
        stencil.weights, stencil.sums = worker.local + depthwise.weights_at + weight, worker.local + plan.sums.at + weight
        stencil.pack = course.source.data + offset_of(&course.source, start)
        stencil.x = course.x.data + offset_of(&course.x, start) if course.x.data else NULL
        stencil.out = course.out.data + offset_of(&course.out, start) if course.out.data else NULL
        stencil.mode = ADD if plan.pack.backward and multiple else course.mode
        if plan.pack.backward:
            stencil.pack += multiple * course.source.step[CHANNEL]
        else:
            stencil.out += multiple * course.out.step[CHANNEL]
        if is_one_row(plan):
            stencil.lanes = lanes
            slide(worker, &stencil, course.count[WIDTH] // lanes)
            stencil.lanes = course.count[WIDTH] % lanes
        slide(worker, &stencil, positions)


cdef inline bint is_one_row(const Plan* plan) noexcept nogil:
    # The stencil's positions are then that row's vectors.
    return by_rows(plan) and plan.blocks.size[HEIGHT] == 1


cdef inline bint reads_ahead(const Worker* worker) noexcept nogil:
    return worker.block_prefetch.stack.rate > worker.plan.tuning.read_ahead_lines * 65536


cdef void set_course(Worker* worker, Course* course, const Box* box, const Phase* phase) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Stencil* stencil = &course.stencil
    course.count, course.taps, course.along = phase.box.count, phase.taps, 1 if by_rows(plan) else 2
    list_reaches(worker, course, box, phase)
    cdef int axis = DEPTH + course.along
    cdef const Axis* conv = &plan.pack.axis[course.along].conv
    cdef int64_t common = gcd(conv.stride, conv.dilation)
    course.period = 1 if plan.pack.backward else conv.stride // common
    stencil.tap_step = conv.stride // common * depthwise_of(plan).filter.step[axis] * (-1 if plan.pack.backward else 1)
    stencil.pack_step, stencil.x_step, stencil.out_step = (
        course.source.step[axis], course.x.step[axis], course.out.step[axis])
    stencil.weight_step = 0 if by_rows(plan) else vector_bytes(plan.simd)
    stencil.reads_ahead = reads_ahead(worker)
    if conv.dilation != common or plan.pack.axis[course.along].segments > course.period or is_one_row(plan):
        course.period = 0
    if is_one_row(plan):
        stencil.pack_step = stencil.x_step = stencil.out_step = vector_bytes(plan.simd)


cdef void follow_course(Worker* worker, Course* course) noexcept nogil:
    # Row lanes take a plane of one channel as a line; channel lanes a row of a band of channels.
    cdef const Plan* plan = worker.plan
    cdef const int64_t* count = course.count
    cdef int64_t band = 1 if by_rows(plan) else plan.panel
    cdef int64_t lines = 1 if by_rows(plan) else count[HEIGHT]  # in a plane
    cdef int along = DEPTH + course.along
    cdef int64_t end = list_runs(worker, course, 0, 0, 0)
    cdef int64_t image, group, deep, down
    cdef int64_t start[AXES]
    for image in range(count[BATCH]):
        for group in range(ceil_div(count[GROUP], band)):
            course.stencil.lanes = count[WIDTH] if by_rows(plan) else min(band, count[GROUP] - group * band)
            for deep in range(count[DEPTH]):
                for down in range(lines):
                    start[:] = [image, group * band, 0, deep, down, 0]
                    while start[along] < count[along]:
                        if depthwise_of(plan).reads_in_place:
                            end = list_runs(worker, course, deep, down, start[along])
                        slide_line(worker, course, start, end - start[along])
                        start[along] = end


cdef void look_ahead(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Box read = worker.next
    clear_queue(&worker.block_prefetch)
    if read.count[BATCH] == 0:
        return
    read.start[CHANNEL], read.count[CHANNEL] = 0, plan.ins
    prefetch_pack(&worker.block_prefetch, &plan.pack, plan.source, &read, box)
    if plan.for_dw:
        prefetch_source(&worker.block_prefetch, &plan.job.x, &worker.next)
    if plan.writes_image and plan.mode != STREAM:
        prefetch_output(&worker.block_prefetch, &plan.job.output, &worker.next)
    cdef int lane_axis = WIDTH if by_rows(plan) else GROUP
    spread_prefetches(&worker.block_prefetch, <double>pixels_of(box.count) * box.count[GROUP] * plan.job.geometry.out_channels
         / box.count[lane_axis] * ceil_div(box.count[lane_axis], plan.simd.lanes))
    if reads_ahead(worker) and not read_flag(&has_read_ahead):
        raise_flag(&has_read_ahead)


def did_read_ahead():
    """For tests: whether a block's work has been that light since the last time that this was asked."""
    global has_read_ahead
    answer, has_read_ahead = has_read_ahead, False
    return bool(answer)


cdef void run_phase(Worker* worker, const Box* box, const Phase* phase, const Strided* x,
                    const Strided* out) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Depthwise* depthwise = depthwise_of(plan)
    cdef Strided woven = phase_array(out, phase)
    cdef Strided gathered = array_in(&depthwise.phases, worker.local + depthwise.x_at)
    cdef Course course
    course.x, course.out, course.mode = phase_array(x, phase), woven, plan.mode if depthwise.writes_in_place else WRITE
    if depthwise.phase_bytes:
        # The phase's pixels are spaced along the lanes, so they are gathered first and spread after.
        if plan.for_dw:
            move(plan.simd, &course.x, &gathered, phase.box.count, PACK, WRITE)
        course.x, course.out = gathered, array_in(&depthwise.phases, worker.local + depthwise.phases_at)
    if not plan.for_dw:
        course.x.data = NULL
    if not plan.writes_image:
        course.out.data = NULL
    set_course(worker, &course, box, phase)
    follow_course(worker, &course)
    if depthwise.phase_bytes and plan.writes_image:
        move(plan.simd, &woven, &course.out, phase.box.count, UNPACK, WRITE)


cdef void depthwise_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Depthwise* depthwise = depthwise_of(plan)
    cdef Strided block = array_in(&plan.block, worker.local + plan.at.block)
    cdef Strided out = array_at(&plan.job.output.array, box.start) if depthwise.writes_in_place else block
    cdef Strided x = array_at(&plan.job.x.array, box.start) if plan.for_dw else block
    cdef Strided x_copy = array_in(&plan.block, worker.local + depthwise.x_at)
    cdef Box read = box[0]
    cdef Phase phase
    cdef int64_t index
    read.start[CHANNEL], read.count[CHANNEL] = 0, plan.ins
    if not depthwise.reads_in_place:
        fill_pack(plan.simd, &plan.pack, plan.source, &read, worker.local + plan.at.pack, worker.packs)
    look_ahead(worker, box)
    if plan.for_dw and worker.sums_are_empty:
        memset(worker.local + plan.sums.at, 0, plan.sums.size)
    if plan.for_dw and plan.job.x.border:
        x = block  # which is free, as dx has a pass of its own
        fetch_padded(plan.simd, &plan.job.x, box, [1, 1, 1], &x)
    elif plan.for_dw and not depthwise.reads_x_in_place and not depthwise.phase_bytes:
        move(plan.simd, &x, &x_copy, box.count, PACK, WRITE)
        x = x_copy
    if plan.writes_image and leaves_gaps(&plan.pack):
        memset(block.data, 0, plan.block_bytes)
    for index in range(phase_count(&plan.pack)):
        if find_phase(&plan.pack, box, index, &phase):
            run_phase(worker, box, &phase, &x, &out)
    if plan.writes_image and not depthwise.writes_in_place:
        store_block(worker, box, &block)
