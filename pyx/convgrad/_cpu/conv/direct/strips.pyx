"""Where much of a window lies on padding, cuts a block into strips, each with only the taps that meet the source.

A pixel's taps follow from its place in the image and from the shape, never from the block, so the bits do not
depend on the threads.
"""

from convgrad._core.problem cimport Axis
from convgrad._cpu.conv.direct.state cimport direct_of
from convgrad._cpu.conv.plan cimport MAX_RUN_TERMS, phase_length, phases_of
from convgrad._cpu.runtime.integers cimport ceil_div, clamp, floor_div
from convgrad._cpu.tensor.pack cimport PackAxis, first_source
from convgrad._cpu.tensor.strided cimport DEPTH

cdef enum:
    MAX_TAPS = 1024  # along an axis, for counting them to be cheap


cdef double useful_share(const Axis* conv, bint backward) noexcept nogil:
    # Of the products along an axis, those that take no padding.
    cdef double useful = 0
    cdef int64_t tap, shift
    if not 1 < conv.kernel <= MAX_TAPS or conv.input == 0:
        return 1
    for tap in range(conv.kernel):
        shift = conv.before - tap * conv.dilation
        useful += (clamp(ceil_div(shift + conv.input, conv.stride), 0, conv.output)
                   - clamp(ceil_div(shift, conv.stride), 0, conv.output))
    return max(useful / (<double>conv.input / conv.stride if backward else conv.output), 1) / conv.kernel


cdef double choose_strips(const Plan* plan, int* cut_axes) noexcept nogil:
    # Sets a bit for each axis that is worth cutting, and returns the share of the time that is then left.
    cdef const Axis* axes = plan.job.geometry.axis
    cdef double shares[3]
    cdef double lengths[3]
    cdef double least = plan.tuning.strips_share
    cdef double terms = <double>plan.ins * plan.taps / (phases_of(&plan.job.geometry) if plan.pack.backward else 1)
    cdef double vectors = ceil_div(plan.outs, plan.simd.lanes)
    cdef double share, rows
    cdef int axis, subset
    for axis in range(3):
        shares[axis] = useful_share(&axes[axis], plan.pack.backward)
        lengths[axis] = phase_length(&axes[axis], plan.pack.backward)
    cut_axes[0] = 0
    if shares[0] * shares[1] * shares[2] >= least:
        return 1
    cdef double images = max(1.0, min(plan.job.geometry.batch / 2.0,
                                      plan.tuning.strip_block_pixels / (lengths[0] * lengths[1] * lengths[2])))
    cdef double idle_rows = plan.tuning.strip_rows * (1 + 2 / vectors)
    for subset in range(1, 8):
        share, rows = 1, images
        for axis in range(3):
            if subset >> axis & 1:
                share *= shares[axis]
            else:
                rows *= lengths[axis]
        share += share * idle_rows / rows + plan.tuning.strip_start_products / (rows * vectors * min(terms, MAX_RUN_TERMS))
        share += (1 - share) * plan.tuning.transposing_terms / (terms + plan.tuning.transposing_terms)
        if share < least:
            least, cut_axes[0] = share, subset
    return least if cut_axes[0] else 1


cdef inline (int64_t, int64_t) useful_taps(const PackAxis* along, bint backward, int64_t source,
                                           int64_t taps) noexcept nogil:
    # The first and the end among a phase's taps, for an output whose tap 0 reads `source`. One at least is kept,
    # to write the output.
    cdef int64_t step = along.conv.dilation
    if backward:  # where later taps read earlier cells
        step, source = along.tap_spacing * step // along.conv.stride, along.sources - 1 - source
    cdef int64_t first = clamp(-floor_div(source, step), 0, taps - 1)
    return first, clamp(ceil_div(along.sources - source, step), first + 1, taps)


cdef void begin_along(const Plan* plan, const Box* box, const Phase* phase, Strip* strip, int axis) noexcept nogil:
    cdef const PackAxis* along = &plan.pack.axis[axis]
    cdef int64_t step = 1 if plan.pack.backward else along.conv.stride
    cdef int64_t length = 1
    cdef int64_t source, first, end, next_first, next_end
    if not direct_of(plan).cut_axes >> axis & 1:
        return
    source = first_source(&plan.pack, axis, box.start[DEPTH + axis], phase.first_tap[axis]) + strip.at[axis] * step
    first, end = useful_taps(along, plan.pack.backward, source, phase.taps[axis])
    while strip.at[axis] + length < phase.box.count[DEPTH + axis]:
        next_first, next_end = useful_taps(along, plan.pack.backward, source + length * step, phase.taps[axis])
        if next_first != first or next_end != end:
            break
        length += 1
    strip.part.first_tap[axis] = phase.first_tap[axis] + first * along.tap_spacing
    strip.part.taps[axis], strip.part.box.count[DEPTH + axis] = end - first, length


cdef void first_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil:
    cdef int axis
    strip.part = phase[0]
    for axis in range(3):
        strip.at[axis] = 0
        begin_along(plan, box, phase, strip, axis)


cdef bint next_strip(const Plan* plan, const Box* box, const Phase* phase, Strip* strip) noexcept nogil:
    # Returns False after the last.
    cdef int axis
    for axis in range(2, -1, -1):
        strip.at[axis] += strip.part.box.count[DEPTH + axis]
        if strip.at[axis] == phase.box.count[DEPTH + axis]:
            strip.at[axis] = 0
        begin_along(plan, box, phase, strip, axis)
        if strip.at[axis]:
            return True
    return False
