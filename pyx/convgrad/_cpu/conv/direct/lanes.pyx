"""Chooses what the plain sum keeps in the lanes of its vectors."""

from libc.stdint cimport int64_t

from convgrad._core.problem cimport BFLOAT16, Axis
from convgrad._cpu.conv.direct.state cimport CHANNEL_LANES, GROUP_LANES, PIXEL_LANES
from convgrad._cpu.conv.direct.strips cimport choose_strips
from convgrad._cpu.conv.plan cimport output_pixels
from convgrad._cpu.runtime.integers cimport ceil_div, round_up
from convgrad._cpu.runtime.processor cimport dot_microkernel
from convgrad._cpu.tensor.strided cimport is_planar

cdef enum:
    MOST_PIXEL_PHASES = 1024  # pixel lanes hold a few lines of sums for each


cdef bint accepts_lanes(Plan* plan, int variant) noexcept nogil:
    cdef const Axis* axes = plan.job.geometry.axis
    cdef double phases = 1
    cdef int axis
    for axis in range(3):
        phases *= min(axes[axis].kernel, axes[axis].stride)
    return variant != PIXEL_LANES or not (plan.for_filter or (plan.pack.backward and phases > MOST_PIXEL_PHASES))


cdef inline double filled_share(double count, int64_t lanes) noexcept nogil:
    return count / round_up(<int64_t>min(count, 1e9), lanes) if count < 1e9 else 1


cdef bint prefers_groups(const Plan* plan) noexcept nogil:
    cdef int64_t lanes = plan.leaves.lanes
    cdef int64_t groups = plan.job.geometry.groups
    return 2 * groups >= lanes and plan.tuning.group_lanes_speed * filled_share(groups, lanes) > filled_share(plan.outs,
                                                                                                              lanes)


cdef bint prefers_pixels(const Plan* plan, double strips_share) noexcept nogil:
    # Compares the shares of the lanes that do useful work, less what unaligned loads and transposing cost.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef int64_t lanes = plan.leaves.lanes
    cdef double terms = <double>plan.ins * plan.taps / (axes[0].stride if plan.pack.backward else 1)
    cdef double halo = <double>(axes[2].kernel - 1) * axes[2].dilation / axes[2].stride
    cdef double plane = axes[1].output * (axes[2].output + halo) - halo
    cdef double pixels = axes[2].output / (axes[2].output + halo) * filled_share(plane, lanes)
    cdef double channels = filled_share(plan.outs, lanes) / strips_share
    if 2 * plan.outs < lanes:
        return True
    if not is_planar(&plan.job.sink.array):
        return False
    if plan.taps == 1:
        pixels = filled_share(plane * axes[0].output * plan.job.geometry.batch, lanes)
    else:
        pixels *= plan.tuning.straddling_speed
    if (plan.taps > 1 or plan.pack.backward) and max(axes[0].stride, axes[1].stride, axes[2].stride) > 1:
        pixels *= plan.tuning.phased_speed
    return pixels > channels * terms / (terms + plan.tuning.transposing_terms)


cdef double dot_gain(const Plan* plan) noexcept nogil:
    # How much faster the bfloat16 microkernel is than widening: it takes two terms at once, from the two halves
    # of the input channels or, for dw, of the batch. The fused unit's dy is wider than bfloat16.
    cdef int64_t summed = plan.job.geometry.batch if plan.for_filter else plan.ins
    if plan.job.kind != BFLOAT16 or not dot_microkernel() or plan.job.dy.norm or prefers_groups(plan):
        return 1
    return <double>summed / ceil_div(summed, 2)


cdef double choose_lanes(Plan* plan, double _to_beat, int* variant) noexcept nogil:
    # The estimate is that of channel lanes, which the others stand in for only where they are no slower.
    cdef int cut_axes
    cdef double share = 1 if plan.for_filter else choose_strips(plan, &cut_axes)
    variant[0] = CHANNEL_LANES
    if prefers_groups(plan):
        variant[0] = GROUP_LANES
    elif accepts_lanes(plan, PIXEL_LANES) and prefers_pixels(plan, share):
        variant[0] = PIXEL_LANES
    cdef double products = output_pixels(plan) * plan.taps * plan.ins * ceil_div(plan.outs, plan.leaves.lanes)
    return products * share / 2 / dot_gain(plan)
