"""Makes dx in the pass that sums dw, so that dy comes from memory once and not twice.

Each block of dy is followed by the pixels of dx that its windows start from. The last block of an axis also takes those
that are left over. At stride 2:

    dy   | 0     1     2     | 3     4        |
    dx   | 0  1  2  3  4  5  | 6  7  8  9  10 |
"""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.chooser cimport choose
from convgrad._cpu.conv.job cimport FEWER_DIGITS
from convgrad._cpu.conv.plan cimport begin_plan
from convgrad._cpu.runtime.integers cimport add_buffer
from convgrad._cpu.tensor.strided cimport AXES, CHANNEL, DEPTH, volume_of

# Beyond these, a block of dx would be too large beside the block of dy that the scratch was sized for.
cdef enum:
    MAX_STRIDE = 2
    MAX_LEFT_OVER = 4  # pixels of an axis of x


cdef void try_to_fuse_dx(Plan* plan, Plan* dx_plan) noexcept nogil:
    cdef const Axis* conv
    cdef int64_t extent[AXES]
    cdef int64_t left_over
    cdef int axis
    extent = plan.blocks.extent
    for axis in range(3):
        conv = &plan.job.geometry.axis[axis]
        if conv.stride > MAX_STRIDE or conv.input == 0:
            return
        left_over = max(conv.input - conv.output * conv.stride, 0)
        if left_over > MAX_LEFT_OVER:
            return
        extent[DEPTH + axis] = min(conv.input, extent[DEPTH + axis] * conv.stride + left_over)
    begin_plan(dx_plan, plan.job, True, 0)
    dx_plan.writes_image = True
    choose(dx_plan, FEWER_DIGITS)  # as for a pass of its own, since whether dx is fused follows the threads
    if not dx_plan.algorithm.plan_fused_dx:
        return
    dx_plan.algorithm.plan_fused_dx(dx_plan, extent)
    plan.fused_dx, plan.writes_image = dx_plan, True
    dx_plan.shared_at = add_buffer(&plan.shared_bytes, dx_plan.shared_bytes)
    plan.fused_dx_at = add_buffer(&plan.local_bytes, dx_plan.local_bytes)


cdef Box across_stride(const Plan* plan, const Box* box, bint to_x) noexcept nogil:
    # The pixels of x that go with a block of dy, or the reverse, in all channels of its groups. Either way the results
    # of all blocks tile the other image.
    cdef Box other = box[0]
    cdef const Axis* conv
    cdef int64_t other_end, start, end
    cdef int axis
    for axis in range(DEPTH, AXES):
        conv = &plan.job.geometry.axis[axis - DEPTH]
        start, end = box.start[axis], box.start[axis] + box.count[axis]
        other_end = conv.input if to_x else conv.output
        other.start[axis] = min(start * conv.stride if to_x else start // conv.stride, other_end)
        if end < plan.blocks.size[axis]:
            other_end = min(end * conv.stride if to_x else end // conv.stride, other_end)
        other.count[axis] = other_end - other.start[axis]
    other.start[CHANNEL], other.count[CHANNEL] = 0, plan.ins
    return other


cdef void make_fused_dx(const Plan* plan, Worker* dx_worker, const Box* dy_box) noexcept nogil:
    cdef Box box = across_stride(plan, dy_box, True)
    if volume_of(box.count) > 0:
        plan.fused_dx.algorithm.image_block(dx_worker, &box)
