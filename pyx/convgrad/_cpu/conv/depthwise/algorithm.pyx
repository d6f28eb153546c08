"""The depthwise stencil, for groups of one input channel: when it applies, and what goes in the lanes."""

from cpython.pycapsule cimport PyCapsule_New
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from convgrad._core.problem cimport Geometry
from convgrad._cpu.conv.depthwise.block cimport depthwise_block, pack_depthwise_filter
from convgrad._cpu.conv.depthwise.planner cimport plan_depthwise
from convgrad._cpu.conv.depthwise.state cimport BY_CHANNELS, BY_ROWS, Depthwise
from convgrad._cpu.conv.plan cimport PLAIN, Algorithm, Plan, output_pixels
from convgrad._cpu.tensor.prologue cimport Source
from convgrad._cpu.tensor.strided cimport is_planar

cdef enum:
    MOST_WEIGHTS = 4096  # per input channel; larger filters have to be summed in runs
    LONGEST_STRIDE = 8


cdef bint accepts(Plan* plan, int _variant) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef int axis
    for axis in range(3):
        if shape.axis[axis].stride > LONGEST_STRIDE or shape.axis[axis].input == 0:
            return False
    return shape.in_channels == 1 and <double>shape.out_channels * plan.taps <= MOST_WEIGHTS


cdef double estimate(Plan* plan, double _to_beat, int* variant) noexcept nogil:
    cdef const Geometry* shape = &plan.job.geometry
    cdef const Source* source = &plan.job.dy if plan.for_filter else plan.source
    cdef int64_t lanes = plan.leaves.lanes
    # A multiplier that fills two vectors by itself keeps a microkernel busy.
    if not accepts(plan, BY_ROWS) or shape.out_channels >= (2 * lanes if shape.groups > 1 else lanes // 2 + 1):
        return INFINITY
    variant[0] = BY_ROWS if is_planar(&source.array) or 2 * shape.groups < lanes else BY_CHANNELS
    if 2 * shape.axis[2].output < lanes <= shape.groups:
        variant[0] = BY_CHANNELS
    # No lane is idle, and each load feeds several products, or both gradients.
    return output_pixels(plan) * plan.taps * shape.out_channels / (4 * lanes)


cdef const char* variants[3]
variants[:] = [b"depthwise channel lanes", b"depthwise row lanes", NULL]
cdef Algorithm algorithm = Algorithm(variants=&variants[0], rigour=PLAIN, state_bytes=sizeof(Depthwise),
                                     accepts=accepts, estimate=estimate, plan_image=plan_depthwise,
                                     plan_filter=plan_depthwise, plan_companion=NULL, pack_filter=NULL,
                                     begin_piece=pack_depthwise_filter, image_block=depthwise_block,
                                     filter_block=depthwise_block, collect=NULL, next=NULL, )
record = PyCapsule_New(&algorithm, NULL, NULL)
