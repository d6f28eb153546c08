"""The depthwise stencil, for groups of one input channel: when it applies, and what goes in the lanes."""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry
from convgrad._cpu.conv.depthwise.block cimport depthwise_block, pack_depthwise_filter
from convgrad._cpu.conv.depthwise.planner cimport plan_depthwise
from convgrad._cpu.conv.depthwise.state cimport BY_CHANNELS, BY_ROWS, Depthwise, has_short_sums
from convgrad._cpu.conv.job cimport WHOLE_NUMBERS
from convgrad._cpu.conv.plan cimport PLAIN_SUM, Algorithm, Plan, output_pixels, phase_length, phases_of
from convgrad._cpu.runtime.integers cimport ceil_div, lane_utilization
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport is_planar

cdef enum:
    MAX_WEIGHTS = 65536  # per input channel, as each has a vector of sums in every thread
    LONGEST_STRIDE = 8


cdef bint accepts(Plan* plan, int _variant) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef int axis
    for axis in range(3):
        if shape.axis[axis].stride > LONGEST_STRIDE or shape.axis[axis].input == 0:
            return False
    return shape.in_channels == 1 and (
        <double>shape.out_channels * plan.taps <= MAX_WEIGHTS if plan.for_dw else has_short_sums(plan))


cdef double estimate(Plan* plan, double _to_beat, int* variant) noexcept nogil:
    # The two costs are those of a vector of outputs, counted in taps.
    cdef const Geometry* shape = &plan.job.geometry
    cdef const Tuning* tuning = plan.tuning
    cdef const Source* source = &plan.job.dy if plan.for_dw else plan.source
    cdef bint backward = plan.for_dw or plan.pack.backward
    cdef int64_t lanes = plan.simd.lanes
    # A multiplier that fills two vectors by itself keeps a microkernel busy.
    if not accepts(plan, BY_ROWS) or shape.out_channels >= (2 * lanes if shape.groups > 1 else lanes // 2 + 1):
        return INFINITY
    cdef int64_t height = phase_length(&shape.axis[1], backward)
    cdef int64_t width = phase_length(&shape.axis[2], backward)
    cdef double taps = <double>plan.taps * shape.out_channels / (phases_of(shape) if backward else 1)
    cdef double filled = lane_utilization(shape.groups, lanes)
    cdef double by_channels = (taps + tuning.stencil_start_taps) / filled
    cdef double by_rows = (taps + tuning.stencil_start_taps) / lane_utilization(width, lanes) * (
        1 + tuning.stencil_start_rows / (height if height > 1 else ceil_div(width, lanes)))
    cdef double transposing = tuning.depthwise_transposing_taps * (1 + phases_of(shape)) / filled
    if is_planar(&source.array):
        by_channels += transposing
    else:
        by_rows += 2 * transposing
    variant[0] = BY_ROWS if by_rows < by_channels or shape.groups == 1 else BY_CHANNELS
    # On a short line a weight serves few positions. A microkernel's slower start is counted here, as a saving.
    cdef double slowness = min(by_rows / by_channels, 1) * (1 + 1.0 / width) * taps / (taps + tuning.stencil_start_taps)
    return output_pixels(plan) * plan.taps * shape.out_channels / (2 * lanes) * slowness / tuning.stencil_speed


cdef const char* variants[3]
variants[:] = [b"depthwise channel lanes", b"depthwise row lanes", NULL]
cdef Algorithm algorithm = Algorithm(
    variants=&variants[0], accuracy=PLAIN_SUM, tolerates=WHOLE_NUMBERS, state_bytes=sizeof(Depthwise), accepts=accepts,
    estimate=estimate, plan_image=plan_depthwise, plan_dw=plan_depthwise, plan_fused_dx=NULL, pack_filter=NULL,
    begin_task=pack_depthwise_filter, image_block=depthwise_block, screen_block=NULL, dw_block=depthwise_block,
    collect=NULL, prepare=NULL, next=NULL,
)
record = PyCapsule_New(&algorithm, NULL, NULL)
