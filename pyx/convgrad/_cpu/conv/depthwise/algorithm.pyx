"""The depthwise stencil, for groups of one input channel: when it applies, and what goes in the lanes."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis, Geometry
from convgrad._cpu.conv.depthwise.block cimport depthwise_block, pack_depthwise_filter
from convgrad._cpu.conv.depthwise.planner cimport has_short_ends, plan_depthwise
from convgrad._cpu.conv.depthwise.state cimport CHANNEL_LANES, ROW_LANES, Depthwise, has_short_sums
from convgrad._cpu.conv.job cimport WHOLE_NUMBERS
from convgrad._cpu.conv.move_costs cimport Packing, Piece, element_cycles, pack_cycles, run_cycles
from convgrad._cpu.conv.plan cimport PLAIN_SUM, Algorithm, Estimate, Plan, output_pixels
from convgrad._cpu.conv.roofline cimport phase_length, pixel_tap_pairs, summed_pixels, weight_count
from convgrad._cpu.kernels.simd cimport STENCIL_POSITIONS
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning
from convgrad._cpu.tensor.strided cimport GROUPS_ADJACENT, PLANAR, Strided, is_planar

cdef enum:
    MAX_DW_WEIGHTS = 65536  # per input channel, as each has a vector of sums in every thread
    MAX_BACKWARD_STRIDE = 8  # since blocks of dx start on the stride
    MAX_FORWARD_STRIDE = 64
    USUAL_CHUNK_LINES = 2  # of the channels of a pixel, that a chunk is taken to have


cdef inline bint goes_backward(const Plan* plan) noexcept nogil:
    # Both gradients come from a pack of dy.
    return plan.for_dw or plan.pack.backward


cdef bint accepts(Plan* plan, int _variant) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef int64_t max_stride = MAX_BACKWARD_STRIDE if goes_backward(plan) else MAX_FORWARD_STRIDE
    cdef int axis
    for axis in range(3):
        if shape.axis[axis].stride > max_stride or shape.axis[axis].input == 0:
            return False
    return shape.in_channels == 1 and (
        <double>shape.out_channels * plan.taps <= MAX_DW_WEIGHTS if plan.for_dw else has_short_sums(plan))


cdef inline bint has_large_multiplier(const Plan* plan) noexcept nogil:
    # The stencil loads its source anew for each output channel of a group. That is a waste from two vectors of them on,
    # or from half a vector where there are no other groups to fill the lanes.
    cdef const Geometry* shape = &plan.job.geometry
    return shape.out_channels >= 2 * plan.simd.lanes if shape.groups > 1 else 2 * shape.out_channels > plan.simd.lanes


cdef inline double tiles_per_position(const Plan* plan, int64_t positions) noexcept nogil:
    # Along a line. Unless tiles that are one short even it out, its last positions need up to two more.
    cdef int64_t full = plan.simd.stencil_positions if plan.for_dw else STENCIL_POSITIONS
    cdef int64_t rest = positions % full
    cdef bint is_even = rest == 0 or positions >= (full - rest) * (full - 1)
    return (ceil_div(positions, full) + (0 if is_even else (rest - 1) % 3)) / <double>positions


cdef Estimate estimate_lanes(const Plan* plan, bint by_rows) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef const Tuning* tuning = plan.tuning
    cdef const Axis* across = &shape.axis[2]
    cdef bint backward = goes_backward(plan)
    cdef bint has_planar_source = is_planar(&plan.job.dy.array if backward else &plan.job.x.array)
    cdef const Strided* other = &plan.job.x.array if plan.for_dw else &plan.job.output.array
    cdef int64_t lanes = plan.simd.lanes
    cdef int64_t ins = shape.out_channels if backward else 1
    cdef int64_t outs = 1 if backward else shape.out_channels
    cdef int64_t height = phase_length(&shape.axis[1], backward)
    cdef int64_t width = phase_length(across, backward)
    cdef int64_t line_groups = CACHE_LINE // plan.simd.real_bytes
    cdef int64_t groups = min(shape.groups, line_groups if by_rows else USUAL_CHUNK_LINES * line_groups)
    if by_rows and has_planar_source:
        groups = 1

    # The stencil itself. A line is a plane under row lanes, and else a row of a chunk's channels.
    cdef double vectors_per_value = (<double>ceil_div(width, lanes) / width if by_rows
                                     else <double>ceil_div(shape.groups, lanes) / shape.groups)
    cdef double sums = summed_pixels(plan, backward) * shape.out_channels
    cdef int64_t positions = width if not by_rows else height if height > 1 else ceil_div(width, lanes)
    cdef double lines = sums / width / (height if by_rows else min(shape.groups, tuning.depthwise_chunk_channels))
    cdef const Axis* along = &shape.axis[1] if by_rows else across
    cdef int64_t run_taps = 1
    if along.dilation == 1 and not (by_rows and height == 1):
        run_taps = min(ceil_div(along.kernel, along.stride), plan.simd.stencil_run)
    cdef double products = pixel_tap_pairs(plan, backward) * shape.out_channels
    cdef double cycles = products * vectors_per_value / (FMAS_PER_CYCLE * tuning.stencil_speed)
    cdef double sliding = vectors_per_value * tiles_per_position(plan, positions) * (
        sums * tuning.stencil_tile_cycles + products / run_taps * tuning.stencil_run_cycles)

    # Its source.
    if not by_rows and not has_planar_source and ins == 1 and has_short_ends(across):
        lines *= min(width, 1 + 2 * ceil_div(across.before, across.stride))  # in place, each end starts again
    else:
        sliding += pack_cycles(plan, Packing(
            backward=backward, order=PLANAR if by_rows else GROUPS_ADJACENT, unit_steps=True, groups=groups,
            channels=ins, outs=outs, l2_share=tuning.depthwise_plane_l2 if by_rows else tuning.depthwise_block_l2))
    sliding += lines * tuning.stencil_line_cycles
    if plan.for_dw and plan.job.wants_image:  # the pass makes dx too, which would otherwise need as much again
        sliding /= 2

    # The other image.
    cdef double moves = weight_count(plan) * tuning.weight_transpose_cycles
    cdef bint has_spaced_phases = by_rows and backward and across.stride > 1
    cdef double elements = output_pixels(plan) * outs
    if backward:
        elements = <double>shape.batch * shape.axis[0].input * shape.axis[1].input * across.input
    if has_spaced_phases or is_planar(other) != by_rows or (outs > 1 and not by_rows):
        moves += elements * element_cycles(plan, other, Piece(
            PLANAR if by_rows else GROUPS_ADJACENT, groups, outs, across.input if backward else across.output, 1))
    if has_spaced_phases:
        moves += summed_pixels(plan, True) * run_cycles(plan, width, False)
    return Estimate(cycles, sliding + moves, cycles)


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    if not accepts(plan, ROW_LANES) or has_large_multiplier(plan):
        return
    estimates[<int>ROW_LANES] = estimate_lanes(plan, True)
    if plan.job.geometry.groups > 1:
        estimates[<int>CHANNEL_LANES] = estimate_lanes(plan, False)


cdef const char* variants[3]
variants[:] = [b"depthwise channel lanes", b"depthwise row lanes", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"depthwise", variants=&variants[0], accuracy=PLAIN_SUM, tolerates=WHOLE_NUMBERS,
    state_bytes=sizeof(Depthwise), accepts=accepts, estimate=estimate, plan_image=plan_depthwise,
    plan_dw=plan_depthwise, plan_fused_dx=NULL, prepare=NULL, begin_task=pack_depthwise_filter,
    image_block=depthwise_block, dw_block=depthwise_block, inverse_transform_dw=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
