"""Depthwise convolution, and both of its gradients from one pass over dy.

    y[p][j] = sum over tap of w[j][tap] * x[p + tap]                        j: the channel multiplier
    dx[p]   = sum over j, tap of w[j][tap] * dy[p - tap][j]     dw[j][tap] += x[p] * dy[p - tap][j]

Going backward, each vector of dy that the stencil loads serves both lines. This file gets a block's operands into the
order of the lanes, and lines.pyx slides the stencil over them.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from convgrad._cpu.conv.depthwise.lines cimport PhaseWalk, reads_ahead, run_stencil
from convgrad._cpu.conv.depthwise.state cimport Depthwise, by_rows, depthwise_of, lanes_per_pixel
from convgrad._cpu.conv.job cimport prefetch_output
from convgrad._cpu.conv.plan cimport Plan
from convgrad._cpu.conv.roofline cimport has_near_images
from convgrad._cpu.conv.store cimport finish_in_place, store_block
from convgrad._cpu.kernels.simd cimport WRITE
from convgrad._cpu.runtime.integers cimport ceil_div
from convgrad._cpu.runtime.team cimport raise_flag, read_flag
from convgrad._cpu.tensor.loops cimport Loops, add_loop, begin_loops
from convgrad._cpu.tensor.pack cimport (
    Phase, fill_pack, find_phase, leaves_gaps, phase_array, phase_count, prefetch_pack,
)
from convgrad._cpu.tensor.prefetch cimport clear_queue, spread_prefetches
from convgrad._cpu.tensor.prologue cimport fetch_padded, prefetch_source
from convgrad._cpu.tensor.strided cimport (
    BATCH, CHANNEL, DEPTH, GROUP, OUT, PACK, UNPACK, WIDTH, Strided, array_at, array_in, move, move_loops, pixels_of,
)


cdef int has_read_ahead = False  # for did_read_ahead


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
    if by_rows(plan):  # each pixel of a vector gets the weight
        add_loop(&loops, plan.simd.lanes // lanes_per_pixel(plan), 0, lanes_per_pixel(plan) * packed.itemsize)
    else:
        memset(packed.data, 0, plan.sums.size)
    move_loops(plan.simd, &loops, &w, &packed, PACK, WRITE)


cdef void queue_prefetches(Worker* worker, const Box* box) noexcept nogil:
    # All that the next block will touch, spread over this block's vectors of outputs.
    cdef const Plan* plan = worker.plan
    cdef Box read = worker.next
    clear_queue(&worker.block_prefetch)
    if read.count[BATCH] == 0 or has_near_images(plan):
        return
    read.start[CHANNEL], read.count[CHANNEL] = 0, plan.ins
    prefetch_pack(&worker.block_prefetch, &plan.pack, plan.source, &read, box)
    if plan.for_dw:
        prefetch_source(&worker.block_prefetch, &plan.job.x, &worker.next)
    if plan.writes_image:
        prefetch_output(&worker.block_prefetch, &plan.job.output, plan.mode, &worker.next)
    cdef int lane_axis = WIDTH if by_rows(plan) else GROUP
    cdef double outputs = <double>pixels_of(box.count) * box.count[GROUP] * plan.job.geometry.out_channels
    spread_prefetches(&worker.block_prefetch,
                      outputs / box.count[lane_axis] * ceil_div(box.count[lane_axis], plan.simd.lanes))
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
    cdef Strided phase_out = phase_array(out, phase)
    cdef Strided gathered = array_in(&depthwise.phase, worker.local + depthwise.x_at)
    cdef PhaseWalk walk
    walk.x, walk.out = phase_array(x, phase), phase_out
    walk.mode = plan.mode if depthwise.writes_in_place else WRITE
    if depthwise.phase_bytes:
        # The phase's pixels are spaced along the lanes, so they are gathered first and spread after.
        if plan.for_dw:
            move(plan.simd, &walk.x, &gathered, phase.box.count, PACK, WRITE)
        walk.x, walk.out = gathered, array_in(&depthwise.phase, worker.local + depthwise.phase_at)
    if not plan.for_dw:
        walk.x.data = NULL
    if not plan.writes_image:
        walk.out.data = NULL
    run_stencil(worker, &walk, box, phase)
    if depthwise.phase_bytes and plan.writes_image:
        move(plan.simd, &phase_out, &walk.out, phase.box.count, UNPACK, WRITE)


cdef void depthwise_block(Worker* worker, const Box* box) noexcept nogil:
    cdef const Plan* plan = worker.plan
    cdef const Depthwise* depthwise = depthwise_of(plan)
    cdef Strided block = array_in(&plan.block, worker.local + plan.block_at)
    cdef Strided out = array_at(&plan.job.output.array, box.start) if depthwise.writes_in_place else block
    cdef Strided x = array_at(&plan.job.x.array, box.start) if plan.for_dw else block
    cdef Strided x_copy = array_in(&plan.block, worker.local + depthwise.x_at)
    cdef Box read = box[0]
    cdef Phase phase
    cdef int64_t index
    read.start[CHANNEL], read.count[CHANNEL] = 0, plan.ins
    if not depthwise.reads_in_place:
        fill_pack(plan.simd, &plan.pack, plan.source, &read, worker.local + plan.pack_at, worker.packs)
    queue_prefetches(worker, box)
    if plan.for_dw and worker.is_first_block:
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
    if plan.writes_image and depthwise.writes_in_place:
        finish_in_place(worker, box)
    elif plan.writes_image:
        store_block(worker, box, &block)
