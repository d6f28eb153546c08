"""Chooses what the plain sum keeps in the lanes of its vectors."""

from libc.math cimport sqrt
from libc.stdint cimport int64_t

from convgrad._core.problem cimport BFLOAT16, Axis
from convgrad._cpu.conv.direct.state cimport CHANNEL_LANES, GROUP_LANES, PIXEL_LANES
from convgrad._cpu.conv.direct.strips cimport choose_strips
from convgrad._cpu.conv.plan cimport output_pixels, phases_of
from convgrad._cpu.runtime.integers cimport ceil_div, filled_share
from convgrad._cpu.runtime.processor cimport dot_microkernel
from convgrad._cpu.tensor.strided cimport is_planar

cdef enum:
    MOST_PIXEL_PHASES = 1024  # pixel lanes hold a few lines of sums for each


cdef bint accepts_lanes(Plan* plan, int variant) noexcept nogil:
    return variant != PIXEL_LANES or not (
        plan.for_filter or (plan.pack.backward and phases_of(&plan.job.geometry) > MOST_PIXEL_PHASES))


cdef bint prefers_groups(const Plan* plan) noexcept nogil:
    cdef int64_t lanes = plan.leaves.lanes
    cdef int64_t groups = plan.job.geometry.groups
    return 2 * groups >= lanes and plan.tuning.group_lanes_speed * filled_share(groups, lanes) > filled_share(plan.outs,
                                                                                                              lanes)


cdef double pixel_lanes_speed(const Plan* plan) noexcept nogil:
    # The share of the lanes that do useful work, less what unaligned loads and phases cost.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef double halo = <double>(axes[2].kernel - 1) * axes[2].dilation / axes[2].stride
    cdef double plane = axes[1].output * (axes[2].output + halo) - halo
    if plan.taps == 1:
        return filled_share(output_pixels(plan), plan.leaves.lanes)
    return (axes[2].output / (axes[2].output + halo) * filled_share(plane, plan.leaves.lanes)
            * plan.tuning.straddling_speed / (1 + plan.tuning.phase_cost * sqrt(phases_of(&plan.job.geometry) - 1)))


cdef bint prefers_pixels(const Plan* plan, double strips_share) noexcept nogil:
    # Compares the costs of a pixel, in vectors of products. Lanes across the result's order have to be transposed.
    cdef double terms = <double>plan.ins * plan.taps / (phases_of(&plan.job.geometry) if plan.pack.backward else 1)
    cdef int64_t vectors = ceil_div(plan.outs, plan.leaves.lanes)
    cdef double by_channels = vectors * terms * strips_share / (plan.tuning.one_vector_speed if vectors == 1 else 1)
    cdef double by_pixels = plan.outs * terms / plan.leaves.lanes / pixel_lanes_speed(plan)
    cdef double transposing = vectors * plan.tuning.transposing_terms
    if is_planar(&plan.job.sink.array):
        return by_pixels < by_channels + transposing
    return by_pixels + transposing * (1 + <double>plan.ins / plan.outs) < by_channels


cdef double dot_gain(const Plan* plan) noexcept nogil:
    # How much faster the bfloat16 microkernel is than widening: it takes two terms at once, from the two halves
    # of the input channels or, for dw, of the batch. The fused unit's dy is wider than bfloat16.
    cdef int64_t summed = plan.job.geometry.batch if plan.for_filter else plan.ins
    if plan.job.kind != BFLOAT16 or not dot_microkernel() or plan.job.dy.norm or prefers_groups(plan):
        return 1
    return <double>summed / ceil_div(summed, 2)


cdef double choose_lanes(Plan* plan, double _to_beat, int* variant) noexcept nogil:
    # The estimate is that of channel lanes, which pixel lanes stand in for only where they are no slower.
    cdef int cut_axes
    cdef double share = 1 if plan.for_filter else choose_strips(plan, &cut_axes)
    cdef double vectors = ceil_div(plan.outs, plan.leaves.lanes)
    variant[0] = CHANNEL_LANES
    if prefers_groups(plan):
        variant[0] = GROUP_LANES
        if not plan.for_filter:  # dw is left to the depthwise stencil, which makes dx with it
            vectors = <double>plan.outs / plan.leaves.lanes
    elif accepts_lanes(plan, PIXEL_LANES) and prefers_pixels(plan, share):
        variant[0] = PIXEL_LANES
    return output_pixels(plan) * plan.taps * plan.ins * vectors * share / 2 / dot_gain(plan)
