"""Depthwise convolution, and both of its gradients from one pass over dy.

    y[p][j] = sum over tap of w[j][tap] * x[p + tap]                        j: the channel multiplier
    dx[p]   = sum over j, tap of w[j][tap] * dy[p - tap][j]     dw[j][tap] += x[p] * dy[p - tap][j]

Under channel lanes a vector holds channels and the stencil slides along a row; weights and sums are
[j][tap][channel]. Under row lanes a vector holds part of a row and the stencil slides down the plane;
weights and sums are [channel][j][tap][lane].
"""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset

from convgrad._core.problem cimport Axis
from convgrad._cpu.field cimport (
    AXES, BATCH, CHANNEL, DEPTH, GROUP, GROUPS_ADJACENT, HEIGHT, OUT, PACK, PLANAR, UNPACK, WIDTH, Box, Field, Order,
    field_at, field_in, is_planar, lay_out, move, move_nest, pixels_of, real_kind, vector_bytes,
)
from convgrad._cpu.grid cimport block_bytes, fit_grid
from convgrad._cpu.integers cimport LINE, carve, ceil_div, clamp, even_size, gcd, odd_lines
from convgrad._cpu.leaves cimport ADD, STREAM, WRITE, Leaves, Mode, Run, Stencil, Term
from convgrad._cpu.lookahead cimport clear_lookahead, expect, note_work, pace
from convgrad._cpu.machine cimport cache_size, knob
from convgrad._cpu.nest cimport Nest, add_loop, begin_nest
from convgrad._cpu.plan cimport (
    DEPTHWISE_CHANNEL_LANES, DEPTHWISE_ROW_LANES, MOST_CUTS, Job, Plan, Worker, begin_grid, block_extent, cut_sum,
    share_filter, share_image,
)
from convgrad._cpu.product cimport list_taps
from convgrad._cpu.sink cimport deliver, is_plain
from convgrad._cpu.window cimport (
    Phase, expect_window, find_phase, lay_out_window, leaves_gaps, pack_window, phase_count, phase_field, shape_window,
)

cdef enum:
    MOST_WEIGHTS = 4096  # per input channel; larger filters are summed in runs by the dense tile
    LONGEST_STRIDE = 8
    LONGEST_SUM = 2048


cdef bint suits_depthwise(const Job* job) noexcept nogil:
    cdef const Axis* axes = job.geometry.axis
    cdef int64_t multiplier = job.geometry.out_channels
    cdef double weights = multiplier
    cdef int axis
    for axis in range(3):
        weights *= axes[axis].kernel
        if axes[axis].stride > LONGEST_STRIDE or axes[axis].input == 0:
            return False
    # A multiplier that fills two vectors by itself keeps the dense tile busy.
    return (job.geometry.in_channels == 1 and weights <= MOST_WEIGHTS
            and multiplier < (2 * job.leaves.lanes if job.geometry.groups > 1 else job.leaves.lanes // 2 + 1))


cdef inline bint by_rows(const Plan* plan) noexcept nogil:
    return plan.algorithm == DEPTHWISE_ROW_LANES


cdef bint is_in_lane_order(const Plan* plan, const Field* field) noexcept nogil:
    if field.kind != real_kind(plan.leaves):
        return False
    if by_rows(plan):
        return field.step[WIDTH] == field.itemsize and not (plan.window.backward and plan.window.axis[2].conv.stride > 1)
    return field.step[GROUP] == field.itemsize


cdef bint can_write_in_place(const Plan* plan) noexcept nogil:
    # A streamed result needs whole, aligned lines; other rows stream from the block.
    cdef const Field* result = &plan.job.sink.field
    cdef int lane_axis = WIDTH if by_rows(plan) else GROUP
    cdef int64_t lanes = plan.grid.extent[WIDTH] if by_rows(plan) else plan.chunk_groups
    cdef int axis
    if not (is_plain(&plan.job.sink) and is_in_lane_order(plan, result)) or plan.ins > 1 or leaves_gaps(&plan.window):
        return False
    if plan.job.sink.mode != STREAM:
        return True
    for axis in range(AXES):
        if axis != lane_axis and result.step[axis] % LINE:
            return False
    return (<uintptr_t>result.data % LINE == 0 and lanes * result.itemsize % LINE == 0 and knob(20, 1)
            and not (by_rows(plan) and plan.grid.parts[WIDTH] > 1))


cdef void lay_out_weights(Plan* plan) noexcept nogil:
    cdef Field* filter = &plan.filter
    cdef int64_t size = vector_bytes(plan.leaves) if by_rows(plan) else odd_lines(plan.chunk_groups * filter.itemsize)
    cdef int axis
    plan.sums.step[WIDTH] = size
    for axis in range(2, -1, -1):
        filter.step[DEPTH + axis] = size
        size *= plan.job.geometry.axis[axis].kernel
    plan.sums.step[OUT] = filter.step[OUT] = size
    size *= plan.job.geometry.out_channels
    plan.sums.step[GROUP] = filter.step[GROUP] = size if by_rows(plan) else filter.itemsize
    plan.sums_bytes = size * plan.chunk_groups if by_rows(plan) else size
    plan.at.weights = carve(&plan.own_bytes, plan.sums_bytes)
    plan.at.sums = carve(&plan.own_bytes, plan.sums_bytes if plan.for_filter else 0)


cdef void plan_depthwise(Plan* plan, int64_t threads) noexcept nogil:
    cdef const Leaves* leaves = plan.leaves
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int64_t groups = plan.job.geometry.groups
    cdef int64_t size = leaves.real_bytes
    cdef int64_t weights = plan.taps * plan.job.geometry.out_channels
    cdef int64_t quantum[3]
    cdef int64_t extent[AXES]
    cdef int axis
    cdef bint rows = is_planar(&plan.source.field) or 2 * groups < leaves.lanes
    if 2 * axes[2].output < leaves.lanes <= groups:
        rows = False
    plan.algorithm = DEPTHWISE_ROW_LANES if rows else DEPTHWISE_CHANNEL_LANES
    for axis in range(3):
        quantum[axis] = axes[axis].stride if plan.window.backward else 1
    begin_grid(plan, plan.window.backward, quantum)

    cdef double budget = cache_size(2) * (knob(21, 0.1) if rows else knob(22, 0.3))
    cdef int64_t group_unit = 1 if rows else LINE // size
    cdef double plane_bytes = <double>pixels_of(plan.grid.size) / plan.grid.size[BATCH] * size * (plan.ins + plan.outs)
    cdef int64_t most_groups = cache_size(2) // 8 // (weights * (vector_bytes(leaves) if rows else size))
    if rows:
        most_groups = min(most_groups, <int64_t>(budget / plane_bytes))
    plan.chunk_groups = even_size(groups, min(most_groups, <int64_t>knob(23, 256)), group_unit)
    plan.footprint.per_source = plan.chunk_groups * plan.ins * size
    plan.footprint.per_output = plan.chunk_groups * plan.outs * size
    if rows and plan.chunk_groups == 1:
        budget = max(budget, knob(24, 0.25) * cache_size(2))
    fit_grid(&plan.grid, &plan.footprint, max(budget, 8.0 * plan.taps * plan.footprint.per_source))
    if plan.for_filter:
        # One lane of a sum takes a term from each pixel, or from each vector of a row.
        while pixels_of(plan.grid.extent) > LONGEST_SUM * (leaves.lanes // 2 if rows else 1):
            fit_grid(&plan.grid, &plan.footprint, 0.75 * block_bytes(&plan.grid, &plan.footprint))
        cut_sum(plan, <double>pixels_of(plan.grid.size) / (4 * leaves.lanes if rows else 1), ceil_div(groups, group_unit))
        # Row lanes read across a plane's edge, so what checks_finite sees depends on the chunk.
        share_filter(plan, clamp(<int64_t>min(plan.cycles / 20000, 1e9), 1, MOST_CUTS) if rows else threads,
                     group_unit, plan.outs, plan.chunk_rows)
        plan.stretch = max(1, (leaves.lanes if rows else 1) * 512 // pixels_of(plan.grid.extent))
        plan.checks_finite = True
    else:
        share_image(plan, threads, group_unit, plan.outs)

    cdef Order order = PLANAR if rows else GROUPS_ADJACENT
    block_extent(plan, plan.ins, extent)
    shape_window(&plan.window, axes, plan.window.backward, True, extent)
    plan.at.window = carve(&plan.own_bytes, lay_out_window(&plan.window, &plan.block, order, extent, leaves.lanes) + LINE)
    extent[CHANNEL] = plan.outs
    plan.block_bytes = lay_out(&plan.block, order, extent, 1 if rows else leaves.lanes)
    plan.at.block = carve(&plan.own_bytes, plan.block_bytes)
    plan.reads_in_place = plan.for_filter and is_in_lane_order(plan, &plan.job.x.field)
    plan.writes_in_place = plan.writes_image and can_write_in_place(plan)
    plan.at.second_window = carve(&plan.own_bytes, plan.block_bytes if plan.for_filter else 0)
    if rows and plan.window.backward and axes[2].stride > 1:
        for axis in range(3):
            extent[DEPTH + axis] = ceil_div(extent[DEPTH + axis], axes[axis].stride)
        plan.phase_bytes = lay_out(&plan.phases, order, extent, 1)
        plan.at.phases = carve(&plan.own_bytes, plan.phase_bytes)
    lay_out_weights(plan)
    plan.at.taps = carve(&plan.own_bytes, plan.taps * sizeof(Term))
    plan.at.terms = carve(&plan.own_bytes, plan.taps * sizeof(Run))


cdef void pack_depthwise_filter(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Field packed = field_in(&plan.filter, worker.own + plan.at.weights)
    cdef Field w = plan.job.w
    cdef Nest nest
    cdef int axis
    w.data += box.start[GROUP] * w.step[GROUP]
    begin_nest(&nest)
    for axis in range(2, -1, -1):
        add_loop(&nest, plan.job.geometry.axis[axis].kernel, w.step[DEPTH + axis], packed.step[DEPTH + axis])
    add_loop(&nest, plan.job.geometry.out_channels, w.step[OUT], packed.step[OUT])
    add_loop(&nest, box.count[GROUP], w.step[GROUP], packed.step[GROUP])
    if by_rows(plan):
        add_loop(&nest, plan.leaves.lanes, 0, packed.itemsize)
    else:
        memset(packed.data, 0, plan.sums_bytes)
    move_nest(plan.leaves, &nest, &w, &packed, PACK, WRITE)


cdef void list_runs(Worker* worker, const Box* box, const Phase* phase, int slide, Stencil* stencil) noexcept nogil:
    # Joins into runs the taps that read neighbouring cells along the axis that the stencil slides on.
    # In the list of taps those lie `period` apart, in descending order of cell when going backward.
    cdef const Plan* plan = worker.plan
    cdef Term* taps = <Term*>(worker.own + plan.at.taps)
    cdef Run* runs = <Run*>(worker.own + plan.at.terms)
    cdef const Axis* conv = &plan.window.axis[slide].conv
    cdef int64_t count = list_taps(taps, &plan.window, box, phase, &plan.filter)
    cdef int64_t common = gcd(conv.stride, conv.dilation)
    cdef int64_t period = 1 if plan.window.backward else conv.stride // common
    cdef int64_t along = phase.taps[slide]
    cdef int64_t inner = phase.taps[2] if slide == 1 else 1
    cdef bint joins = (conv.dilation == common and stencil.window_step == plan.window.layout.step[DEPTH + slide]
                       and plan.window.axis[slide].segments <= period)
    cdef int64_t outer, residue, done, members, length, index, first
    stencil.runs, stencil.run_count = runs, 0
    stencil.tap_step = conv.stride // common * plan.filter.step[DEPTH + slide] * (-1 if plan.window.backward else 1)
    for outer in range(count // (along * inner)):
        for index in range(inner):
            for residue in range(min(period, along)):
                done, members = 0, ceil_div(along - residue, period)
                while done < members:
                    length = min(members - done, plan.leaves.stencil_run) if joins else 1
                    length = length // 2 if length == 4 or length == 6 else length
                    first = residue + (done + length - 1 if plan.window.backward else done) * period
                    first = (outer * along + first) * inner + index
                    runs[stencil.run_count] = Run(taps[first].a, taps[first].b, length)
                    stencil.run_count += 1
                    done += length


cdef inline void slide(Worker* worker, Stencil* stencil, int64_t positions) noexcept nogil:
    cdef int64_t done
    while positions > 0:
        done = worker.plan.leaves.stencil(stencil, positions)
        note_work(&worker.ahead, done * stencil.lanes)
        positions -= done
        stencil.window += done * stencil.window_step
        if stencil.x:
            stencil.x += done * stencil.x_step
        if stencil.out:
            stencil.out += done * stencil.out_step


cdef void sweep_phase(Worker* worker, const Box* box, const Phase* phase, const Field* x, const Field* out,
                      Mode mode) noexcept nogil:
    # `x` and `out` point at the phase's first pixel, or have no data.
    cdef const Plan* plan = worker.plan
    cdef const Field* cells = &plan.window.layout
    cdef const int64_t* count = phase.box.count
    cdef bint rows = by_rows(plan)
    cdef int64_t lanes = plan.leaves.lanes
    # With a single row, the stencil's positions are that row's vectors.
    cdef bint one_row = rows and plan.grid.size[HEIGHT] == 1
    cdef int along = HEIGHT if rows else WIDTH
    cdef int across = GROUP if rows else HEIGHT
    cdef Stencil first, stencil
    cdef int64_t image, line, deep, multiple, weight
    first.window_step, first.x_step, first.out_step = cells.step[along], x.step[along], out.step[along]
    first.lanes, first.weight_step = count[WIDTH] if rows else count[GROUP], 0 if rows else vector_bytes(plan.leaves)
    if one_row:
        first.window_step = first.x_step = first.out_step = vector_bytes(plan.leaves)
    list_runs(worker, box, phase, along - DEPTH, &first)
    for image in range(count[BATCH]):
        for deep in range(count[DEPTH]):
            for line in range(count[across]):
                for multiple in range(plan.job.geometry.out_channels):
                    stencil = first
                    weight = multiple * plan.filter.step[OUT] + (line * plan.filter.step[GROUP] if rows else 0)
                    stencil.weights = worker.own + plan.at.weights + weight
                    stencil.sums = worker.own + plan.at.sums + weight
                    stencil.window = line_at(cells, worker.own + plan.at.window, image, deep, across, line)
                    stencil.x = line_at(x, x.data, image, deep, across, line) if x.data else NULL
                    stencil.out = line_at(out, out.data, image, deep, across, line) if out.data else NULL
                    stencil.mode = ADD if plan.window.backward and multiple else mode
                    if plan.window.backward:
                        stencil.window += multiple * cells.step[CHANNEL]
                    else:
                        stencil.out += multiple * out.step[CHANNEL]
                    if one_row:
                        stencil.lanes = lanes
                        slide(worker, &stencil, count[WIDTH] // lanes)
                        stencil.lanes = count[WIDTH] % lanes
                    slide(worker, &stencil, count[along])


cdef inline char* line_at(const Field* field, char* data, int64_t image, int64_t deep, int axis,
                          int64_t line) noexcept nogil:
    return data + image * field.step[BATCH] + deep * field.step[DEPTH] + line * field.step[axis]


cdef void look_ahead(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef Box read = worker.next
    clear_lookahead(&worker.ahead)
    if read.count[BATCH] == 0 or not knob(13, 1):
        return
    read.start[CHANNEL], read.count[CHANNEL] = 0, plan.ins
    expect_window(&worker.ahead, &plan.window, plan.source, &read)
    if plan.for_filter and knob(25, 1):
        expect(&worker.ahead, &plan.job.x.field, &worker.next)
    if plan.writes_image and plan.job.sink.mode != STREAM and knob(14, 1):
        expect(&worker.ahead, &plan.job.sink.field, &worker.next)
    pace(&worker.ahead, <double>pixels_of(box.count) * box.count[GROUP] * plan.job.geometry.out_channels)


cdef void depthwise_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Leaves* leaves = plan.leaves
    cdef Field block = field_in(&plan.block, worker.own + plan.at.block)
    cdef Field out = field_at(&plan.job.sink.field, box.start) if plan.writes_in_place else block
    cdef Field x = field_at(&plan.job.x.field, box.start) if plan.for_filter else block
    cdef Field x_copy = field_in(&plan.block, worker.own + plan.at.second_window)
    cdef Field x_part, out_part, woven
    cdef Box read = box[0]
    cdef Phase phase
    cdef int64_t index
    read.start[CHANNEL], read.count[CHANNEL] = 0, plan.ins
    pack_window(leaves, &plan.window, plan.source, &read, worker.own + plan.at.window, worker.filled)
    look_ahead(worker, box)
    if plan.for_filter and worker.fresh:
        memset(worker.own + plan.at.sums, 0, plan.sums_bytes)
    if plan.for_filter and not plan.reads_in_place and not plan.phase_bytes:
        move(leaves, &x, &x_copy, box.count, PACK, WRITE)
        x = x_copy
    if plan.writes_image and leaves_gaps(&plan.window):
        memset(block.data, 0, plan.block_bytes)
    for index in range(phase_count(&plan.window)):
        if not find_phase(&plan.window, box, index, &phase):
            continue
        x_part, out_part = phase_field(&x, &phase), phase_field(&out, &phase)
        if plan.phase_bytes:
            # The phase's pixels are spaced along the lanes, so they are gathered first and spread after.
            woven, out_part = out_part, field_in(&plan.phases, worker.own + plan.at.phases)
            x_copy = field_in(&plan.phases, x_copy.data)
            if plan.for_filter:
                move(leaves, &x_part, &x_copy, phase.box.count, PACK, WRITE)
            x_part = x_copy
        if not plan.for_filter:
            x_part.data = NULL
        if not plan.writes_image:
            out_part.data = NULL
        sweep_phase(worker, box, &phase, &x_part, &out_part, plan.job.sink.mode if plan.writes_in_place else WRITE)
        if plan.phase_bytes and plan.writes_image:
            move(leaves, &woven, &out_part, phase.box.count, UNPACK, WRITE)
    if plan.writes_image and not plan.writes_in_place:
        deliver(leaves, &plan.job.sink, box, &block, worker.moments)
