"""Chooses what the plain sum keeps in the lanes of its vectors."""

from libc.math cimport sqrt
from libc.stdint cimport int64_t

from convgrad._core.problem cimport BFLOAT16, Axis
from convgrad._cpu.conv.direct.state cimport CHANNEL_LANES, GROUP_LANES, PIXEL_LANES
from convgrad._cpu.conv.direct.strips cimport choose_strips
from convgrad._cpu.conv.plan cimport channel_lanes_cost, output_pixels, phases_of
from convgrad._cpu.runtime.integers cimport ceil_div, lane_utilization
from convgrad._cpu.runtime.processor cimport dot_microkernel
from convgrad._cpu.runtime.tuning cimport Tuning
from convgrad._cpu.tensor.strided cimport is_planar

cdef enum:
    MAX_PIXEL_PHASES = 1024  # pixel lanes hold a few lines of sums for each


cdef bint accepts_lanes(Plan* plan, int variant) noexcept nogil:
    return variant != PIXEL_LANES or not (
        plan.for_dw or (plan.pack.backward and phases_of(&plan.job.geometry) > MAX_PIXEL_PHASES))


cdef bint prefers_groups(const Plan* plan) noexcept nogil:
    cdef int64_t lanes = plan.simd.lanes
    cdef int64_t groups = plan.job.geometry.groups
    cdef double cost = <double>plan.outs / lanes / (plan.tuning.group_lanes_speed * lane_utilization(groups, lanes))
    return 2 * groups >= lanes and cost < channel_lanes_cost(plan)


cdef double pixel_lanes_speed(const Plan* plan) noexcept nogil:
    # The share of the lanes that do useful work, less what unaligned loads and phases cost.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef double halo = <double>(axes[2].kernel - 1) * axes[2].dilation / axes[2].stride
    cdef double plane = axes[1].output * (axes[2].output + halo) - halo
    if plan.taps == 1:
        return lane_utilization(output_pixels(plan), plan.simd.lanes)
    return (axes[2].output / (axes[2].output + halo) * lane_utilization(plane, plan.simd.lanes)
            * plan.tuning.straddling_speed / (1 + plan.tuning.phase_cost * sqrt(phases_of(&plan.job.geometry) - 1)))


cdef bint prefers_pixels(const Plan* plan, double strips_share) noexcept nogil:
    # Compares the costs of a pixel, in vectors of products. Lanes across an operand's order have to be transposed,
    # and pixels that lie apart gathered.
    cdef const Tuning* tuning = plan.tuning
    cdef int64_t lanes = plan.simd.lanes
    cdef double phases = phases_of(&plan.job.geometry)
    cdef double terms = <double>plan.ins * plan.taps / (phases if plan.pack.backward else 1)
    cdef double by_channels = terms * channel_lanes_cost(plan) * strips_share
    cdef double by_pixels = terms * plan.outs / lanes / pixel_lanes_speed(plan)
    if is_planar(&plan.job.output.array):
        by_channels += tuning.transposing_terms * ceil_div(plan.outs, lanes)
    else:
        by_pixels += tuning.transposing_terms * (ceil_div(plan.ins, lanes) + ceil_div(plan.outs, lanes))
    if not plan.pack.backward and plan.job.geometry.axis[2].stride > (2 if is_planar(&plan.source.array) else 1):
        by_pixels += tuning.gathering_terms * plan.ins * phases
    return by_pixels < by_channels


cdef double dot_gain(const Plan* plan) noexcept nogil:
    # How much faster the bfloat16 microkernel is than widening: it takes two terms at once, from the two halves
    # of the input channels or, for dw, of the batch. The fused unit's dy is wider than bfloat16.
    cdef int64_t summed = plan.job.geometry.batch if plan.for_dw else plan.ins
    if plan.job.kind != BFLOAT16 or not dot_microkernel() or plan.job.dy.norm or prefers_groups(plan):
        return 1
    return <double>summed / ceil_div(summed, 2)


cdef double choose_lanes(Plan* plan, double _to_beat, int* variant) noexcept nogil:
    # The estimate counts products alone, and for pixel lanes those of the channel lanes that they stand in for.
    cdef int cut_axes
    cdef double share = 1 if plan.for_dw else choose_strips(plan, &cut_axes)
    cdef double cost = channel_lanes_cost(plan)
    variant[0] = CHANNEL_LANES
    if prefers_groups(plan):
        variant[0] = GROUP_LANES
        if plan.ins > 1 or not plan.for_dw:  # or else the depthwise stencil is better, as it makes dx too
            cost = <double>plan.outs / plan.simd.lanes
    elif accepts_lanes(plan, PIXEL_LANES) and prefers_pixels(plan, share):
        variant[0], cost = PIXEL_LANES, ceil_div(plan.outs, plan.simd.lanes)
    return output_pixels(plan) * plan.taps * plan.ins * cost * share / 2 / dot_gain(plan)
