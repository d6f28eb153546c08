"""The depthwise stencil, for groups of one input channel: when it applies, and what goes in the lanes."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Axis, Geometry
from convgrad._cpu.conv.depthwise.block cimport depthwise_block, pack_depthwise_filter
from convgrad._cpu.conv.depthwise.planner cimport can_afford_ends, plan_depthwise
from convgrad._cpu.conv.depthwise.state cimport (
    CHANNEL_LANES, PIXEL_LANES, ROW_LANES, Depthwise, has_short_sums, takes_wide_tiles,
)
from convgrad._cpu.conv.job cimport PLAIN_SUM, WHOLE_NUMBERS
from convgrad._cpu.conv.move_costs cimport Packing, Piece, element_cycles, in_place_cycles, pack_cycles, run_cycles
from convgrad._cpu.conv.plan cimport Algorithm, Estimate, Plan, output_pixels
from convgrad._cpu.conv.roofline cimport phase_length, pixel_tap_pairs, summed_pixels, unpadded_share, weight_count
from convgrad._cpu.kernels.simd cimport STENCIL_POSITIONS, WIDE_POSITIONS, WIDE_VECTORS
from convgrad._cpu.runtime.integers cimport CACHE_LINE, ceil_div
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning
from convgrad._cpu.tensor.strided cimport GROUPS_ADJACENT, PLANAR, Order, Strided, is_planar

cdef enum:
    MAX_DW_WEIGHTS = 65536  # per input channel, as each has a vector of sums in every thread
    MAX_BACKWARD_STRIDE = 8  # since blocks of dx start on the stride
    MAX_FORWARD_STRIDE = 64
    USUAL_CHUNK_LINES = 2  # of the channels of a pixel, that a chunk is taken to have
    USUAL_RECTANGLE_ROWS = 4  # in a block that is read in place; see lines.pyx


cdef inline bint goes_backward(const Plan* plan) noexcept nogil:
    # Both gradients come from a pack of dy.
    return plan.for_dw or plan.pack.backward


cdef bint accepts(Plan* plan, int variant) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef int64_t lanes = plan.simd.lanes
    cdef int64_t max_stride = MAX_BACKWARD_STRIDE if goes_backward(plan) else MAX_FORWARD_STRIDE
    cdef int axis
    for axis in range(3):
        if shape.axis[axis].stride > max_stride or shape.axis[axis].input == 0:
            return False
    if variant == PIXEL_LANES:  # every vector must have the same weights, and the sums of dw are not laid out so
        if plan.for_dw or shape.out_channels > 1 or not 1 < shape.groups < lanes or lanes % shape.groups:
            return False
    return shape.in_channels == 1 and (
        <double>shape.out_channels * plan.taps <= MAX_DW_WEIGHTS if plan.for_dw else has_short_sums(plan))


cdef inline bint has_large_multiplier(const Plan* plan) noexcept nogil:
    # The stencil loads its source anew for each output channel of a group. That is a waste from two vectors of them on,
    # or from half a vector where there are no other groups to fill the lanes.
    cdef const Geometry* shape = &plan.job.geometry
    return shape.out_channels >= 2 * plan.simd.lanes if shape.groups > 1 else 2 * shape.out_channels > plan.simd.lanes


cdef inline double tiles_per_position(const Plan* plan, int64_t positions) noexcept nogil:
    # Along a line. With sums its last positions need up to two more, unless tiles that are one short even it out.
    cdef int64_t full = plan.simd.stencil_positions if plan.for_dw else STENCIL_POSITIONS
    cdef int64_t rest = positions % full
    cdef bint is_even = not plan.for_dw or rest == 0 or positions >= (full - rest) * (full - 1)
    return (ceil_div(positions, full) + (0 if is_even else (rest - 1) % 3)) / <double>positions


cdef inline Order order_of(int variant) noexcept nogil:
    return PLANAR if variant == ROW_LANES else GROUPS_ADJACENT


cdef inline bint has_planar_source(const Plan* plan) noexcept nogil:
    return is_planar(&plan.job.dy.array if goes_backward(plan) else &plan.job.x.array)


cdef inline int64_t chunk_groups_of(const Plan* plan, int variant) noexcept nogil:
    cdef int64_t lines = USUAL_CHUNK_LINES if variant == CHANNEL_LANES else 1
    if variant == ROW_LANES and has_planar_source(plan):
        return 1
    return min(plan.job.geometry.groups, lines * CACHE_LINE // plan.simd.real_bytes)


cdef inline bint will_read_in_place(const Plan* plan, int variant) noexcept nogil:
    cdef bint has_one_source_channel = not goes_backward(plan) or plan.job.geometry.out_channels == 1
    return variant == CHANNEL_LANES and not has_planar_source(plan) and has_one_source_channel and can_afford_ends(plan)


cdef Estimate estimate_stencil(const Plan* plan, int variant) noexcept nogil:
    # Its products, and the starts of its tiles, runs and lines. A line is a plane where rows lie in the lanes, and else
    # a row of a chunk's channels.
    cdef const Geometry* shape = &plan.job.geometry
    cdef const Tuning* tuning = plan.tuning
    cdef const Axis* across = &shape.axis[2]
    cdef bint by_rows = variant != CHANNEL_LANES
    cdef bint backward = goes_backward(plan)
    cdef int64_t height = phase_length(&shape.axis[1], backward)
    cdef int64_t width = phase_length(across, backward)
    cdef int64_t adjacent = (shape.groups if variant != ROW_LANES else 1) * (width if by_rows else 1)  # in the lanes
    cdef int64_t vectors = ceil_div(adjacent, plan.simd.lanes)
    cdef double sums = summed_pixels(plan, backward) * shape.out_channels
    cdef double sum_taps = pixel_tap_pairs(plan, backward) / summed_pixels(plan, backward)
    cdef double sum_vectors = sums * vectors / adjacent
    cdef double lines = sums / (<double>adjacent * height if by_rows
                                else <double>width * min(shape.groups, tuning.depthwise_chunk_channels))
    cdef double overhead = 0 if by_rows or adjacent % plan.simd.lanes == 0 else (
        sums / adjacent * tuning.stencil_mask_cycles)
    cdef double rectangles
    if will_read_in_place(plan, variant):
        rectangles = min(width, 1 + 2 * ceil_div(across.before, across.stride))  # along a row
        sum_taps *= 1 if backward else unpadded_share(plan)
        overhead += lines * rectangles * sum_taps * tuning.stencil_listing_cycles
        lines *= 1 + (rectangles - 1) / min(height, <int64_t>USUAL_RECTANGLE_ROWS)

    cdef const Axis* along = &shape.axis[1] if by_rows else across
    cdef int64_t positions = width if not by_rows else height if height > 1 else vectors
    cdef int64_t run_taps = 1
    if along.dilation == 1 and not (by_rows and height == 1):
        run_taps = min(ceil_div(along.kernel, along.stride), plan.simd.stencil_run)
    cdef double tiles = sum_vectors * tiles_per_position(plan, positions)
    if not by_rows and takes_wide_tiles(plan, shape.groups, run_taps):
        tiles = sum_vectors * ceil_div(positions, WIDE_POSITIONS) / positions / WIDE_VECTORS
    cdef double tile_cycles = tuning.stencil_dw_tile_cycles if plan.for_dw else tuning.stencil_tile_cycles
    overhead += tiles * (tile_cycles + sum_taps / run_taps * tuning.stencil_run_cycles)
    cdef double cycles = sum_vectors * sum_taps / (FMAS_PER_CYCLE * tuning.stencil_speed)
    return Estimate(cycles, overhead + lines * tuning.stencil_line_cycles, cycles)


cdef double source_cycles(const Plan* plan, int variant) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef bint backward = goes_backward(plan)
    if will_read_in_place(plan, variant):
        return in_place_cycles(plan)
    if variant == PIXEL_LANES and not has_planar_source(plan) and (backward or shape.axis[2].stride == 1):
        return summed_pixels(plan, backward) * run_cycles(  # whole rows are copied
            plan, phase_length(&shape.axis[2], backward) * shape.groups, True)
    return pack_cycles(plan, Packing(
        backward=backward, order=order_of(variant), unit_steps=True, groups=chunk_groups_of(plan, variant),
        channels=shape.out_channels if backward else 1, outs=1 if backward else shape.out_channels,
        l2_share=plan.tuning.depthwise_block_l2 if variant == CHANNEL_LANES else plan.tuning.depthwise_plane_l2))


cdef double other_image_cycles(const Plan* plan, int variant) noexcept nogil:
    # To write y or dx, or to read x for dw, unless the stencil can do so where it lies.
    cdef const Geometry* shape = &plan.job.geometry
    cdef const Axis* across = &shape.axis[2]
    cdef const Strided* other = &plan.job.x.array if plan.for_dw else &plan.job.output.array
    cdef bint backward = goes_backward(plan)
    cdef int64_t outs = 1 if backward else shape.out_channels
    cdef bint has_spaced_phases = variant != CHANNEL_LANES and backward and across.stride > 1
    cdef double cycles = 0
    cdef double elements = output_pixels(plan) * outs
    if backward:
        elements = <double>shape.batch * shape.axis[0].input * shape.axis[1].input * across.input
    if has_spaced_phases or is_planar(other) != (variant == ROW_LANES) or (outs > 1 and variant == CHANNEL_LANES):
        cycles += elements * element_cycles(plan, other, Piece(
            order_of(variant), chunk_groups_of(plan, variant), outs, across.input if backward else across.output, 1))
    if has_spaced_phases:
        cycles += summed_pixels(plan, True) * run_cycles(plan, phase_length(across, True), False)
    return cycles


cdef Estimate estimate_lanes(const Plan* plan, int variant) noexcept nogil:
    cdef Estimate total = estimate_stencil(plan, variant)
    total.overhead += source_cycles(plan, variant)
    if plan.for_dw and plan.job.wants_image:  # the pass makes dx too, which would otherwise need as much again
        total.overhead /= 2
    total.overhead += other_image_cycles(plan, variant) + weight_count(plan) * plan.tuning.weight_transpose_cycles
    return total


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    if not accepts(plan, ROW_LANES) or has_large_multiplier(plan):
        return
    estimates[<int>ROW_LANES] = estimate_lanes(plan, ROW_LANES)
    if plan.job.geometry.groups > 1:
        estimates[<int>CHANNEL_LANES] = estimate_lanes(plan, CHANNEL_LANES)
    if accepts(plan, PIXEL_LANES):
        estimates[<int>PIXEL_LANES] = estimate_lanes(plan, PIXEL_LANES)


cdef const char* variants[4]
variants[:] = [b"depthwise channel lanes", b"depthwise row lanes", b"depthwise pixel lanes", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"depthwise", variants=&variants[0], accuracy=PLAIN_SUM, tolerates=WHOLE_NUMBERS,
    state_bytes=sizeof(Depthwise), accepts=accepts, estimate=estimate, plan_image=plan_depthwise,
    plan_dw=plan_depthwise, plan_fused_dx=NULL, prepare=NULL, begin_task=pack_depthwise_filter,
    image_block=depthwise_block, dw_block=depthwise_block, inverse_transform_dw=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
