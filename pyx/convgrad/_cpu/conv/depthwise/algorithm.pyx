"""The depthwise stencil, for groups of one input channel: when it applies, and what goes in the lanes."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry
from convgrad._cpu.conv.depthwise.block cimport depthwise_block, pack_depthwise_filter
from convgrad._cpu.conv.depthwise.planner cimport plan_depthwise
from convgrad._cpu.conv.depthwise.state cimport CHANNEL_LANES, ROW_LANES, Depthwise, has_short_sums
from convgrad._cpu.conv.job cimport WHOLE_NUMBERS
from convgrad._cpu.conv.plan cimport PLAIN_SUM, Algorithm, Estimate, Plan, output_pixels
from convgrad._cpu.conv.roofline cimport phase_length, phases_of
from convgrad._cpu.runtime.integers cimport ceil_div, lane_utilization
from convgrad._cpu.runtime.tuning cimport FMAS_PER_CYCLE, Tuning
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport is_planar

cdef enum:
    MAX_DW_WEIGHTS = 65536  # per input channel, as each has a vector of sums in every thread
    MAX_STRIDE = 8


cdef bint accepts(Plan* plan, int _variant) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef int axis
    for axis in range(3):
        if shape.axis[axis].stride > MAX_STRIDE or shape.axis[axis].input == 0:
            return False
    return shape.in_channels == 1 and (
        <double>shape.out_channels * plan.taps <= MAX_DW_WEIGHTS if plan.for_dw else has_short_sums(plan))


cdef inline bint has_large_multiplier(const Plan* plan) noexcept nogil:
    # The stencil loads its source anew for each output channel of a group. That is a waste from two vectors of them on,
    # or from half a vector where there are no other groups to fill the lanes.
    cdef const Geometry* shape = &plan.job.geometry
    return shape.out_channels >= 2 * plan.simd.lanes if shape.groups > 1 else 2 * shape.out_channels > plan.simd.lanes


cdef void estimate(Plan* plan, Estimate* estimates) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef const Tuning* tuning = plan.tuning
    cdef const Source* source = &plan.job.dy if plan.for_dw else plan.source
    cdef bint backward = plan.for_dw or plan.pack.backward
    cdef int64_t lanes = plan.simd.lanes
    if not accepts(plan, ROW_LANES) or has_large_multiplier(plan):
        return

    # The cost of one full vector of outputs under each variant, counted in taps.
    cdef int64_t height = phase_length(&shape.axis[1], backward)
    cdef int64_t width = phase_length(&shape.axis[2], backward)
    cdef int64_t positions = height if height > 1 else ceil_div(width, lanes)  # that row lanes slide over
    cdef double taps = <double>plan.taps * shape.out_channels / (phases_of(shape) if backward else 1)
    cdef double taps_with_start = taps + tuning.stencil_start_taps
    cdef double channel_utilization = lane_utilization(shape.groups, lanes)
    cdef double channel_cost = taps_with_start / channel_utilization
    cdef double row_cost = taps_with_start / lane_utilization(width, lanes)
    row_cost *= 1 + tuning.stencil_start_rows / positions
    cdef double transposing = tuning.depthwise_transposing_taps * (1 + phases_of(shape)) / channel_utilization
    if is_planar(&source.array):
        channel_cost += transposing
    else:
        row_cost += 2 * transposing  # which is slower in this direction

    # The products at the stencil's speed, with three corrections. Row lanes may save some of the cost above. On a short
    # row a weight serves few positions. And an Estimate leaves out the start of a sum, which is unusually cheap here,
    # so the stencil is credited with the share of the time that it has at so few taps.
    cdef double correction = min(row_cost / channel_cost, 1) * (1 + 1.0 / width) * taps / taps_with_start
    cdef double peak_cycles = output_pixels(plan) * plan.taps * shape.out_channels / (FMAS_PER_CYCLE * lanes)
    cdef double cycles = peak_cycles * correction / tuning.stencil_speed
    cdef int variant = ROW_LANES if row_cost < channel_cost or shape.groups == 1 else CHANNEL_LANES
    estimates[variant] = Estimate(cycles, cycles)


cdef const char* variants[3]
variants[:] = [b"depthwise channel lanes", b"depthwise row lanes", NULL]
cdef Algorithm algorithm = Algorithm(
    name=b"depthwise", variants=&variants[0], accuracy=PLAIN_SUM, tolerates=WHOLE_NUMBERS,
    state_bytes=sizeof(Depthwise), accepts=accepts, estimate=estimate, plan_image=plan_depthwise,
    plan_dw=plan_depthwise, plan_fused_dx=NULL, prepare=NULL, begin_task=pack_depthwise_filter,
    image_block=depthwise_block, dw_block=depthwise_block, inverse_transform_dw=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
